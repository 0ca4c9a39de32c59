"""Tensors made from numbers, and assertions."""

from pumice.ir import (
    DType,
    Operand,
    Scalar,
    Size,
    TensorType,
    Value,
    as_value,
    build,
    elementwise,
    fill,
    where,
)
from pumice.ir.symbolic import Expr, fits_int32, maximum
from pumice.pytorch.translate.registry import aten, translates


@translates(aten.full.default, aten.full_like.default, aten.fill.Scalar)
def full(_shape: object, number: Operand, *, out: TensorType) -> Value:
    return build.broadcast(as_value(number, out.dtype), out.shape)


@translates(aten.scalar_tensor.default)
def scalar_tensor(number: Operand, *, out: TensorType) -> Value:
    return as_value(number, out.dtype)


@translates(
    aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default, aten.empty_like.default
)
def empty(*_layout: object, out: TensorType) -> Value:
    return fill(0, out.dtype, out.shape)


@translates(aten.arange.start_step)
def arange(start: Operand, _end: Operand, step: Operand = 1, *, out: TensorType) -> Value:
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        is_small = out.dtype is not DType.INT64 and all(
            map(fits_int32, (start, start + step * (out.shape[0] - 1)))
        )
        dtype = DType.INT32 if is_small else DType.INT64
    else:
        dtype = out.dtype.arithmetic
    return build.iota(out.shape, 0, dtype) * as_value(step, dtype) + as_value(start, dtype)


@translates(
    aten.linspace.default,
    aten.linspace.Tensor_Tensor,
    aten.linspace.Tensor_Scalar,
    aten.linspace.Scalar_Tensor,
)
def linspace(start: Operand, end: Operand, _steps: Size, *, out: TensorType) -> Value:
    """PyTorch's decomposition keeps the ends' fractions for an integer result, and needs float64 for any."""
    if out.dtype.is_integer:
        start, end = as_value(start, out.dtype), as_value(end, out.dtype)
    wide, last = out.dtype.arithmetic if out.dtype.is_float else DType.FLOAT64, out.shape[0] - 1
    first, final, at = as_value(start, wide), as_value(end, wide), build.iota(out.shape, 0)
    step = (final - first) / as_value(maximum(last, 1), wide)
    return where(
        at < as_value(maximum(out.shape[0] // 2, 1), at.dtype),
        first + step * at.to(wide),
        final - step * (last - at).to(wide),
    )


@translates(aten.logspace.Tensor_Tensor, aten.logspace.Tensor_Scalar, aten.logspace.Scalar_Tensor)
def logspace(start: Operand, end: Operand, steps: Size, base: float = 10, *, out: TensorType) -> Value:
    return elementwise(Scalar.POW, base, linspace(start, end, steps, out=out))


@translates(aten._assert_async.default, aten._assert_async.msg)
def require(condition: Value, _message: str = "") -> Value:
    return elementwise(Scalar.REQUIRE, condition.to(DType.BOOL))
