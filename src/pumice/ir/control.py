"""Primitives by which data decides sizes, branches and loops. The host runs them, and needs no PyTorch.

Only the number that decides comes to the host. Except for `Unpack`, their type is `OPAQUE`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace

from pumice.ir import ops
from pumice.ir.graph import Graph
from pumice.ir.symbolic import Expr, Size, Symbol, as_atom, leaves
from pumice.ir.value import Value

READ_PREFIX = "d"
"""Of the names of the symbols that `ReadSize` binds."""


@dataclass(frozen=True, eq=False)
class ReadSize(ops.HostStep):
    """Its operand, an integer, becomes the value of a symbol. Whatever names that symbol runs afterwards."""

    size: Size

    @property
    def symbol(self) -> Symbol:
        atom = as_atom(self.size)
        assert isinstance(atom, Symbol)
        return atom


@dataclass(frozen=True, eq=False)
class Control(ops.HostStep):
    """Its graphs share the symbols of the one around them. Their outputs after the results are checks."""

    graphs: tuple[Graph, ...] = field(repr=False)
    results: int


@dataclass(frozen=True, eq=False)
class Cond(Control):
    """The first graph if the first operand is true, or else the second, of the other operands."""


@dataclass(frozen=True, eq=False)
class WhileLoop(Control):
    """While the first graph of the operands gives true, the second's results replace the first of them."""


@dataclass(frozen=True, eq=False)
class ForLoop(Control):
    """`count` times, the graph's first `carried` results replace as many operands. The others are stacked."""

    carried: int
    count: Size


@dataclass(frozen=True, eq=False)
class Unpack(ops.HostStep):
    """One of the results of a `Control`."""

    position: int


def is_read(size: Size) -> bool:
    """Whether it depends on the data."""
    return any(leaf.name.startswith(READ_PREFIX) for leaf in leaves(size))


def every_value(graph: Graph) -> Iterator[Value]:
    """Also those within branches and loops."""
    for value in graph.values:
        for inner in value.op.graphs if isinstance(value.op, Control) else ():
            yield from every_value(inner)
        yield value


def with_graphs(op: Control, change: Callable[[Graph], Graph]) -> Control:
    return replace(op, graphs=tuple(map(change, op.graphs)))


def read_symbols(graph: Graph) -> list[Symbol]:
    return [x.op.symbol for x in every_value(graph) if isinstance(x.op, ReadSize)]


def typical_reads(graph: Graph) -> dict[str, int]:
    return {symbol.name: symbol.hint for symbol in read_symbols(graph)}


def symbols_in(value: Value) -> set[str]:
    """The names of those in its shape and its settings."""
    items: list[object] = [*value.shape, *(getattr(value.op, x.name) for x in fields(value.op))]
    found: set[str] = set()
    for item in items:
        if isinstance(item, Expr):
            found.update(leaf.name for leaf in leaves(item) if isinstance(leaf, Symbol))
        elif isinstance(item, Graph):
            found.update(*map(symbols_in, item.values))
        elif isinstance(item, tuple):
            items += item
    return found
