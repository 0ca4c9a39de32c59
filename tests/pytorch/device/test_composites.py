"""Operators that run whole must still show their parts to whatever needs them."""

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

COMPOSITES = {
    "linear": lambda x: F.linear(x, x[0, 0]),
    "matmul": lambda x: x @ x.mT,
    "layer_norm": lambda x: F.layer_norm(x, (8,), x[0, 0, 0]),
    "group_norm": lambda x: F.group_norm(x, 2, x[0, :, 0, 0]),
    "rms_norm": lambda x: F.rms_norm(x, (8,), x[0, 0, 0]),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}


def negated(function, x):
    return function(torch._neg_view(x))


def in_inference_mode(function, x):
    with torch.inference_mode():
        return function(x.clone())


def mapped(function, x):
    return torch.vmap(function)(torch.stack([x, -x]))


def jvp(function, x):
    with sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused attention has no forward derivative
        return torch.func.jvp(function, (x,), (x.flip(-1),))[1]


def dual(function, x):
    with sdpa_kernel(SDPBackend.MATH), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(-1)))).tangent


def second_derivative(function, x):
    with sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        x = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.sin().sum(), x)[0]


@pytest.mark.parametrize("way", [negated, in_inference_mode, mapped, jvp, dual, second_derivative])
@pytest.mark.parametrize("name", COMPOSITES)
@pytest.mark.slow
def test_modes_and_transforms(name, way):
    x = torch.randn(2, 4, 3, 8)
    assert_same(way(COMPOSITES[name], x.to("vk")).cpu(), way(COMPOSITES[name], x))


@pytest.mark.parametrize("name", ["linear", "matmul"])
def test_flops_are_counted(name):
    def counted(x):
        with FlopCounterMode(display=False) as counter:
            COMPOSITES[name](x)
        return counter.get_total_flops()

    x = torch.randn(2, 4, 3, 8)
    assert counted(x.to("vk")) == counted(x) > 0
