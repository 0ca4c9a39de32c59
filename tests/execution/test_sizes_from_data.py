"""Sizes that depend on the data, in compiled programs."""

import pytest
import torch
from support.files import python_without
from support.oracle import assert_same, check

import pumice
from pumice.execution import schedule


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.expert = torch.nn.Linear(8, 8)

    def forward(self, x):
        chosen, y = x[:, 0] > 0, x.clone()
        y[chosen] = made = self.expert(x[chosen]).softmax(1)
        return y, made, made.T @ made, made.cumsum(0).sum(0), chosen.nonzero()


def test_none_some_and_all_of_any_number_of_rows(monkeypatch):
    model, sent = Routed(), []
    program = check(model, torch.randn(5, 8), dynamic_shapes=({0: torch.export.Dim("n")},))
    read = schedule.read_size
    monkeypatch.setattr(
        schedule, "read_size", lambda op, number: sent.append(number.size) or read(op, number)
    )
    for rows, shift in (9, -9), (300, 0), (4, 9), (1, 9):
        assert_same(program(x := torch.randn(rows, 8) + shift), model(x))
    assert set(sent) == {1} and program.report.partitions == 3
    first, _, _ = program._main._variants[0].schedule.steps
    assert [
        x.shape for x, stays in zip(first.part.results, first.stays[False], strict=True) if not stays
    ] == [()]


@pytest.mark.parametrize("dim", [None, 0, -1])
def test_equal_floats_have_integer_indices_and_counts(dim):
    x = torch.tensor([[0.5, 0.5, 2.0, 0.5], [0.5, 0.5, 2.0, 0.5], [1.0, 1.0, 3.0, 1.0]])
    check(lambda x: (x.unique(True, True, True, dim), x.unique_consecutive(True, True, dim)), x)


def test_counts_have_eagers_type():
    weights = [torch.tensor([1, 2, 4]).to(x) for x in (torch.int64, torch.float16, torch.float32)]
    places = torch.tensor([2, 0, 2], dtype=torch.uint8)
    check(lambda x, *weights: [x.bincount(), *(x.bincount(y) for y in weights)], places, *weights)


def test_counting_and_finding_equals():
    def model(x):
        return (
            x.unique(return_inverse=True, return_counts=True),
            x.bincount(),
            x.repeat_interleave(x),
            x.mode()[0],
        )

    program = check(model, torch.tensor([3, 0, 3, 7, 1, 1, 3]))
    assert_same(program(x := torch.zeros(7, dtype=torch.int64)), model(x))
    with pytest.raises(RuntimeError):
        program(x - 1)


def test_an_item_as_a_bound_may_be_negative_or_too_large():
    def model(x, n):
        return x[: n.item()] * 2, x[n.item() :] + 1

    program, x = check(model, torch.randn(6), torch.tensor(2)), torch.randn(6)
    for n in -9, -2, 0, 6, 99:
        assert_same(program(x, torch.tensor(n)), model(x, torch.tensor(n)))
    with pytest.raises(pumice.InputError, match=f"is {2**40}, but must be from"):
        program(x, torch.tensor(2**40))


def test_counts_that_must_agree_are_checked_before_any_kernel_relies_on_them():
    program = check(lambda x: x[x > 0] * x[x < 0], good := torch.tensor([1.0, -2, 3, -4]))
    for bad in [1.0, 2, 3, -4], [1.0, -2, -3, -4]:
        with pytest.raises((pumice.InputError, RuntimeError), match=r"sizes that the data gave|assertion"):
            program(torch.tensor(bad))
    assert program(good).tolist() == [-2, -12]


def test_a_saved_program_needs_no_pytorch(tmp_path):
    pumice.export(lambda x: torch.fft.fft(x, norm="forward")[x > 0], (torch.randn(2),), tmp_path / "p.pumice")
    code = f"import numpy, pumice; print(pumice.load({str(tmp_path / 'p.pumice')!r})(numpy.float32([-1, 5])))"
    assert python_without(["torch"], code).stdout.strip() == "[-3.+0.j]"
