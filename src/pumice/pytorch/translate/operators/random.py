"""Random numbers on the GPU, for tensors of the "vk" device: a hash of a seed and each element's position."""

import math
from collections.abc import Callable
from typing import Any

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, Shape, TensorType, Value, build, elementwise, ops, where
from pumice.ir.indexing import axes, flatten
from pumice.pytorch.translate.registry import aten

Draw = Callable[[Shape], Value]
"""Gives new float32 numbers in [0, 1) each time."""


class Rng:
    def __init__(self, seed: Value) -> None:
        """`seed` is two int32, new for each call."""
        self._keys, self._count = [build.reshape(build.narrow(seed, 0, at, 1), ()) for at in (0, 1)], 0

    def __call__(self, shape: Shape) -> Value:
        self._count += 1
        first, second = (_mixed(key + self._count * 0x9E3779B9) for key in self._keys)
        places = Value(ops.Iota(flatten(axes(shape), shape)), [], DType.INT32, shape)
        return _high_bits(_mixed(_mixed(places + first) + second), 8).to(DType.FLOAT32) * 2.0**-24


def _mixed(x: Value) -> Value:
    """Chris Wellons's lowbias32."""
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
        x = elementwise(Scalar.XOR, x, _high_bits(x, shift)) * factor
    return x


def _high_bits(x: Value, shift: int) -> Value:
    return elementwise(Scalar.SHIFT_RIGHT, x, shift) & (1 << 32 - shift) - 1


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


def _normal(draw: Draw, out: TensorType, _like: object, mean: float = 0, std: float = 1) -> Value:
    if not out.dtype.is_float or std < 0:
        raise UnsupportedError("its type or deviation is not one of floats")
    radius = elementwise(Scalar.SQRT, elementwise(Scalar.LOG, 1 - draw(out.shape)) * -2)
    return (radius * elementwise(Scalar.COS, draw(out.shape) * math.tau)).to(
        out.dtype.arithmetic
    ) * std + mean


DRAWS: dict[Any, Callable[..., Any]] = {aten.native_dropout.default: _dropout}
DRAWS |= dict.fromkeys((aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor), _bernoulli)
DRAWS |= dict.fromkeys((aten.rand.default, aten.rand_like.default, aten.uniform.default), _uniform)
DRAWS |= dict.fromkeys((aten.randn.default, aten.randn_like.default, aten.normal_functional.default), _normal)
