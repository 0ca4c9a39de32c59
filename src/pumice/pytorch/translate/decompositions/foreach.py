"""The `_foreach_` operators, one tensor at a time. Merging then gives many of those one dispatch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.translate.decompositions.registry import decomposes
from pumice.pytorch.translate.registry import aten

_LIKE_THEIR_NAMESAKES = """abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp
    expm1 floor frac lerp lgamma log log10 log1p log2 max mm mul neg pow reciprocal round rsqrt sigmoid sign
    sin sinh sqrt sub tan tanh trunc"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _LIKE_THEIR_NAMESAKES.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "zero": torch.zeros_like,
}
_OVERLOADS = ("default", "Scalar", "ScalarList", "ScalarAndTensor", "List", "Tensor")


def _each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = max(len(x) for x in args if isinstance(x, list | tuple))
    columns = [x if isinstance(x, list | tuple) else [x] * count for x in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _has_no_tensor_of_scalars(*args: Any) -> bool:
    """`addcmul` and `addcdiv` can take their numbers so."""
    return not (len(args) == 4 and isinstance(args[3], Tensor))


for _name, _function in _FUNCTIONS.items():
    _overloads = (f"aten._foreach_{_name}.{x}" for x in _OVERLOADS)
    decomposes(*_overloads, applies=_has_no_tensor_of_scalars)(partial(_each, _function))
