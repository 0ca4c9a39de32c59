"""Functions that are traced into a graph, and that "vk" can also run as they are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pumice.pytorch.compat.dispatcher import is_traced
from pumice.pytorch.translate.registry import F


class Decomposition(NamedTuple):
    function: Callable[..., Any]
    is_eager: bool
    """Whether "vk" calls it, as it must if data decides a size or a loop, and does not make it one plan."""
    applies: Callable[..., bool]


DECOMPOSITIONS: dict[str, Decomposition] = {}
"""By the operator's name, since its library may not be loaded yet."""


def decomposes(
    *names: str, eager: bool = False, applies: Callable[..., bool] = lambda *_: True
) -> Callable[[F], F]:
    """Where it `applies` to the positional arguments, it comes before any translation."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(names, Decomposition(function, eager, applies)))
        return function

    return register


def decomposition_of(operator: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    found = DECOMPOSITIONS.get(str(operator))
    return found.function if found is not None and found.applies(*args) else None


def fused(function: Callable[..., Any]) -> Any:
    """Makes it an operator, which "vk" compiles as a whole."""
    name = function.__name__.lstrip("_")
    torch.library.define(f"pumice::{name}", torch.library.infer_schema(function, mutates_args=()))
    torch.library.register_fake(f"pumice::{name}", function)
    torch.library.impl(f"pumice::{name}", "CPU", function)
    decomposes(f"pumice.{name}.default")(function)
    return getattr(torch.ops.pumice, name).default


torch.library.define("pumice::read_size", "(Tensor count) -> SymInt")
torch.library.register_fake("pumice::read_size", lambda _: torch.library.get_ctx().new_dynamic_size())


def read_size(count: Tensor) -> Any:
    """Unlike `item`, it is known not to be negative, and every tracer that allows such sizes takes it."""
    return torch.ops.pumice.read_size(count) if is_traced(count) else int(count)


def require(condition: Tensor, message: str) -> None:
    if is_traced(condition):
        torch.ops.aten._assert_async.msg(condition, message)
    elif not condition:
        raise RuntimeError(message)


def iterate(
    goes_on: Callable[..., Tensor],
    step: Callable[..., tuple[Tensor, ...]],
    state: tuple[Tensor, ...],
    *others: Tensor,
) -> Any:
    """Both functions take the state and the others. The state's tensors must be new and contiguous."""
    if is_traced(state[0]):
        return torch.ops.higher_order.while_loop(goes_on, step, state, others)
    while goes_on(*state, *others):
        state = step(*state, *others)
    return state
