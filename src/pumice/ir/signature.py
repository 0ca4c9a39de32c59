"""How a model's Python arguments and results map to a graph's flat inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from pumice.ir.indexing import Shape
from pumice.ir.symbolic import Size, Symbol, leaves


@dataclass(frozen=True)
class OutputLeaf:
    """The graph's output at `position`."""

    position: int
    device: str = "cpu"
    """Where PyTorch would have put it."""


@dataclass(frozen=True)
class InputLeaf:
    """A tensor argument. They are the graph's inputs, in order."""

    dtype: str
    shape: Shape
    contiguous: bool = False
    """The model reads the argument's memory through strides of its own, so its layout matters."""

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class FixedLeaf:
    """A number, string or None that was compiled in."""

    value: object


@dataclass(frozen=True)
class SizeLeaf:
    """An integer that is dynamic, or depends on dynamic sizes."""

    size: Size


@dataclass(frozen=True)
class Container:
    """A tuple, list, dict or registered class, with the means to take one apart and to make one."""

    kind: type
    children: dict[Any, Tree]
    split: Callable[[Any], dict[Any, Any] | None]
    """Gives None if what is not a child differs from the example's."""
    join: Callable[[Sequence[Any]], Any]


Tree: TypeAlias = InputLeaf | OutputLeaf | FixedLeaf | SizeLeaf | Container


@dataclass(frozen=True)
class Guard:
    """Something that capturing assumed about dynamic sizes. It holds where `slack` is not negative."""

    slack: Size
    text: str


@dataclass(frozen=True)
class Signature:
    parameters: dict[str, Tree]
    """The arguments that the model was compiled with, by name."""
    positional: tuple[str, ...]
    """The names that positional arguments take, in order; not all need be among `parameters`."""
    result: Tree
    written: dict[int, int]
    """For each input that the model changes in place, the output that holds its new contents."""
    guards: tuple[Guard, ...]

    @property
    def symbols(self) -> set[Symbol]:
        sizes = [size for tree in self.parameters.values() for size in _sizes(tree)]
        return {leaf for size in sizes for leaf in leaves(size) if isinstance(leaf, Symbol)}


def _sizes(tree: Tree) -> Sequence[Size]:
    if isinstance(tree, Container):
        return [size for child in tree.children.values() for size in _sizes(child)]
    return tree.shape if isinstance(tree, InputLeaf) else [tree.size] if isinstance(tree, SizeLeaf) else []
