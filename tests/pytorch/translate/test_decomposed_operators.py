"""Calls for which PyTorch's own decomposition differs from its kernel."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same
from support.routes import agrees, by_dynamo, by_export, on_vk

pytestmark = pytest.mark.filterwarnings("error:Pumice runs", 'error:"vk" runs')
by_each_route = pytest.mark.parametrize("route", [by_export, by_dynamo, on_vk])


def agree_on(route, model, x):
    agrees(route, False, model, x.clone)


def flat(results):
    return torch.cat([x.flatten() for x in results])


def with_one(number, *shape):
    """In the first element of each channel, which a lookup out of range tends to read."""
    x = torch.randn(shape)
    x.flatten(2)[..., 0] = number
    return x


def margin_losses(x):
    labels = torch.tensor([[3, 0, -1, 1], [2, -1, 0, 0], [-1, 1, 2, 3]], device=x.device)
    several = [F.multilabel_margin_loss(x, labels, reduction=how) for how in ("none", "mean", "sum")]
    single = F.multi_margin_loss(x, labels[:, 3], p=2, weight=x.new_tensor([1, 2, 3, 4]), reduction="none")
    return flat([*several, F.multilabel_margin_loss(x[0], labels[0], reduction="none"), single])


@by_each_route
@pytest.mark.parametrize("extreme", [0.5, -math.inf, math.nan])
def test_margin_losses_leave_out_padding_and_margins_that_are_nan(route, extreme):
    x = torch.randn(3, 4)
    x[1:, :3:2] = extreme
    agree_on(route, margin_losses, x)


@pytest.mark.parametrize("route", [by_dynamo, on_vk])
@torch.enable_grad()
def test_the_gradients_of_margin_losses(route):
    x = torch.randn(3, 4, requires_grad=True)
    losses = route(margin_losses, x, False)(x), margin_losses(x)
    assert_same(*(torch.autograd.grad(loss.sum(), x) for loss in losses))


@by_each_route
@pytest.mark.parametrize(
    ("mode", "factors", "antialias"),
    [
        ("linear", [1.1], False),
        ("bilinear", [1.1, 2.0], False),
        ("trilinear", [0.7, 1.1, 1.1], False),
        ("bilinear", [1.1, 0.6], True),
        ("bicubic", [2.0, 1.1], True),
    ],
)
def test_resampling_leaves_an_axis_alone_whose_size_stays(route, mode, factors, antialias):
    def model(x):
        return F.interpolate(x, scale_factor=factors, mode=mode, antialias=antialias)

    agree_on(route, model, torch.randn(2, 2, *[5] * len(factors)))


def test_whether_an_axis_stays_follows_a_dynamic_size():
    def model(x):
        return F.interpolate(x[None, None], scale_factor=1.125, mode="bilinear")

    compiled = by_export(model, torch.randn(20, 5), True)
    for x in torch.randn(5, 5), torch.randn(20, 5):
        assert_same(compiled(x), model(x))


@by_each_route
def test_linear_resampling_keeps_an_infinity(route):
    x = torch.randn(1, 2, 5, 5)
    x[..., 2, 2] = -math.inf
    agree_on(route, lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), x)


@by_each_route
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_samples_outside_the_image_read_no_pixel(route, mode):
    def model(x):
        grid = x.new_tensor([[[[1.6, 0.9], [0.8, 0.9], [-3, -3], [1.05, 1.05]]]])
        sample = partial(F.grid_sample, x, grid, mode, align_corners=False)
        return flat([sample(padding) for padding in ("zeros", "border")])

    agree_on(route, model, with_one(math.nan, 1, 2, 6, 6))


@by_each_route
def test_pooling_points_at_the_last_nan(route):
    def model(x):
        pools = (
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.adaptive_max_pool2d(x, 2, return_indices=True),
        )
        return flat([places for _, places in pools])

    x = with_one(math.nan, 1, 2, 6, 6)
    x[:, 0, 1::2, 1:] = math.nan
    agree_on(route, model, x)


@by_each_route
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_ldexp_by_more_than_the_type_holds(route, dtype):
    limits = torch.finfo(dtype)
    top = math.frexp(limits.max)[1]

    def model(x):
        return torch.ldexp(x, torch.tensor([top, 2 * top - 3, -top - 3, 2**40, 3], device=x.device))

    x = torch.tensor([0.75, limits.tiny, limits.max, 0, 1.5], dtype=dtype)
    assert_same(route(model, x, False)(x), model(x), rtol=0, atol=0)


def test_the_logarithm_of_gamma_at_poles_far_from_zero():
    agree_on(by_export, torch.lgamma, torch.tensor([-3, -1e20, torch.finfo().min]))


@by_each_route
@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda ids: F.embedding_bag(ids[None], torch.ones(4, 2, device=ids.device)), -1),
        *((lambda at: F.max_unpool1d(at.float().view(1, 2, 1), at.view(1, 2, 1), 2), bad) for bad in (-1, 2)),
    ],
)
def test_an_index_just_out_of_range_raises(route, function, bad):
    compiled, good = route(function, torch.tensor([0, 0]), False), torch.tensor([1, 0])
    assert_same(compiled(good), function(good))
    with pytest.raises(IndexError):
        compiled(torch.tensor([bad, 0]))
