"""Holds a graph to what tracing has said of it: its results' types, its sizes from data, its assertions."""

from typing import Any

import torch
from torch.fx import Node

from pumice.ir import DType, Origin, Scalar, Size, TensorType, Value, as_value, build, elementwise, fill, ops
from pumice.ir.control import ReadSize, is_read
from pumice.ir.graph import attribute
from pumice.ir.indexing import axes
from pumice.ir.symbolic import hint
from pumice.ir.types import OPAQUE
from pumice.pytorch.compat.workarounds import bounds_a_masked_select
from pumice.pytorch.translate.complex_numbers import Complex, ComplexType
from pumice.pytorch.translate.sizes import Symbols


class Conforming:
    def __init__(self, symbols: Symbols, effects: list[Value]) -> None:
        """What must be read or checked in the course of a call is added to the `effects`."""
        self._symbols, self._effects = symbols, effects

    def size(self, count: Value, example: torch.SymInt) -> Size:
        """The integer in a tensor, which tracing calls `example`."""
        if self._symbols.is_known(example):  # tracing has found what it must be
            self._require(count.eq(size := self._symbols.size(example)))
            return size
        op = ReadSize(self._symbols.new_read(example))
        self._add(Value(op, [build.reshape(count, ())], OPAQUE.dtype, OPAQUE.shape))
        return op.size

    def assumes(self, condition: Any) -> bool:
        """A condition on the inputs' sizes is checked before a call, and one on others in its course."""
        example = condition.meta["val"] if isinstance(condition, Node) else condition
        if example is True or bounds_a_masked_select(condition):
            return True
        if not (isinstance(example, torch.SymBool) and self._symbols.is_known(example)):
            return False
        if self._symbols.depends_on_data(example):
            self._require(self._symbols.truth(example))
        else:
            self._symbols.assume(example)
        return True

    def learn_sizes(self, result: Value | Complex | None, example: torch.Tensor) -> None:
        for number, size in zip(example.shape, () if result is None else result.shape, strict=False):
            self._symbols.learn(number, size)

    def tensor(self, result: Value | Complex | None, type: TensorType) -> Value | Complex | None:
        """With the type that PyTorch gives this result, and its shape in PyTorch's terms."""
        if 0 in type.shape:
            empty = fill(0, type.dtype, type.shape)
            return Complex(empty, empty) if isinstance(type, ComplexType) else empty
        if result is None:
            return None
        assert list(map(hint, result.shape)) == list(map(hint, type.shape)), (
            f"made {result.shape}, not {type}"
        )
        for difference in (a - b for a, b in zip(type.shape, result.shape, strict=True)):
            if is_read(difference):
                self._require(as_value(difference, DType.INT32).eq(0))

        def conformed(value: Value) -> Value:
            if value.shape != type.shape:
                value = Value(ops.View(axes(type.shape)), [value], value.dtype, type.shape)
            return value.to(type.dtype)

        assert isinstance(result, Complex) == isinstance(type, ComplexType)
        if isinstance(result, Value):
            return conformed(result)
        found = result.map(conformed)
        return result if (found.real, found.imag) == (result.real, result.imag) else found

    def _require(self, condition: Value) -> None:
        if not build.number_in(condition):
            self._add(elementwise(Scalar.REQUIRE, condition))

    def _add(self, effect: Value) -> None:
        attribute(effect, Origin("size"))
        self._effects.append(effect)
