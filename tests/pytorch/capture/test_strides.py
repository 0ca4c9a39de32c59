"""Strides decide whether `contiguous` and `reshape` copy, and so what a write in place changes."""

import pickle

import numpy as np
import pytest
import torch
from support.oracle import assert_same, check

import pumice

LAYOUTS = {
    "dense": lambda rows: torch.arange(rows * 4.0).view(rows, 4) - 9,
    "gaps": lambda rows: (torch.arange(rows * 8.0).view(rows, 8) - 9)[:, :4],
    "transposed": lambda rows: (torch.arange(rows * 4.0).view(4, rows) - 9).T,
}


def if_not_contiguous(x):
    return (x if x.is_contiguous() else x.clone()).abs_()


def copy_then_write_the_source(x):
    doubled = x * 2
    flat = doubled.flatten()
    doubled += 1
    return flat


def under_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x.reshape(-1).abs_() * 2


DEPENDENT = [
    lambda x: x.contiguous().abs_(),
    lambda x: x.to(memory_format=torch.contiguous_format).abs_(),
    lambda x: (x + 1).as_strided((2, 2), (1, 2)),
    if_not_contiguous,
    copy_then_write_the_source,
    under_autocast,
]


def assert_like_eager(program, model, make):
    ours, theirs = make(), make()
    assert_same([program(ours), ours], [model(theirs), theirs])


@pytest.mark.parametrize("model", DEPENDENT)
@pytest.mark.parametrize("example", LAYOUTS)
@pytest.mark.slow
def test_the_examples_layout_is_right_and_any_other_is_refused(model, example):
    program = pickle.loads(pickle.dumps(pumice.compile(model, (LAYOUTS[example](5),))))
    assert_like_eager(program, model, lambda: LAYOUTS[example](5))
    for other in LAYOUTS.keys() - {example}:
        with pytest.raises(pumice.InputError, match=r"argument x: got the strides"):
            program(x := LAYOUTS[other](5))
        assert torch.equal(x, LAYOUTS[other](5))


def test_numpy_arrays_and_dynamic_sizes():
    model, rows = DEPENDENT[0], {0: torch.export.Dim.AUTO}
    program = pumice.compile(model, (LAYOUTS["gaps"](5),), dynamic_shapes=[rows])
    x = LAYOUTS["gaps"](9).numpy()
    np.testing.assert_array_equal(program(x), abs(LAYOUTS["gaps"](9)))
    assert x.min() < 0
    with pytest.raises(pumice.InputError, match="axis 0"):  # a single row has no gaps
        program(LAYOUTS["gaps"](1))
    program = pumice.compile(model, (LAYOUTS["transposed"](5),), dynamic_shapes=[rows])
    assert_like_eager(program, model, lambda: LAYOUTS["transposed"](7))


def test_writes_that_no_layout_could_change_take_any():
    def model(x):
        x.add_(1)
        own = (x * 2).flatten().relu_()
        projected = x @ x.T
        projected.reshape(-1)[0] = 5
        return own, projected, x.contiguous() * 3

    program = pumice.compile(model, (LAYOUTS["gaps"](5),))
    for make in LAYOUTS.values():
        assert_like_eager(program, model, lambda make=make: make(5))


def test_as_strided_across_gaps_is_refused():
    with pytest.raises(pumice.UnsupportedError, match="gaps"):
        pumice.compile(lambda x: x.as_strided((2, 2), (4, 1)), (LAYOUTS["gaps"](5),))


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
def test_a_reshaped_constant_that_the_cpu_reads():
    table = LAYOUTS["transposed"](6)
    check(lambda x: table.reshape(-1, 3)[x > 0].sum(), torch.randn(8, 3), fallback=True)
