"""Operators whose floats change from call to call, as an optimiser's do, in forms that take tensors."""

from collections.abc import Callable
from typing import Any

import torch

from pumice.pytorch.compat.dispatcher import overload_name, schema_of

_FORMS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": torch.mul,
    "div": torch.div,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": lambda x, end, weight: torch.lerp(x, end, torch.as_tensor(weight).to(x.dtype)),
    "fill": lambda x, value: torch.as_tensor(value).expand_as(x),
}


def form_of(operator: Any) -> Callable[..., Any] | None:
    """The operator with its floats as tensors. For float32 only: other types would round differently."""
    name, overload = schema_of(operator).name.partition("::")[2], overload_name(operator)
    form = _FORMS.get(name.removesuffix("_")) if overload in ("default", "Tensor", "Scalar") else None
    if form is None or not name.endswith("_"):
        return form
    return lambda x, *rest, **named: x.copy_(form(x, *rest, **named))
