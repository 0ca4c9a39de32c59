"""Complex tensors while they are translated. The IR has only their real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pumice.ir import DType, Shape, TensorType, Value, as_value, build, fill, where
from pumice.ir.value import broadcast_shapes


class ComplexType(TensorType):
    """Its `dtype` is that of each part."""


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value
    stored: Value | None = None
    """The pairs that it was taken from."""

    @staticmethod
    def of(x: Any, dtype: DType) -> Complex:
        """From any tensor or number."""
        if isinstance(x, Complex) and x.dtype is dtype:
            return x
        if isinstance(x, Complex | complex):
            return Complex(as_value(x.real, dtype), as_value(x.imag, dtype))
        return Complex(real := as_value(x, dtype), fill(0, dtype, real.shape))

    @staticmethod
    def from_pairs(pairs: Value) -> Complex:
        return Complex(build.select(pairs, pairs.rank - 1, 0), build.select(pairs, pairs.rank - 1, 1), pairs)

    def pairs(self) -> Value:
        if self.stored is not None:
            return self.stored
        return build.concat([build.unsqueeze(x, x.rank) for x in self.parts], len(self.shape))

    @property
    def parts(self) -> tuple[Value, Value]:
        return build.broadcast(self.real, self.shape), build.broadcast(self.imag, self.shape)

    @property
    def dtype(self) -> DType:
        return self.real.dtype

    @property
    def shape(self) -> Shape:
        return broadcast_shapes(self.real.shape, self.imag.shape)

    def map(self, function: Callable[[Value], Value]) -> Complex:
        """For a function that is linear."""
        return Complex(*map(function, self.parts))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return self.times(other, Value.__mul__)

    def times(self, other: Complex, product: Callable[[Value, Value], Value]) -> Complex:
        (a, b), (c, d) = (self.real, self.imag), (other.real, other.imag)
        return Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's way, in which no square overflows."""
        (a, b), (c, d) = self.parts, other.parts
        is_flat, is_zero = abs(c) >= abs(d), c.eq(0) & d.eq(0)
        ratio = where(is_zero, 0, where(is_flat, d, c) / where(is_flat, c, d))
        scale = 1 / where(is_zero, 0, where(is_flat, c + d * ratio, d + c * ratio))
        real, imag = (
            where(is_flat, a + b * ratio, a * ratio + b),
            where(is_flat, b - a * ratio, b * ratio - a),
        )
        return Complex(real * scale, imag * scale)
