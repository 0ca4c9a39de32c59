"""Backward operators that PyTorch does not decompose."""

from collections.abc import Sequence
from functools import partial

from pumice.ir import DType, Scalar, Size, TensorType, Value, build, fill, where
from pumice.ir.symbolic import product
from pumice.pytorch.translate.operators.matmul import convolve, window_of
from pumice.pytorch.translate.operators.pooling import average_divisors
from pumice.pytorch.translate.registry import aten, translates

_MEAN = 1


@translates(aten.convolution_backward.default)
def convolution_backward(
    gradient: Value,
    x: Value,
    weight: Value,
    _bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Value | None]:
    window = window_of(weight.shape[2:], stride, padding, dilation)
    grad_input = convolve(gradient, weight, window, groups, x.shape[2:], not transposed)
    grad_weight = None
    if wanted[1]:
        # The batch takes the place of the channels, and the smaller of the two slides over the other.
        image, kernel = (gradient, x) if transposed else (x, gradient)
        split = build.reshape(image, (image.shape[0], groups, weight.shape[1], *image.shape[2:]))
        rows = build.permute(split, [2, 1, 0, *range(3, split.rank)])
        merged = build.reshape(rows, (weight.shape[1], groups * image.shape[0], *image.shape[2:]))
        sliding = window_of(kernel.shape[2:], window.dilation, window.padding, window.stride)
        grad_weight = _swap_leading(build.conv(merged, _swap_leading(kernel), sliding, groups, window.size))
    sums = build.reduce(Scalar.ADD, gradient.to(gradient.dtype.arithmetic), [0, *range(2, gradient.rank)])
    return [grad_input, grad_weight, build.reshape(sums, gradient.shape[1:2])]


def _swap_leading(x: Value) -> Value:
    return build.permute(x, [1, 0, *range(2, x.rank)])


def _max_pool_backward(rank: int, gradient: Value, x: Value, *settings: Value) -> Value:
    planes = product(x.shape[:-rank])
    updates, places = (build.reshape(y, (planes, product(y.shape[-rank:]))) for y in (gradient, settings[-1]))
    zeros = fill(0, x.dtype.arithmetic, (planes, product(x.shape[-rank:])))
    return build.reshape(build.scatter(zeros, [0, places], updates, Scalar.ADD), x.shape)


def _average_pool_backward(
    rank: int,
    gradient: Value,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    _ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Value:
    window = window_of([*size] * (rank // len(size)), stride or size, padding, [1])
    shares = gradient / (divisor or average_divisors(x, window, gradient.shape[-rank:], count_padding))
    planes = build.reshape(shares, (product(x.shape[:-rank]), 1, *gradient.shape[-rank:]))
    spread = convolve(
        planes, fill(1, x.dtype, (1, 1, *window.size)), window, 1, x.shape[-rank:], transposed=True
    )
    return build.reshape(spread, x.shape)


for _rank in (2, 3):
    translates(
        getattr(aten, f"max_pool{_rank}d_with_indices_backward").default,
        getattr(aten, f"adaptive_max_pool{_rank}d_backward").default,
        getattr(aten, f"fractional_max_pool{_rank}d_backward").default,
    )(partial(_max_pool_backward, _rank))
    translates(getattr(aten, f"avg_pool{_rank}d_backward").default, promote=True)(
        partial(_average_pool_backward, _rank)
    )


@translates(aten.hardshrink_backward.default, aten.softshrink_backward.default, promote=True)
def shrink_backward(gradient: Value, x: Value, threshold: float) -> Value:
    return where(abs(x) <= threshold, 0, gradient)


@translates(aten.masked_scatter_backward.default)
def masked_scatter_backward(gradient: Value, mask: Value, shape: Sequence[Size]) -> Value:
    chosen, flat = (
        build.reshape(build.broadcast(x, gradient.shape), [gradient.numel]) for x in (mask, gradient)
    )
    places = where(chosen, build.scan(Scalar.ADD, chosen.to(DType.INT32), 0) - 1, 0)
    zeros = fill(0, flat.dtype, [product(shape)])
    return build.reshape(build.scatter(zeros, [places], flat, distinct=True, enabled=chosen), shape)


@translates(aten._efficientzerotensor.default)
def zeros(_shape: object, *, out: TensorType) -> Value:
    return fill(0, out.dtype, out.shape)


@translates(aten.multi_margin_loss_backward.default)
def multi_margin_loss_backward(
    gradient: Value,
    x: Value,
    target: Value,
    p: float,
    margin: float,
    weight: Value | None = None,
    reduction: int = _MEAN,
) -> Value:
    scores = _as_rows(x).to(x.dtype.arithmetic)
    target = build.reshape(target, (scores.shape[0], 1))
    excess = margin - build.gather(scores, [0, target], target.shape) + scores
    is_target = build.iota(scores.shape, 1, target.dtype).eq(target)
    slopes = where(~is_target & (excess > 0), fill(1, scores.dtype) if p == 1 else excess * 2, 0)
    slopes = slopes if weight is None else slopes * build.gather(weight, [target], target.shape)
    slopes = where(is_target, -build.reduce(Scalar.ADD, slopes, [1]), slopes)
    return build.reshape(_averaged(slopes, gradient, reduction), x.shape)


@translates(aten.multilabel_margin_loss_backward.default)
def multilabel_margin_loss_backward(
    gradient: Value, x: Value, target: Value, reduction: int, is_target: Value
) -> Value:
    scores, target = _as_rows(x).to(x.dtype.arithmetic), _as_rows(target)
    is_listed = build.scan(Scalar.MIN, target.to(DType.INT32), 1) >= 0
    labels = where(is_listed, target, 0)
    excess = (
        1 - build.unsqueeze(build.gather(scores, [0, labels], scores.shape), 2) + build.unsqueeze(scores, 1)
    )
    counts = build.unsqueeze(is_listed, 2) & build.unsqueeze(_as_rows(is_target).eq(0), 1) & (excess > 0)
    others, own = (
        build.squeeze(build.reduce(Scalar.ADD, counts.to(scores.dtype), [at]), [at]) for at in (1, 2)
    )
    slopes = build.scatter(others, [0, labels], -own, Scalar.ADD)
    return build.reshape(_averaged(slopes, gradient, reduction), x.shape)


def _as_rows(x: Value) -> Value:
    return x if x.rank == 2 else build.reshape(x, (1, x.numel))


def _averaged(slopes: Value, gradient: Value, reduction: int) -> Value:
    count = slopes.numel if reduction == _MEAN else slopes.shape[1]
    return slopes * build.reshape(gradient, (gradient.numel, 1)) / count
