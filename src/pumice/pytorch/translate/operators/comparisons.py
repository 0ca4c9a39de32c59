"""Comparisons, logic and selection."""

import math
import operator
from collections.abc import Callable
from functools import partial

import torch

from pumice.ir import DType, Expr, Operand, Scalar, TensorType, Value, as_value, elementwise, fill, where
from pumice.pytorch.tensors import TORCH_DTYPES, dtype_of
from pumice.pytorch.translate.registry import aten, translates


def common_dtype(a: Operand, b: Operand) -> DType:
    """The type to which PyTorch promotes two operands."""

    def example(x: Operand) -> torch.Tensor | float:
        if isinstance(x, Value):
            return torch.empty([1] * x.rank, dtype=TORCH_DTYPES[x.dtype], device="meta")
        return 1 if isinstance(x, Expr) else x

    return dtype_of(torch.result_type(example(a), example(b)))


def _compare(comparison: Callable[[Value, Value], Value], a: Operand, b: Operand) -> Value:
    dtype = common_dtype(a, b)
    return comparison(as_value(a, dtype), as_value(b, dtype))


def _logical(function: Scalar, *operands: Value) -> Value:
    return elementwise(function, *(x.to(DType.BOOL) for x in operands))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _packet, _comparison = getattr(aten, _name), getattr(Value, _name, None) or getattr(operator, _name)
    translates(_packet.Tensor, _packet.Scalar)(partial(_compare, _comparison))

for _function in (Scalar.AND, Scalar.OR, Scalar.XOR, Scalar.NOT):
    translates(getattr(aten, f"logical_{_function}").default)(partial(_logical, _function))


@translates(aten.where.self)
def select(condition: Value, a: Operand, b: Operand, *, out: TensorType) -> Value:
    return where(condition.to(DType.BOOL), as_value(a, out.dtype), as_value(b, out.dtype))


@translates(aten.isnan.default)
def is_nan(x: Value) -> Value:
    return x.ne(x)


@translates(aten.isinf.default)
def is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf) if x.dtype.is_float else fill(False, DType.BOOL, x.shape)
