import pytest
import torch
from support.oracle import assert_same
from torch import nn
from torch.export import Dim

import pumice


def test_new_sizes_build_no_new_pipelines(device):
    model = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.LayerNorm(24), nn.Softmax(1))
    shapes = ({0: Dim("batch", max=8), 1: Dim("length", max=300)},)
    program = pumice.compile(model, (torch.randn(2, 9, 16),), dynamic_shapes=shapes, fallback=False)
    built = device.pipelines.built
    for batch, length in (2, 9), (1, 1), (8, 300), (3, 33), (2, 9):
        x = torch.randn(batch, length, 16)
        assert_same(program(x), model(x))
    assert device.pipelines.built == built


def test_dynamic_images():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    shapes = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    program = pumice.compile(model, (torch.randn(2, 3, 16, 20),), dynamic_shapes=shapes, fallback=False)
    for size in (16, 20), (9, 31), (40, 12):
        x = torch.randn(2, 3, *size)
        assert_same(program(x), model(x))


def test_sizes_must_be_in_range_and_agree():
    n = Dim("n", min=3, max=10)
    args = torch.randn(4), torch.randn(8)
    program = pumice.compile(lambda a, b: a + b[::2], args, dynamic_shapes=({0: n}, {0: 2 * n}))
    with pytest.raises(pumice.InputError, match=r"argument a: got float32\[11\].*from 3 to 10"):
        program(torch.randn(11), torch.randn(22))
    with pytest.raises(pumice.InputError, match=r"argument b: got float32\[9\].*must be 10"):
        program(torch.randn(5), torch.randn(9))
