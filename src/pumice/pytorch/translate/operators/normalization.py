"""Softmax and the norms. Each is plain reductions over the same rows, which fusion makes one kernel of."""

from collections.abc import Sequence

from pumice.ir import Scalar, Size, Value, build, elementwise, fill
from pumice.pytorch.translate.operators.arithmetic import exp, log
from pumice.pytorch.translate.operators.reductions import moments, reduced_axes
from pumice.pytorch.translate.registry import aten, translates


@translates(aten._softmax.default, promote=True)
def softmax(x: Value, dim: int, _half_to_float: bool) -> Value:
    over = reduced_axes(x, dim)
    weights = exp(x - build.reduce(Scalar.MAX, x, over))
    return weights * (1 / build.reduce(Scalar.ADD, weights, over))


@translates(aten._log_softmax.default, promote=True)
def log_softmax(x: Value, dim: int, _half_to_float: bool) -> Value:
    over = reduced_axes(x, dim)
    shifted = x - build.reduce(Scalar.MAX, x, over)
    return shifted - log(build.reduce(Scalar.ADD, exp(shifted), over))


@translates(aten.native_layer_norm.default, promote=True)
def layer_norm(
    x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    normal, mean, scale = _normalized(x, range(x.rank - len(shape), x.rank), eps)
    return [_affine(normal, weight, bias), mean, scale]


@translates(aten.native_group_norm.default, promote=True)
def group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> list[Value]:
    normal, mean, scale = _normalized(
        build.reshape(x, (batch, groups, channels // groups, area)), [2, 3], eps
    )
    result = _affine(build.reshape(normal, x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return [result, build.reshape(mean, (batch, groups)), build.reshape(scale, (batch, groups))]


@translates(aten._native_batch_norm_legit_no_training.default, promote=True)
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    _momentum: float,
    eps: float,
) -> list[Value]:
    # One factor and one term for each channel, so that constant ones fold into a convolution.
    scale = _affine(elementwise(Scalar.RSQRT, variance + eps), weight, None)
    shift = _affine(-mean, scale, bias)
    return [_affine(x, _per_channel(scale, x), _per_channel(shift, x)), *[fill(0, x.dtype, [0])] * 2]


@translates(aten._native_batch_norm_legit.no_stats, promote=True)
def batch_norm_on_batch(
    x: Value, weight: Value | None, bias: Value | None, _training: bool, _momentum: float, eps: float
) -> list[Value]:
    normal, mean, scale = _normalized(x, [0, *range(2, x.rank)], eps)
    result = _affine(normal, _per_channel(weight, x), _per_channel(bias, x))
    return [result, build.reshape(mean, x.shape[1:2]), build.reshape(scale, x.shape[1:2])]


def _normalized(x: Value, over: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    mean, deviations, variance = moments(x, over)
    scale = elementwise(Scalar.RSQRT, variance + eps)
    return deviations * scale, mean, scale


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(values: Value | None, x: Value) -> Value | None:
    return None if values is None else build.reshape(values, (x.shape[1], *[1] * (x.rank - 2)))
