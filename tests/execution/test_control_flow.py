"""`torch.cond`, `while_loop`, `scan` and `map`."""

import pickle

import pytest
import torch
from support.oracle import assert_same, check
from torch._higher_order_ops import map as mapped
from torch._higher_order_ops import scan

import pumice
from pumice.runtime import faults


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(32, 32)

    def forward(self, x):
        def step(state, row):
            state = torch.cond(row[0] > 0, lambda y: self.cell(y).tanh(), lambda y: y * 0.5, (state + row,))
            return state, state.sum()

        last, sums = scan(step, torch.zeros(32), x)
        return last, mapped(lambda y: y.sin(), sums)


def test_a_branch_within_a_scan_of_any_length():
    model = Recurrent()
    program = check(model, torch.randn(3, 32), dynamic_shapes=({0: torch.export.Dim("n")},))
    expected = model(x := torch.randn(11, 32))
    assert_same(program(x), expected)
    assert_same(
        [torch.from_numpy(y.numpy()) for y in pickle.loads(pickle.dumps(program))(pumice.tensor(x))], expected
    )


@pytest.mark.slow
def test_weights_within_a_body_are_narrowed_like_any():
    program = check(Recurrent(), torch.randn(3, 32), precision="fp16", rtol=5e-3, atol=5e-3)
    assert program.report.weight_bytes < 32 * 32 * 4


def test_only_the_branch_that_is_taken_runs():
    def model(x, at):
        return torch.cond(at.max() < 4, lambda x, at: x[at], lambda x, at: at.float(), (x, at))

    program, x = check(model, torch.randn(4), torch.tensor([0, 3])), torch.randn(4)
    assert program(x, torch.tensor([1, 9])).tolist() == [1, 9]
    with pytest.raises(IndexError):
        program(x, torch.tensor([1, -9]))
    assert_same(program(x, torch.tensor([1, 2])), x[1:3])


def test_a_loop_runs_as_often_as_the_data_says_and_leaves_its_input_alone():
    def model(x):
        return torch.while_loop(lambda n, y: y.sum() < 100, lambda n, y: (n + 1, y * 2), (0, x))

    program = check(model, torch.ones(3))
    given = pumice.tensor(torch.full((3,), 50.0))
    count, same = program(given)
    same.copy_(0.0)
    assert count == 0 and given.numpy().tolist() == [50] * 3
    assert_same(program(torch.full((3,), 1e-3)), model(torch.full((3,), 1e-3)))


def test_a_scan_never_waits_for_the_device(monkeypatch):
    program, waits = (
        check(lambda x: scan(lambda c, y: (c * y, c + y), torch.ones(2), x), torch.randn(20, 2)),
        [],
    )
    given = pumice.tensor(torch.randn(20, 2))
    monkeypatch.setattr(faults, "wait", lambda *args: waits.append(args))
    program(given)
    assert not waits


def test_a_body_with_an_operator_for_the_cpu_runs_there_whole():
    def model(x):
        return torch.cond(x.sum() > 0, lambda y: y.nextafter(y * 2), lambda y: -y, (x,))

    with pytest.warns(UserWarning, match="cond"):
        check(model, torch.ones(3), fallback=True)
