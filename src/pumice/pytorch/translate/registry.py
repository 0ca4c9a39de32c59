"""The table of translations. An operator is supported exactly when its function accepts the node."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from pumice.errors import UnsupportedError
from pumice.ir import TensorType, Value
from pumice.pytorch.compat.dispatcher import OpOverload, OpOverloadPacket, schema_of

aten: Any = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])

# These choose the result's type, which is known already, or concern only PyTorch's own memory.
_IGNORED = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"})


@dataclass(frozen=True)
class Translation:
    function: Callable[..., Any]
    signature: inspect.Signature
    promotes: bool
    keeps_precision: bool

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]) -> Any:
        """`results` are types, or None for what the operator does not give."""
        kwargs = {name: argument for name, argument in kwargs.items() if name not in _IGNORED}
        result: TensorType | None = next(filter(None, results), None)
        if self.promotes and result is not None:
            wide = result.dtype.arithmetic
            args = [x.to(wide) if isinstance(x, Value) else x for x in args]
        if "out" in self.signature.parameters:
            kwargs["out"] = result
        if "outs" in self.signature.parameters:
            kwargs["outs"] = results
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UnsupportedError(f"this form of the call is not translated: {error}") from error
        return self.function(*args, **kwargs)


TRANSLATIONS: dict[OpOverload, Translation] = {}
COMPLEX_TRANSLATIONS: dict[OpOverload, Translation] = {}
"""For calls that take or give a complex tensor."""


def translates(
    *operators: OpOverload | OpOverloadPacket,
    promote: bool = False,
    keeps_precision: bool = False,
    table: dict[OpOverload, Translation] = TRANSLATIONS,
) -> Callable[[F], F]:
    """Register a function that takes the operator's arguments, with tensors as IR values.

    It raises `UnsupportedError` for a call that it cannot handle. A keyword `out` receives the type of the
    (first) result, and `outs` those of all. With `promote`, tensors arrive converted to the type in which the
    first is computed. Either way, what the function returns is converted to the result's type. With
    `keeps_precision`, its steps keep their types under `precision="fp16"`.
    """

    def register(function: F) -> F:
        for overload in _overloads(operators):
            assert overload not in table, f"{overload} is translated twice"
            table[overload] = Translation(function, inspect.signature(function), promote, keeps_precision)
        return function

    return register


translates_complex = partial(translates, keeps_precision=True, table=COMPLEX_TRANSLATIONS)


def axis_of(x: Value | int, dim: int) -> int:
    """A dimension counted from zero. A tensor of rank 0 is treated as having one."""
    return dim % max(x.rank if isinstance(x, Value) else x, 1)


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call changes in place."""
    formals = schema_of(operator).arguments if isinstance(operator, OpOverload) else []
    given = {formal.name: x for formal, x in zip(formals, args, strict=False)} | dict(kwargs)
    return [given.get(x.name) for x in formals if x.alias_info is not None and x.alias_info.is_write]


def _overloads(operators: Sequence[OpOverload | OpOverloadPacket]) -> Iterator[OpOverload]:
    for operator in operators:
        if isinstance(operator, OpOverload):
            yield operator
        else:
            every = (getattr(operator, name) for name in operator.overloads())
            yield from (overload for overload in every if _is_functional(overload))


def _is_functional(overload: OpOverload) -> bool:
    """Leaves out a packet's `out=` forms, and TorchScript's overloads for plain numbers."""
    schema = schema_of(overload)
    return not schema.is_mutable and all(isinstance(x.type, torch.TensorType) for x in schema.returns)
