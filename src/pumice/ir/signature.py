"""How a model's Python arguments and results map to a graph's flat inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from pumice.ir.symbolic import Size


@dataclass(frozen=True)
class TensorLeaf:
    position: int


@dataclass(frozen=True)
class FixedLeaf:
    """A number, string or None that was compiled in."""

    value: object


@dataclass(frozen=True)
class SizeLeaf:
    """An integer that depends on the inputs' shapes."""

    size: Size


@dataclass(frozen=True)
class Container:
    """A tuple, list, dict or registered class, with the means to take one apart and to make one."""

    kind: type
    children: dict[Any, Tree]
    split: Callable[[Any], dict[Any, Any]]
    join: Callable[[Sequence[Any]], Any]


Tree: TypeAlias = TensorLeaf | FixedLeaf | SizeLeaf | Container


@dataclass(frozen=True)
class Signature:
    parameters: dict[str, Tree]
    """The arguments that the model was compiled with, by name."""
    positional: tuple[str, ...]
    """The names that positional arguments take, in order; not all need be among `parameters`."""
    result: Tree
