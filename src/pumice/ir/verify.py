"""Checks a graph against the rules of its primitives."""

from collections import deque
from collections.abc import Iterable, Iterator

from pumice.ir import ops
from pumice.ir.constraints import ShapeConstraint, as_guards, slides, stays_inside
from pumice.ir.control import READ_PREFIX, Control, ReadSize, every_value, is_read
from pumice.ir.graph import Graph
from pumice.ir.rules import rules
from pumice.ir.symbolic import Size, Sizes, Symbol, at_most, hint, leaves, maximum, substitute, symbol
from pumice.ir.value import Value


class InvalidGraphError(Exception):
    """A graph has no meaning, or has none for some sizes."""


class ShapeConstraints:
    """What must hold of a call's sizes for no kernel to reach outside a tensor. Making it checks the rest."""

    def __init__(self, graph: Graph, is_trusted: bool = False) -> None:
        """Of a graph that Pumice has made, only the sizes that are read from data are in doubt."""
        _check_boundary(graph)
        self._constraints: dict[ShapeConstraint, tuple[Value, str, set[str]]] = {}
        for found, value, rule in _constraints(every_value(graph)):
            if found not in self._constraints:
                names = {symbol.name for symbol in _symbols(found.arguments)}
                names_a_read = any(name.startswith(READ_PREFIX) for name in names)
                if not is_trusted or (names_a_read and _is_exact(found, value)):
                    self._constraints[found] = value, rule, names
        self._checked: deque[Sizes] = deque(maxlen=64)

    def check(self, sizes: Sizes) -> None:
        """It passes over what names a size that has not been read yet."""
        if sizes in self._checked:
            return
        for found, (value, rule, names) in self._constraints.items():
            if names <= sizes.keys() and not found.holds(sizes):
                raise _broken(value, rule)
        if not self._checked:  # those that name no size are now settled for good
            self._constraints = {found: x for found, x in self._constraints.items() if x[2]}
        self._checked.append(dict(sizes))


def verify(graph: Graph) -> None:
    _check_boundary(graph)
    verify_values(graph.values)


def verify_values(values: Iterable[Value]) -> None:
    """For what Pumice made itself, at the example's sizes."""
    for found, value, rule in _constraints(values):
        if _is_exact(found, value) and not found.holds(typical_sizes(found)):
            raise _broken(value, rule)


def _is_exact(found: ShapeConstraint, value: Value) -> bool:
    """Interval arithmetic may refuse a sound view whose index divides."""
    return found.test is not stays_inside or not any(mark in str(value.op) for mark in ("//", "%", "min"))


def typical_sizes(found: ShapeConstraint) -> Sizes:
    return {symbol.name: symbol.hint for symbol in _symbols(found.arguments)}


def _check_boundary(graph: Graph) -> None:
    if [x for x in graph.inputs if isinstance(x.op, ops.Input)] != list(dict.fromkeys(graph.inputs)):
        raise InvalidGraphError("the graph's inputs are not distinct Input values")
    for value in graph.values:
        if isinstance(value.op, ops.Input) and value not in graph.inputs:
            raise InvalidGraphError(f"{value.op} is not among the graph's inputs")
    assigned = [x.op.weight for x in graph.outputs if isinstance(x.op, ops.Assign)]
    if len(set(assigned)) < len(assigned):
        raise InvalidGraphError("a state is assigned twice")
    for op in (x.op for x in graph.values if isinstance(x.op, Control)):
        for inner in op.graphs:
            _check_boundary(inner)
    read = [str(x.op.size) for x in every_value(graph) if isinstance(x.op, ReadSize)]
    if len(set(read)) < len(read):
        raise InvalidGraphError("a size is read twice")


def _constraints(values: Iterable[Value]) -> Iterator[tuple[ShapeConstraint, Value, str]]:
    for value in values:
        for found, rule in rules(value):
            if isinstance(found, ShapeConstraint):
                yield found, value, rule
            elif not found:
                raise _broken(value, rule)


def _symbols(arguments: object) -> set[Symbol]:
    if isinstance(arguments, tuple):
        return {symbol for part in arguments if not isinstance(part, int) for symbol in _symbols(part)}
    return {leaf for leaf in leaves(arguments) if isinstance(leaf, Symbol)}  # type: ignore[arg-type]


def _broken(value: Value, rule: str) -> InvalidGraphError:
    operands = ", ".join(str(x.type) for x in value.operands)
    place = f", in {value.origin.module or value.origin.operator}" if value.origin else ""
    return InvalidGraphError(f"{rule}: {value.type} = {value.op} of ({operands}){place}")


def guards_of(graph: Graph) -> Iterator[Size]:
    """What `verify_values` checks at the example's sizes, as expressions that no sizes may make negative."""
    for found in dict.fromkeys(found for found, _, _ in _constraints(graph.values)):
        yield from (guard for guard in as_guards(found) if hint(guard) >= 0)


def guards_against_one(graph: Graph) -> Iterator[tuple[Size, Value]]:
    """Those that would go without saying if no symbol could be 0 or 1, each with a value that needs it."""
    for found, value in {found: value for found, value, _ in _constraints(every_value(graph))}.items():
        above_one = {
            x.name: symbol(x.name, 2, max(x.high, 2)) for x in _symbols(found.arguments) if x.low in (0, 1)
        }
        for guard in as_guards(found) if above_one else ():
            if not (at_most(0, guard) or is_read(guard)) and at_most(0, substitute(guard, above_one)):
                is_moot_if_empty = found.test in (stays_inside, slides) and not is_read(value.numel)
                yield maximum(guard, -value.numel) if is_moot_if_empty else guard, value
