"""Norms over long rows read their input once for both moments, in any layout."""

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, check, compute_of, kernels

import pumice
from pumice.ir.symbolic import hint


def channels_last(x):
    """The same image, which the program finds with its channels last."""
    return x.movedim(1, -1).contiguous()


def whole_tensors(program, x):
    """For each kernel, how many it reads and writes."""
    nodes = [node for node in compute_of(program).execute_nodes if node.kind.name != "STAGING"]
    return [sum(hint(value.type.numel) >= x.numel() for value in node.arguments) for node in nodes]


@pytest.mark.parametrize("last", [False, True], ids=["channels first", "channels last"])
@pytest.mark.parametrize(
    ("shape", "groups", "dtype"), [((2, 20, 40, 48), 2, torch.float16), ((1, 6, 67, 83), 2, torch.float32)]
)
def test_group_norm_reads_twice_and_writes_once(last, shape, groups, dtype):
    x = (torch.randn(shape) + 30 * torch.rand(*shape[:2], 1, 1) + torch.linspace(0, 9, shape[-1])).to(dtype)
    weight, bias = torch.randn(2, shape[1]).to(dtype)

    def model(x, weight, bias):
        result = F.silu(F.group_norm(x.movedim(-1, 1) if last else x, groups, weight, bias))
        return result.movedim(1, -1) if last else result

    program = check(model, channels_last(x) if last else x, weight, bias)
    assert kernels(program) == ["reduce", "reduce", "pointwise"] and whole_tensors(program, x) == [1, 0, 2]


@pytest.mark.parametrize("dims", [(0, 2, 3), (0, 1, 2), (0, 2)])
def test_any_axes_with_a_large_mean_and_numbers_that_are_not_finite(dims):
    x = torch.randn(70, 4, 250, 5) + 1000
    x[3, 1, 249, 1], x[69, 2, 0, 2] = torch.inf, torch.nan
    program = check(lambda x: x.var(dims), x, rtol=2e-4)
    assert sum(whole_tensors(program, x)) == 1


@pytest.mark.slow
def test_dynamic_images():
    def model(x):
        return F.group_norm(x.movedim(-1, 1), 2), F.instance_norm(x.movedim(-1, 1))

    dynamic = {1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    program = pumice.compile(model, (torch.randn(2, 130, 130, 8),), dynamic_shapes=[dynamic], fallback=False)
    for size in (2, 3), (16, 16), (41, 300):
        x = torch.randn(2, *size, 8) + 3
        assert_same(program(x), model(x))


def test_few_rows_across_the_fastest_axis_are_shared_out(restrict):
    restrict(software=False, cores=132)
    x = torch.randint(-3, 4, (4100, 256)).float()
    assert kernels(check(lambda x: x.sum(0), x, rtol=0, atol=0)) == ["reduce", "reduce"]


@pytest.mark.parametrize("shape", [(5, 1, 7), (3, 2, 384), (2, 6, 5561)])
def test_equal_elements_are_normalised_to_zero(shape):
    def model(x):
        return F.layer_norm(x, shape[1:], eps=1e-12), *torch.var_mean(x, (1, 2))

    x = torch.full(shape, 1401.37) * torch.arange(1, shape[0] + 1)[:, None, None]
    normal, variance, mean = pumice.compile(model, (x,))(x)
    assert not normal.any() and variance.max() < 1e-12 and torch.equal(mean, x[:, 0, 0])
