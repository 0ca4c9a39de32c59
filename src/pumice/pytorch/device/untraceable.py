"""Calls that tracing would accept, but give another meaning than PyTorch's real kernels do."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.compat.dispatcher import schema_of, tree_leaves
from pumice.pytorch.device.calls import may_be_refused

_ARITHMETIC_IN_PLACE = frozenset(
    [
        "add_",
        "sub_",
        "mul_",
        "div_",
        "addcmul_",
        "addcdiv_",
        "pow_",
        "remainder_",
        "fmod_",
        "floor_divide_",
        "clamp_",
        "clamp_min_",
        "clamp_max_",
    ]
)
_ACCEPTS: dict[str, Callable[..., bool]] = {
    "bucketize": lambda _x, boundaries: boundaries.dim() == 1,
    "complex": lambda real, imaginary: real.dtype is imaginary.dtype,
    "multinomial": lambda _weights, count, *_: count > 0,
}
"""What the real kernels check of their positional arguments, and the fake ones do not."""


def why_not_traced(
    operator: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    targets: Sequence[Tensor],
    tensors: list[Tensor],
) -> str | None:
    """Why the CPU must run the call, if it must. The reason is empty where the CPU is expected to raise."""
    name = schema_of(operator).name.removeprefix("aten::")
    if any(x.is_conj() or x.is_neg() or may_be_refused(x, tensors) for x in targets):
        return ""
    if name in ("fill_", "masked_fill_") and _overflows(args[-1], args[0].dtype):
        return ""
    if name in _ARITHMETIC_IN_PLACE and _loses_fractions(name, args, kwargs):
        return ""
    if name.removeprefix("_foreach_") in ("pow", "pow_") and _inverts_integers(*args[:2]):
        return ""
    if name in _ACCEPTS and not _ACCEPTS[name](*args):
        return ""
    if name in ("upsample_bilinear2d", "upsample_bicubic2d") and not args[0].is_floating_point():
        return "PyTorch resamples integers in fixed point"
    return None


def _overflows(number: Any, dtype: torch.dtype) -> bool:
    if type(number) not in (int, float) or dtype is torch.bool or dtype.is_complex:
        return False
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    least = -limits.max if dtype is torch.uint8 and type(number) is int else limits.min  # those wrap around
    return not least <= number <= limits.max and (math.isfinite(number) or not dtype.is_floating_point)


def _inverts_integers(base: Any, exponent: Any) -> bool:
    has_integers = any(
        isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex()) for x in tree_leaves(base)
    )
    return has_integers and any(type(x) is int and x < 0 for x in tree_leaves(exponent))


def _loses_fractions(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if args[0].is_floating_point() or args[0].is_complex():
        return False
    given = [*args[1:], *(x for key, x in kwargs.items() if key == "alpha")]
    has_float = any(x.is_floating_point() if isinstance(x, Tensor) else type(x) is float for x in given)
    return has_float or (name == "div_" and kwargs.get("rounding_mode") is None)
