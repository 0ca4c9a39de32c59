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


def test_floats_that_follow_from_sizes_are_as_wide_as_their_tensors():
    def model(x):
        return x * (1 / x.shape[2]), x / x.shape[2] ** 0.5, nn.functional.interpolate(x, 11, mode="linear")

    x = torch.randn(1, 2, 7, dtype=torch.float64)
    program = pumice.compile(model, (x,), dynamic_shapes=({2: Dim.DYNAMIC},), fallback=False)
    torch.testing.assert_close(program(x), model(x), rtol=1e-13, atol=1e-13)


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


def test_a_minimum_of_two_holds_only_when_it_was_asked_for():
    x = torch.randn(4)
    assert pumice.compile(torch.neg, (x,), dynamic_shapes=(({0: Dim.AUTO},),))(x[:1]) == -x[0]
    with pytest.raises(pumice.InputError, match="at least 2"):
        pumice.compile(lambda x: -x, (x,), dynamic_shapes=({0: Dim("n", min=2)},))(x[:1])


def test_what_capturing_assumed_is_checked():
    def model(x):
        return x.view(-1, 2).sum(1) if x.shape[0] % 2 == 0 else x

    program = pumice.compile(model, (torch.randn(6),), dynamic_shapes=({0: Dim.AUTO},))
    assert program(torch.ones(10)).tolist() == [2] * 5
    with pytest.raises(pumice.InputError, match="capturing the model assumed"):
        program(torch.ones(7))


def test_sizes_as_numbers_and_integers_as_arguments():
    def model(x, n):
        length = x.shape[1]
        scaled = x.sort(1).values.cumsum(1)[:, -2:] / length**0.5 + n
        return scaled, torch.cat([x, torch.arange(length).expand(2, -1)], 1).flip(1), length * 2

    shapes = ({1: Dim("length", min=3, max=400)}, Dim.DYNAMIC)
    program = pumice.compile(model, (torch.randn(2, 5), 3), dynamic_shapes=shapes, fallback=False)
    for length, n in (3, 0), (400, 7), (129, 2):
        x = torch.randn(2, length)
        assert_same(program(x, n), model(x, n))


def test_an_empty_dynamic_axis():
    def model(past, x):
        return torch.cat([past, x]).softmax(0), past.sum(0), past.T @ past

    shapes = ({0: Dim("past", min=0, max=9)}, None)
    program = pumice.compile(model, (torch.randn(4, 3), x := torch.randn(2, 3)), dynamic_shapes=shapes)
    assert_same(program(torch.empty(0, 3), x), model(torch.empty(0, 3), x))
