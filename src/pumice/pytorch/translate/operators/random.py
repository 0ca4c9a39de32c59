"""Random numbers on the GPU, for tensors of the "vk" device: a hash of a seed and each element's position."""

import math
from collections.abc import Callable
from typing import Any

import torch

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, Shape, Size, TensorType, Value, as_value, build, elementwise, ops, where
from pumice.ir.hashing import high_bits, mixed
from pumice.ir.indexing import axes, flatten
from pumice.ir.size_classes import likely_at_most
from pumice.pytorch.tensors import TORCH_DTYPES
from pumice.pytorch.translate.registry import aten

Draw = Callable[[Shape], Value]
"""Gives new float32 numbers in [0, 1) each time."""


class Rng:
    def __init__(self, seed: Value) -> None:
        """`seed` is two int32, new for each call."""
        self._keys, self._count = [build.reshape(build.narrow(seed, 0, at, 1), ()) for at in (0, 1)], 0

    def __call__(self, shape: Shape) -> Value:
        self._count += 1
        first, second = (mixed(key + self._count * 0x9E3779B9) for key in self._keys)
        places = Value(ops.Iota(flatten(axes(shape), shape)), [], DType.INT32, shape)
        return high_bits(mixed(mixed(places + first) + second), 8).to(DType.FLOAT32) * 2.0**-24


def _dropout(draw: Draw, out: TensorType, x: Value, p: float, train: bool | None) -> list[Value]:
    p = 0 if train is False else p
    kept = draw(out.shape) >= p
    return [where(kept, x.to(x.dtype.arithmetic) * (1 / (1 - p) if p < 1 else 0), 0), kept]


def _bernoulli(draw: Draw, out: TensorType, x: Value, p: Value | float | None = None) -> Value:
    if isinstance(p, float) and not 0 <= p <= 1:
        raise UnsupportedError("its probability is out of range")
    chance = x if p is None else p
    return draw(out.shape) < (chance.to(DType.FLOAT32) if isinstance(chance, Value) else chance)


def _uniform(draw: Draw, out: TensorType, _like: object, low: float = 0, high: float = 1) -> Value:
    if not out.dtype.is_float or low > high:
        raise UnsupportedError("its type or range is not one of floats")
    numbers = draw(out.shape).to(out.dtype.arithmetic) * (high - low) + low
    return where(numbers.to(out.dtype) < high, numbers, low)  # rounding must not reach the top


def normal(draw: Draw, out: TensorType, _like: object, mean: float = 0, std: float = 1) -> Value:
    if not out.dtype.is_float or std < 0:
        raise UnsupportedError("its type or deviation is not one of floats")
    radius = elementwise(Scalar.SQRT, elementwise(Scalar.LOG, 1 - draw(out.shape)) * -2)
    return (radius * elementwise(Scalar.COS, draw(out.shape) * math.tau)).to(
        out.dtype.arithmetic
    ) * std + mean


def _normal_around(draw: Draw, out: TensorType, mean: Value | float, std: Value | float = 1) -> Value:
    wide = out.dtype.arithmetic
    deviation = as_value(std, wide)
    is_valid = elementwise(Scalar.REQUIRE, deviation >= 0)
    return where(is_valid, normal(draw, out, None) * deviation + as_value(mean, wide), 0)


def exponentials(draw: Draw, shape: Shape) -> Value:
    """Finite and positive. Small ones win a race among many, so two draws give them more digits."""
    fraction = draw(shape) + (draw(shape) + 2.0**-25) * 2.0**-24
    return -elementwise(Scalar.LOG1P, -elementwise(Scalar.MIN, fraction, 1 - 2.0**-24))


def _exponential(draw: Draw, out: TensorType, _like: object, rate: float = 1) -> Value:
    if not out.dtype.is_float or rate <= 0:
        raise UnsupportedError("its type or rate is not one of floats")
    least = 2.0**-24 if out.dtype is DType.FLOAT16 else 0  # samplers divide by it
    return elementwise(Scalar.MAX, exponentials(draw, out.shape).to(out.dtype.arithmetic) / rate, least)


