"""Numbers that change from call to call, as an optimiser's do. Kernels get them by value."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pumice.pytorch.compat.dispatcher import overload_name, schema_of

_ONE_WORD, _TWO_WORDS = struct.Struct("<I").unpack, struct.Struct("<II").unpack
_FLOAT32, _FLOAT64 = struct.Struct("<f").pack, struct.Struct("<d").pack
WORDS: dict[torch.dtype, Callable[[Any], tuple[int, ...]]] = {
    torch.float32: lambda x: _ONE_WORD(_FLOAT32(x)),
    torch.float64: lambda x: _TWO_WORDS(_FLOAT64(x)),
    torch.int32: lambda x: (x & 0xFFFFFFFF,),
    torch.int64: lambda x: (x & 0xFFFFFFFF, x >> 32 & 0xFFFFFFFF),
}
"""The bits of a number of each type that can be passed."""


def carrier_of(dtype: torch.dtype) -> torch.dtype:
    """The type that is passed for a number of `dtype`, and holds it exactly."""
    return dtype if dtype in WORDS else torch.float32 if dtype.is_floating_point else torch.int32


class Passing(NamedTuple):
    """The numbers that are passed beside a tensor of some type. Any other is built into the kernel."""

    kinds: tuple[type, ...]
    least: float
    greatest: float
    dtype: torch.dtype


_FLOATS = {
    dtype: Passing(
        (float, int),
        -min(torch.finfo(dtype).max, 2**53),
        min(torch.finfo(dtype).max, 2**53),
        carrier_of(dtype),
    )
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}
_INTEGERS = {
    dtype: Passing((int,), torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)
    for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
}


def _widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Halves are computed in float32 and rounded once. The numbers are not rounded to half at all."""

    def form(x: Tensor, *rest: Any, **named: Any) -> Tensor:
        if x.itemsize != 2 or not x.is_floating_point():
            return function(x, *rest, **named)
        wide = [y.float() if isinstance(y, Tensor) else y for y in (x, *rest)]
        return function(*wide, **named).to(x.dtype)

    return form


def _rounded(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The numbers are first rounded to the tensor's type."""
    return lambda x, *rest: function(
        x, *(y if y is None else torch.as_tensor(y, dtype=x.dtype) for y in rest)
    )


_FOR_FLOATS = {
    "addcmul": _widened(lambda x, a, b, value=1: x + a * b * value),
    "addcdiv": _widened(lambda x, a, b, value=1: x + a / b * value),
    "lerp": _widened(lambda x, end, weight: torch.lerp(x, end, weight)),
}
_FOR_ALL: dict[str, Callable[..., Tensor]] = {
    "add": _widened(lambda x, y, alpha=1: x + y * alpha),
    "sub": _widened(lambda x, y, alpha=1: x - y * alpha),
    "rsub": _widened(lambda x, y, alpha=1: y - x * alpha),
    "mul": _widened(torch.mul),
    "div": _widened(torch.div),
    "fill": lambda x, value: value.to(x.dtype).expand_as(x),
    "masked_fill": lambda x, mask, value: torch.where(mask, value.to(x.dtype), x),
    **{
        name: _rounded(getattr(torch, name))
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max")
    },
}


def passings(operator: Any) -> dict[torch.dtype, Passing]:
    """By the type of the operator's first tensor. Its other tensors must have that type too, or be masks."""
    name = _base_name(operator)
    if overload_name(operator) not in ("default", "Tensor", "Scalar"):
        return {}
    if name in _FOR_ALL:
        return _FLOATS | _INTEGERS
    return _FLOATS if name in _FOR_FLOATS else {}


def taking_tensors(operator: Any) -> Callable[..., Any]:
    """An operator that has `passings`, with tensors in the place of its numbers."""
    form = (_FOR_FLOATS | _FOR_ALL)[_base_name(operator)]
    if not schema_of(operator).name.endswith("_"):
        return form
    return lambda x, *rest, **named: x.copy_(form(x, *rest, **named))


def _base_name(operator: Any) -> str:
    return str(schema_of(operator).name).removeprefix("aten::").removesuffix("_")
