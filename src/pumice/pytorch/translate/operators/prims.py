"""The few of PyTorch's own primitives in which its decompositions end."""

from collections.abc import Sequence
from typing import Any

import torch

from pumice.ir import Operand, Size, TensorType, Value, as_value, build
from pumice.pytorch.translate.operators import arithmetic, reductions, views
from pumice.pytorch.translate.registry import translates

prims: Any = torch.ops.prims

translates(prims.view_of.default, prims.clone.default)(views.alias)
translates(prims.copy_strided.default)(lambda x, _strides: x)
translates(prims.transpose.default)(views.permute)
translates(prims.rev.default)(views.flip)


@translates(prims.convert_element_type.default)
def convert(x: Value, _dtype: object = None) -> Value:
    return arithmetic.convert(x)


@translates(
    prims.reshape.default, prims.collapse_view.default, prims.split_dim.default, prims.squeeze.default
)
def reshape(x: Value, *_how: object, out: TensorType) -> Value:
    return build.reshape(x, out.shape)


@translates(prims.broadcast_in_dim.default)
def broadcast_in_dim(x: Value, shape: Sequence[Size], kept: Sequence[int]) -> Value:
    sizes = dict(zip(kept, x.shape, strict=True))
    return build.broadcast(build.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@translates(prims.iota.default)
def iota(_length: Size, *, start: Operand, step: Operand, requires_grad: bool, out: TensorType) -> Value:
    return build.iota(out.shape, 0, out.dtype) * as_value(step, out.dtype) + as_value(start, out.dtype)


@translates(prims.var.default, promote=True)
def variance(x: Value, dims: Sequence[int], correction: float | None = 1, *, out: TensorType) -> Value:
    return reductions.variance(x, dims, correction=correction, out=out)