def whole_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest integer between which the type holds all."""
    if not dtype.is_float:
        return int(dtype.limits[0]), int(dtype.limits[1])
    greatest = round(2 / torch.finfo(TORCH_DTYPES[dtype]).eps)
    return -greatest, greatest


def _permutation(draw: Draw, out: TensorType, _count: Size) -> Value:
    if not likely_at_most(out.shape[0] - 1, whole_range(out.dtype)[1]):
        raise UnsupportedError("its type cannot hold all positions")
    return build.sort(_integers(draw, TensorType(DType.INT64, out.shape), 0, 2**63), 0)


def _integers(draw: Draw, out: TensorType, low: Size, high: Size) -> Value:
    least, greatest = whole_range(out.dtype)
    # The remainder of 63 random bits has no bias that shows, if the range is narrow or nearly divides theirs.
    span = high - low
    widest = 2**31 - 1 if not isinstance(span, int) else 2**63 if span > 0 and 2**63 % span < 2**40 else 0
    bounds = (least, low), (low + 1, high), (high, greatest + 1), (span, widest)
    if not all(likely_at_most(*pair) for pair in bounds):
        raise UnsupportedError("its range is empty, or too wide")
    first, second, third = ((draw(out.shape) * 2.0**count).to(DType.INT64) for count in (15, 24, 24))
    bits = (first * 2**24 + second) * 2**24 + third
    return (bits if span == 2**63 else elementwise(Scalar.FMOD, bits, span)) + low


def _multinomial(draw: Draw, out: TensorType, x: Value, count: Size, replacement: bool = False) -> Value:
    last = x.rank - 1
    if x.rank not in (1, 2) or not x.dtype.is_float or not likely_at_most(1, count):
        raise UnsupportedError("it needs rows of floats, and a positive count")
    if not (replacement or likely_at_most(count, x.shape[last])):
        raise UnsupportedError("it has too few categories")
    weights = x.to(x.dtype.arithmetic)
    is_bad = build.reduce(Scalar.MAX, ~((weights >= 0) & (weights < math.inf)), [last])
    greatest = build.reduce(Scalar.MAX, weights, [last])
    is_valid, weights = elementwise(Scalar.REQUIRE, ~is_bad & (greatest > 0)), weights / greatest
    if replacement or count == 1:
        chosen = _by_inverse_distribution(draw, weights, out.shape)
    else:  # each category runs for an exponential time at its rate, and the first to finish are drawn
        speeds = weights / exponentials(draw, x.shape).to(weights.dtype)
        chosen = build.narrow(build.sort(speeds, last, descending=True), last, 0, count)
    return where(is_valid, chosen, 0)


def _by_inverse_distribution(draw: Draw, weights: Value, shape: Shape) -> Value:
    """A parallel scan may round upwards across a zero, so categories without weight are masked out."""
    last, has_weight = weights.rank - 1, weights > 0
    running = build.scan(Scalar.ADD, weights, last)
    total = build.reduce(Scalar.MAX, where(has_weight, running, 0), [last])
    thresholds = build.unsqueeze(build.copy(draw(shape).to(weights.dtype) * total), last + 1)
    # A threshold may round up to the total, so the last category with weight has no end.
    ends = where(has_weight, where(running < total, running, math.inf), 0)
    beyond = build.unsqueeze(ends, last) > thresholds
    places = where(beyond, build.iota(beyond.shape, last + 1), weights.shape[last] - 1)
    return build.reshape(build.reduce(Scalar.MIN, places, [last + 1]), shape)


DRAWS: dict[Any, Callable[..., Any]] = {aten.native_dropout.default: _dropout}
DRAWS |= dict.fromkeys((aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor), _bernoulli)
DRAWS |= dict.fromkeys((aten.rand.default, aten.rand_like.default, aten.uniform.default), _uniform)
DRAWS |= dict.fromkeys((aten.randn.default, aten.randn_like.default, aten.normal_functional.default), normal)
DRAWS |= {
    aten.exponential.default: _exponential,
    aten.multinomial.default: _multinomial,
    aten.randint.default: lambda draw, out, high, _shape: _integers(draw, out, 0, high),
    aten.randint.low: lambda draw, out, low, high, _shape: _integers(draw, out, low, high),
    aten.randint_like.default: lambda draw, out, _like, high: _integers(draw, out, 0, high),
    aten.randint_like.low_dtype: lambda draw, out, _like, low, high: _integers(draw, out, low, high),
    aten.randperm.default: _permutation,
}
DRAWS |= dict.fromkeys(
    (aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor), _normal_around
)
