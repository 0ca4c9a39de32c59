"""Random programs of views, clones, in-place writes and reductions."""

import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.case import shared_memory
from support.fuzzing.builder import random_program
from support.fuzzing.judging import FAILURES, ROUTES, attempt
from support.fuzzing.programs import Leaf, Program
from support.fuzzing.shrinking import shrink
from support.oracle import assert_same

import pumice
from pumice.ir import Scalar
from pumice.kernels.math import scalar

pytestmark = pytest.mark.slow


def axis(x, n):
    return n % x.dim()


def write(x, change):
    # Writing through an expanded view is an error in PyTorch, so those are only read.
    return x if 0 in x.stride() else change(x)


STEPS = {
    "transpose": lambda x, y, n: x.transpose(axis(x, n), -1),
    "reshape": lambda x, y, n: x.reshape(2, -1) if x.numel() % 2 == 0 else x.reshape(-1),
    "unsqueeze": lambda x, y, n: x.unsqueeze(axis(x, n)),
    "narrow": lambda x, y, n: x.narrow(axis(x, n), x.shape[axis(x, n)] // 3, (x.shape[axis(x, n)] + 1) // 2),
    "step": lambda x, y, n: x[..., :: 2 + n % 2],
    "select": lambda x, y, n: x.select(axis(x, n), -1) if x.dim() > 1 else x,
    "expand": lambda x, y, n: x.expand(2, *x.shape),
    "flip": lambda x, y, n: x.flip(axis(x, n)),
    "clone": lambda x, y, n: x.clone(),
    "contiguous": lambda x, y, n: x.contiguous(),
    "cat": lambda x, y, n: torch.cat([x, x + 1], axis(x, n)),
    "add": lambda x, y, n: x + y.amax(),
    "sum": lambda x, y, n: x.sum(axis(x, n), keepdim=True),
    "centre": lambda x, y, n: x - x.amin(axis(x, n), keepdim=True),
    "cumsum": lambda x, y, n: x.cumsum(axis(x, n)),
    "add_": lambda x, y, n: write(x, lambda x: x.add_(n + 1)),
    "neg_": lambda x, y, n: write(x, torch.Tensor.neg_),
    "fill_": lambda x, y, n: write(x, lambda x: x.copy_(y.amin())),
    "index_add_": lambda x, y, n: write(
        x, lambda x: x.index_add_(0, torch.tensor([0, 0]), x[:1].repeat_interleave(2, 0))
    ),
}
NUMBER = st.integers(0, 11)
PROGRAMS = st.lists(st.tuples(st.sampled_from(list(STEPS)), NUMBER, NUMBER, NUMBER), min_size=4, max_size=14)


class Model(torch.nn.Module):
    def __init__(self, steps, returned):
        super().__init__()
        self.steps, self.returned = steps, returned
        self.register_buffer("state", torch.arange(24.0).view(4, 6))

    def forward(self, a, b):
        values = [a, self.state, b]
        for name, x, y, n in self.steps:
            values.append(STEPS[name](values[-1 - x % len(values)], values[y % len(values)], n))
        return [values[-1], *(values[at % len(values)] for at in self.returned)]


@settings(max_examples=40)
@given(PROGRAMS, st.lists(NUMBER, max_size=3), st.booleans())
def test_random_graphs(steps, returned, on_device):
    def inputs(call):
        return torch.arange(48.0).view(2, 3, 8) % 7 - call, torch.arange(5.0) * call

    eager, program = Model(steps, returned), pumice.compile(Model(steps, returned), inputs(0), fallback=False)
    for call in 1, 2:
        ours, theirs = inputs(call), inputs(call)
        if on_device:
            ours = [pumice.tensor(x) for x in ours]
        got, want = [*program(*ours), *ours], [*eager(*theirs), *theirs]
        if on_device:
            got = [torch.from_numpy(x.numpy()) for x in got]
        assert_same(got, want, rtol=1e-6, atol=0)
        assert shared_memory(got) <= shared_memory(want)


@pytest.mark.filterwarnings("ignore:Pumice runs")
@pytest.mark.parametrize("route", ROUTES)
def test_programs_with_strides_dynamic_sizes_and_gradients(route):
    """`make fuzz` runs many more."""
    with torch.enable_grad():
        outcomes = {seed: attempt(random_program(seed, route), route) for seed in range(100, 105)}
    assert {seed: x.why for seed, x in outcomes.items() if x.verdict in FAILURES} == {}
    assert sum(x.verdict == "right" for x in outcomes.values()) >= 3


@pytest.mark.filterwarnings("ignore:Pumice runs")
@pytest.mark.parametrize("route", ["compile", "dynamo", "vk"])
def test_programs_with_uncommon_lines(route):
    with torch.enable_grad():
        outcomes = {seed: attempt(random_program(seed, route, uncommon=True), route) for seed in range(3)}
    assert {seed: x.why for seed, x in outcomes.items() if x.verdict in FAILURES} == {}
    assert any(x.verdict == "right" for x in outcomes.values())


def test_a_result_that_rounds_to_a_threshold_is_ill_conditioned():
    """Eager's bfloat16 matmul gives 0.498, and float64 0.502. Pumice's 0.5 is then compared with 0.5."""
    assert attempt(random_program(950898, "compile"), "compile").verdict in ("right", "ill-conditioned")


def test_the_fuzzer_notices_a_wrong_kernel(monkeypatch):
    monkeypatch.setitem(scalar._RULES, Scalar.SUB, operator.add)
    program = Program(0, (1,), grad=False, leaves=[Leaf("x101", "input", (9,), "f32")], outputs=["v1", "v2"])
    program.lines = ["v0 = x101.tanh()", "v1 = 3 - v0", "v2 = x101 * 2"]
    smallest, outcome = shrink(program, "compile", attempt(program, "compile"), math.inf)
    assert (outcome.verdict, smallest.lines) == ("wrong", ["v1 = 3 - x101"])
