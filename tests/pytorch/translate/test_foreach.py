"""The `_foreach_` operators in compiled graphs."""

import copy

import pytest
import torch
from support.oracle import assert_same

import pumice
from pumice.pytorch.translate.decompositions.foreach import _FUNCTIONS


def calls(name, xs, ys):
    """One for each overload that can be traced."""
    function, numbers = getattr(torch.ops.aten, f"_foreach_{name}"), [0.5, 0.25]
    match name:
        case "add" | "sub":
            return [function(xs, 2), function(xs, numbers), function(xs, ys, alpha=3)]
        case "mul" | "div":
            return [function(xs, 2), function(xs, numbers), function(xs, ys), function(xs, ys[0].sum())]
        case "clamp_max" | "clamp_min" | "maximum" | "minimum":
            return [function(xs, 0.5), function(xs, numbers), function(xs, ys)]
        case "pow":
            return [function(xs, 2), function(xs, numbers), function(xs, ys), function(2.0, xs)]
        case "addcdiv" | "addcmul":
            return [function(xs, ys, xs), function(xs, xs, ys, 3), function(xs, ys, ys, numbers)]
        case "lerp":
            return [function(xs, ys, 0.3), function(xs, ys, numbers), function(xs, ys, ys)]
        case "norm":
            return [function(xs), function(xs, 1), function(xs, torch.inf)]
        case "copy":
            return [function(xs, [(y[0] * 9).long() for y in ys])]
        case "mm":
            return [function(xs, [y.T for y in ys])]
    return [function(xs)]


@pytest.mark.slow
def test_every_one_runs_on_the_gpu():
    names = [name for name in _FUNCTIONS if hasattr(torch.ops.aten, f"_foreach_{name}")]

    def model(xs, ys):
        return {name: calls(name, xs, ys) for name in names}

    xs, ys = ([torch.rand(shape) * 0.8 + 0.1 for shape in [(2, 3), (1, 4)]] for _ in range(2))
    assert_same(pumice.compile(model, (xs, ys), fallback=False)(xs, ys), model(xs, ys))


@pytest.mark.slow
def test_a_compiled_step_of_clipping_and_adam():
    def step(parameters, optimizer):
        torch.nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True)
        optimizer.step()

    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(3, 4), (5,)]]
    theirs, gradients = copy.deepcopy(ours), [torch.randn_like(x) for x in ours]
    compiled = torch.compile(step, backend="pumice", options={"fallback": False})
    for parameters, run in (ours, compiled), (theirs, step):
        optimizer = torch.optim.Adam(parameters, lr=0.1, foreach=True)
        for turn in 1, -2:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient * turn
            run(parameters, optimizer)
    assert_same([x.detach() for x in ours], [x.detach() for x in theirs])
