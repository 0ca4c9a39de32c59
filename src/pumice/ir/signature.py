"""How a model's Python arguments and results map to a graph's flat inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from pumice.ir.indexing import Shape
from pumice.ir.symbolic import Size, Symbol, leaves


@dataclass(frozen=True)
class OutputLeaf:
    """The graph's output at `position`."""

    position: int
    device: str = "cpu"
    """Where PyTorch would have put it."""
    as_pairs: bool = False
    """It is complex, and the graph has its real and imaginary parts along a last axis."""


@dataclass(frozen=True)
class InputLeaf:
    """A tensor argument. They are the graph's inputs, in order."""

    dtype: str
    shape: Shape
    contiguous: bool = False
    """What the model means depends on the argument's strides, and it was captured for contiguous ones."""
    strides: Shape | None = None
    """Likewise, but for these."""
    as_pairs: bool = False
    """It is complex, and the graph takes its real and imaginary parts along a last axis."""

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
    template: Any = None
    """How the file that it was loaded from describes it."""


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
    defaults: dict[str, object] = field(default_factory=dict)
    """The model's own, where they are None, numbers, strings or tuples of those."""

    @property
    def symbols(self) -> set[Symbol]:
        given = [leaf for tree in self.parameters.values() for _, leaf in leaves_of(tree)]
        sizes = [size for leaf in given if isinstance(leaf, InputLeaf) for size in leaf.shape]
        sizes += [leaf.size for leaf in given if isinstance(leaf, SizeLeaf)]
        return {leaf for size in sizes for leaf in leaves(size) if isinstance(leaf, Symbol)}

    @property
    def complex_outputs(self) -> set[int]:
        """The positions of those that are pairs, unless a host call makes them."""
        given = [
            x for tree in self.parameters.values() for _, x in leaves_of(tree) if isinstance(x, InputLeaf)
        ]
        found = {x.position for _, x in leaves_of(self.result) if isinstance(x, OutputLeaf) and x.as_pairs}
        return found | {output for at, output in self.written.items() if given[at].as_pairs}

    @property
    def typical_sizes(self) -> dict[str, int]:
        return {symbol.name: symbol.hint for symbol in self.symbols}


def leaves_of(tree: Tree, path: str = "") -> list[tuple[str, Tree]]:
    """In order, each with its path: the keys on the way to it, joined by dots."""
    if not isinstance(tree, Container):
        return [(path, tree)]
    children = tree.children.items()
    return [
        leaf for key, child in children for leaf in leaves_of(child, f"{path}.{key}" if path else str(key))
    ]
