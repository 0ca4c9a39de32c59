"""Optimisers, clipping and the scaler: PyTorch's results, in a few dispatches for all parameters."""

import copy
import math

import pytest
import torch
from support.files import python_without
from support.oracle import assert_same
from torch import optim

from pumice.pytorch.device import tensor_tables
from pumice.vulkan import Dispatch, open_device

SHAPES = [(3,), (), (0, 4), (70, 131), (2, 3, 4, 5), (8,)]


def tensors(dtype=torch.float32, shapes=SHAPES):
    made = [torch.randn(shape).to(dtype) for shape in shapes]
    return [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in made]


def on_device(item):
    return [x.to("vk") for x in item] if isinstance(item, list) and torch.is_tensor(item[0]) else item


def on_host(items):
    return [x.detach().cpu() for x in items]


@pytest.fixture
def dispatches(streamed):
    def since_last_asked():
        open_device().stream.flush()
        count = sum(isinstance(x, Dispatch) and x.label != "update" for x in streamed)
        streamed.clear()
        return count

    return since_last_asked


NUMBERS = [0.25, -2, 0.75, 3.5, 1, 0.0]
CALLS = {
    "add": [(1.5,), ("list",), (NUMBERS,)],
    "sub": [("list",)],
    "mul": [(3,), ("scalar",)],
    "div": [("list",), (NUMBERS,)],
    "addcmul": [("list", "list", 0.5)],
    "addcdiv": [("list", "list", NUMBERS), ("list", "list")],
    "lerp": [("list", NUMBERS), ("list", "list")],
    "maximum": [("list",)],
    "clamp_max": [(0.5,)],
    **{name: [()] for name in ("sqrt", "rsqrt", "reciprocal", "neg", "abs", "sign")},
}


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_each_foreach_operator_is_one_dispatch(dispatches, dtype):
    made = {"list": lambda: tensors(dtype), "scalar": lambda: torch.tensor(1.5, dtype=dtype)}
    for number, (name, call) in enumerate((name, call) for name, calls in CALLS.items() for call in calls):
        args = [tensors(dtype), *(made[x]() if isinstance(x, str) else x for x in call)]
        args[0][0][0], args[0][3][-1, -1] = math.nan, math.inf
        given = [x.to("vk") if torch.is_tensor(x) else on_device(x) for x in args]
        function = getattr(torch, f"_foreach_{name}{'_' * (number % 2)}")
        dispatches()
        got = function(*given, **(named := {"alpha": 2} if name == "sub" else {}))
        assert dispatches() == 1, name
        assert_same(on_host(got), list(function(*args, **named)))
        assert [x.stride() for x in got if x.numel()] == [x.stride() for x in args[0] if x.numel()]


def test_lists_of_other_kinds_mean_what_they_do_on_the_cpu():
    def unusual(device):
        base, integers = torch.arange(40.0, device=device), torch.arange(4, device=device)
        halves = base.half()
        torch._foreach_add_([base[1:6], base[7:20]], 1)  # not aligned
        torch._foreach_mul_([halves[1:6], halves[8:11]], 2)
        torch._foreach_add_([base[:9], base[:9], base[4:12]], 1)  # in turn
        torch._foreach_mul_([base[:4], base[4:8]], [base[4:8], base[:4]])
        torch._foreach_add_([base[20::2]], [base[:10]])
        return [
            base,
            halves,
            *torch._foreach_add([integers, base], 0.5),
            *torch._foreach_mul([base[:4, None]], [halves[:3]]),
        ]

    assert_same(on_host(got := unusual("vk")), unusual("cpu"), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_(got[:2], got[:1])


def test_a_change_in_place_is_seen_by_autograd():
    weight = torch.ones(3, device="vk", requires_grad=True)
    with torch.enable_grad():
        loss = (weight * weight).sum()
    torch._foreach_add_([weight], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_more_tensors_than_one_table_holds(monkeypatch, dispatches):
    monkeypatch.setattr(tensor_tables, "TABLE_BYTES", 64)
    given = on_device(host := tensors())
    dispatches()
    torch._foreach_add_(given, NUMBERS)
    assert dispatches() == 3
    assert_same(on_host(given), list(torch._foreach_add(host, NUMBERS)))


@pytest.mark.parametrize("order", [1, 2, math.inf, 3])
def test_norms(order, dispatches):
    host = tensors(torch.float16, [(3,), (), (300, 131), (8,)])
    host[3][2] = math.nan
    given = on_device(host)
    dispatches()
    got = torch._foreach_norm(given, order, torch.float32)
    assert order == 3 or dispatches() == 2
    assert_same(on_host(got), list(torch._foreach_norm(host, order, torch.float32)))


FUSED = [
    (optim.AdamW, {"weight_decay": 0.1, "betas": (0.0, 0.999)}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.SGD, {}),
    (optim.Adagrad, {"lr_decay": 0.1}),
]


def trained(device, kind, settings, weights, gradients):
    parameters = [x.clone().to(device).requires_grad_() for x in weights]
    optimizer = kind(parameters, lr=0.1, **settings)
    for step in gradients:
        for parameter, gradient in zip(parameters, copy.deepcopy(step), strict=True):
            parameter.grad = gradient.to(device)
        torch.nn.utils.clip_grad_norm_(parameters, 50.0)
        optimizer.step()
    return parameters


@pytest.mark.parametrize(("kind", "settings"), FUSED)
def test_fused_optimisers(kind, settings):
    shapes = [x for x in SHAPES if 0 not in x]
    weights, *gradients = (tensors(shapes=shapes) for _ in range(4))
    got = trained("vk", kind, settings | {"fused": True}, weights, gradients)
    assert_same(
        on_host(got), on_host(trained("cpu", kind, settings, weights, gradients)), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.slow
def test_a_fused_optimiser_with_gradients_that_lie_otherwise(dtype):
    weights, gradients = [torch.randn(4, 6).to(dtype)], [[torch.randn(6, 4).to(dtype).T]] * 2
    got = trained("vk", optim.AdamW, {"fused": True}, weights, gradients)
    assert_same(on_host(got), on_host(trained("cpu", optim.AdamW, {}, weights, gradients)))


@pytest.mark.parametrize(("settings", "most"), [({"fused": True}, 2), ({}, 8)])
def test_adamw_takes_as_few_dispatches_for_any_number_of_parameters(dispatches, settings, most):
    parameters = [torch.ones(size + 1, device="vk", requires_grad=True) for size in range(60)]
    for x in parameters:
        x.grad = torch.ones_like(x)
    optimizer = optim.AdamW(parameters, **settings)
    for _ in range(2):
        dispatches()
        optimizer.step()
    assert 0 < dispatches() <= most


@pytest.mark.slow
def test_a_second_process_makes_no_new_kernel_for_adam(tmp_path):
    code = """
import torch, pumice.eager
weight = torch.ones(4, device="vk", requires_grad=True)
weight.grad = torch.ones_like(weight)
torch.optim.Adam([weight], fused=True).step()
print(weight.sum().item() < 4)
"""
    entries = []
    for seed in "1", "3":  # they order a set of the two betas' names differently
        done = python_without([], code, PUMICE_CACHE=str(tmp_path), PYTHONHASHSEED=seed)
        assert done.stdout == "True\n", done.stderr
        entries.append({x for x in tmp_path.rglob("*") if x.is_file()})
    assert entries[0] == entries[1] != set()
