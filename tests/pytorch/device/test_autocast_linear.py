"""`linear` under autocast with gradients, which is one operator each way, against the CPU's autocast."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, whole_numbers
from torch.utils.flop_counter import FlopCounterMode

import pumice.eager  # noqa: F401

BFLOAT16, FLOAT32 = torch.bfloat16, torch.float32


def derivatives(device, given, wanted, is_second=False, layer=F.linear):
    leaves = [x.detach().to(device).requires_grad_(needs) for x, needs in zip(given, wanted, strict=False)]
    needed = [x for x in leaves if x.requires_grad]
    with torch.enable_grad():
        with torch.autocast(device, BFLOAT16):
            result = layer(*leaves)
        name = result.grad_fn.name()
        found = torch.autograd.grad(result.relu_().float().square().sum(), needed, create_graph=is_second)
        if is_second:
            found = torch.autograd.grad(sum(x.float().sum() for x in found), needed)
    return name, [x.detach().cpu() for x in (result, *found)]


@pytest.mark.parametrize(
    ("shapes", "dtypes", "wanted"),
    [
        ([(2, 3, 8), (4, 8), (4,)], [FLOAT32] * 3, [True] * 3),
        ([(5, 6), (3, 6)], [BFLOAT16, FLOAT32], [True, False]),
        pytest.param(
            [(1, 6), (3, 6), (3,)], [FLOAT32, BFLOAT16, BFLOAT16], [False, True, True], marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.parametrize("is_second", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_results_and_derivatives(shapes, dtypes, wanted, is_second):
    given = [whole_numbers(*shape, dtype=dtype).sign() for shape, dtype in zip(shapes, dtypes, strict=True)]
    name, found = derivatives("vk", given, wanted, is_second)
    assert name == "_LinearBackward"
    assert_same(found, derivatives("cpu", given, wanted, is_second)[1], rtol=0, atol=0)


@pytest.mark.parametrize(("bias", "factors"), [((6,), {}), ((6,), {"alpha": 2}), ((6, 1), {})])
def test_addmm_is_whole_where_it_is_a_layer(bias, factors):
    """The matrices are square, so that a missing transpose would not be an error."""
    given = [whole_numbers(*shape, dtype=FLOAT32).sign() for shape in (bias, (6, 6), (6, 6))]
    (name, found), (_, expected) = (
        derivatives(device, given, [True] * 3, layer=partial(torch.addmm, **factors))
        for device in ("vk", "cpu")
    )
    assert (name == "_LinearBackward") == (bias == (6,) and not factors)
    assert_same(found, expected, rtol=0, atol=0)


def test_a_mode_sees_the_parts():
    with FlopCounterMode(display=False) as counter:
        derivatives("vk", [torch.randn(5, 6), torch.randn(3, 6)], [True, True])
    assert counter.get_total_flops() == 3 * 2 * 5 * 6 * 3
