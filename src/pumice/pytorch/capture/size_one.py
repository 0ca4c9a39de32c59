"""Export takes a dynamic size to be above 1, and notes no guard for that. Calls may bring 1, or 0."""

import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymInt
from torch.fx import GraphModule, Node

from pumice.ir import Graph
from pumice.ir.signature import Guard
from pumice.ir.symbolic import at_most
from pumice.ir.verify import guards_against_one
from pumice.pytorch.capture.nodes import all_nodes, example_of, may_have_been_written, name_of
from pumice.pytorch.compat.patching import replaced
from pumice.pytorch.translate.registry import axis_of
from pumice.pytorch.translate.sizes import hint_of, least_size

_AGREE_AT_ONE = ("torch", "transformers", "diffusers", "pumice")
"""Packages whose branches on a size of 1 only take a shorter way to the same result."""
_KEEP_THE_SHAPE = ("to", "alias", "detach", "contiguous", "clone", "broadcast_tensors", "getitem")


class Branch(NamedTuple):
    """One that the model's Python would take the other way if `size` were 1."""

    size: Any
    filename: str
    lineno: int


@contextmanager
def recording_branches() -> Iterator[list[Branch]]:
    """Hold `tracing_lock`."""
    branches = list[Branch]()
    decide: Callable[[SymBool], bool] = SymBool.__bool__

    def recording(condition: SymBool) -> bool:
        taken, caller = decide(condition), sys._getframe(1)
        if str(caller.f_globals.get("__name__")).partition(".")[0] not in _AGREE_AT_ONE:
            expression = condition.node.expr
            flipping = (x for x in expression.free_symbols if _at_one(expression, x) == (not taken))
            branches.extend(Branch(x, caller.f_code.co_filename, caller.f_lineno) for x in flipping)
        return taken

    with replaced(SymBool, "__bool__", recording):
        yield branches


def _at_one(condition: Any, size: Any) -> Any:
    with suppress(ArithmeticError, TypeError):  # it may divide by one less
        return condition.subs(size, 1)


def warn_of_branches(
    branches: Collection[Branch], ranges: Any, asked: Collection[tuple[float, float]]
) -> None:
    """Most such branches are harmless, as a causal mask is for one token, so a size of 1 is not refused."""
    for size, filename, lineno in dict.fromkeys(branches):
        if size in ranges and least_size(ranges[size], asked) <= 1:
            message = (
                "this line asks whether a dynamic size is 1. The program runs the branch for larger "
                "sizes, even where it is 1. A Dim with min=2 refuses that size"
            )
            warnings.warn_explicit(message, UserWarning, filename, lineno)


def warn_of_sizes_from_data(sizes: Collection[SymInt]) -> None:
    """Of the `sizes` that must not be 1, no check before a call can see those that depend on the data."""
    if any(hint_of(size) is None for size in sizes):
        warnings.warn(
            "the model squeezes or reshapes an axis whose size depends on the data. Where that is 1, "
            "the program still keeps the axis, or copies where PyTorch would give a view",
            stacklevel=2,
        )


def guards_for_size_one(graph: Graph) -> list[Guard]:
    """As for `x[:2]`, whose length export takes to be 2 whatever the size."""
    needing = {slack: value for slack, value in guards_against_one(graph) if not at_most(0, slack)}
    return [
        Guard(slack, f"{value.origin.operator if value.origin else value.op} meets a size above 1")
        for slack, value in needing.items()
    ]


def skipped_sums(module: GraphModule) -> list[SymInt]:
    """The dynamic sizes at whose 1 `sum_to_size` would return its operand, where a result could show that."""
    found: list[Any] = []
    for node in (x for x in all_nodes(module) if x.op == "call_function" and name_of(x) == "sum_to_size"):
        x, total = example_of(node.all_input_nodes[0]), example_of(node)
        if x.dtype is not total.dtype or may_have_been_written(x) or may_have_been_written(total):
            found += [size for size in x.shape if isinstance(size, SymInt)]
    return found


def squeezed_sizes(module: GraphModule) -> list[SymInt]:
    """The dynamic sizes whose axis `squeeze` would drop at 1, where a result could show that."""
    found: list[Any] = []
    for node in all_nodes(module):
        if name_of(node) in ("squeeze", "squeeze_", "squeeze_copy") and node.op == "call_function":
            shape = example_of(node.all_input_nodes[0]).shape
            dims: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
            axes = [axis_of(len(shape), dim) for dim in ([dims] if isinstance(dims, int) else dims)]
            sizes = [shape[axis] for axis in axes if shape and isinstance(shape[axis], SymInt)]
            found += sizes if sizes and _shows_its_axes(node) else []
    return found


def _shows_its_axes(start: Node) -> bool:
    reached = [start]
    for node in reached:
        for user in node.users:
            if name_of(user) in _KEEP_THE_SHAPE or torch.Tag.pointwise in getattr(user.target, "tags", ()):
                reached += [] if user in reached else [user]
            elif user.op == "output" or not (_sets_the_shape(user, node) or _has_no_axes(example_of(user))):
                return True
    return False


def _sets_the_shape(user: Node, operand: Node) -> bool:
    is_index = name_of(user) == "index_select" and user.args[0] is not operand
    return is_index or name_of(user) in ("view", "reshape")


def _has_no_axes(example: Any) -> bool:
    return not isinstance(example, tuple | list) and not getattr(example, "ndim", 0)
