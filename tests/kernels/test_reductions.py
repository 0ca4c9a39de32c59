import pytest
import torch
import torch.nn.functional as F
from support.oracle import check, kernels
from torch import nn


@pytest.mark.parametrize("subgroups", [True, False])
@pytest.mark.parametrize("shape", [(3, 5), (130, 768), (2, 9001), (7, 33, 16)])
def test_every_axis(restrict, shape, subgroups):
    if not subgroups:
        restrict(subgroup_size=None, max_threads=128)
    check(lambda x: (x.sum(0), x.amax(-1), x.argmin(1), x.mean(), x.var(-1)), torch.randn(shape))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64])
def test_types(dtype):
    x = torch.randint(0, 3, (5, 70)).to(dtype)
    check(lambda x: (x.sum(1), x.amin(0), x.any(1), x.all(0), x[:, :9].prod(1)), x)


def test_nan_wins_a_maximum():
    x = torch.randn(4, 300)
    x[1, 77] = x[1, 200] = torch.nan
    check(lambda x: (x.max(1), x.min(1), F.max_pool2d(x[None], 2)), x)


def test_one_long_row_is_shared_out():
    assert kernels(check(torch.sum, torch.randint(9, (300_001,)))) == ["reduce", "reduce"]


NORMS = {
    "softmax": (nn.Softmax(-1), (9, 100)),
    "softmax over channels": (nn.Softmax(1), (2, 10, 4, 8)),
    "log softmax": (nn.LogSoftmax(-1), (2, 20_000)),
    "layer norm": (nn.LayerNorm((4, 24)), (5, 4, 24)),
    "rms norm": (nn.RMSNorm(96), (5, 96)),
    "group norm": (nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()), (2, 8, 5, 5)),
    "written out": (lambda x: (x - x.mean(1, True)) / x.std(1, keepdim=True) * 2, (6, 50)),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_kernel(name):
    model, shape = NORMS[name]
    assert kernels(check(model, torch.randn(shape))) == ["reduce"]


def test_variance_survives_a_large_mean():
    check(nn.LayerNorm(256), torch.randn(4, 256) + 1000, atol=1e-3)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling(ceil_mode):
    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=ceil_mode, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode, count_include_pad=False),
            F.avg_pool2d(x, (2, 5), None, (1, 2), ceil_mode),
            F.adaptive_avg_pool2d(x, (4, 3)),
            F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
        )

    check(pools, -1 - torch.rand(2, 8, 6, 7))
