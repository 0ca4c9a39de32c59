"""A graph of values, and the one way in which passes change it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property

from pumice.ir import ops
from pumice.ir.indexing import Order, affine_strides, axes, flatten
from pumice.ir.types import TensorType
from pumice.ir.value import Origin, Value


@dataclass(frozen=True, eq=False)
class Graph:
    """The inputs, and all the values that the outputs depend on."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    names: Mapping[str, Value] = field(default_factory=dict)
    """Values to keep track of through rewrites, for debugging. A name keeps nothing alive."""

    @cached_property
    def values(self) -> list[Value]:
        """Every value, each after its operands."""
        return sorted(ancestors([*self.inputs, *self.outputs]), key=lambda value: value.serial)

    @cached_property
    def users(self) -> dict[Value, list[Value]]:
        users: dict[Value, list[Value]] = {value: [] for value in self.values}
        for value in self.values:
            for operand in dict.fromkeys(value.operands):
                users[operand].append(value)
        return users

    def states(self) -> dict[ops.Weight, TensorType]:
        return {x.op.weight: x.type for x in self.values if isinstance(x.op, ops.State | ops.Assign)}

    def only_user(self, value: Value) -> Value | None:
        """The one value that reads `value`, if nothing else does and it is no output."""
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.outputs else None

    def rewrite(self, rule: Callable[[Value, Value], Value]) -> Graph:
        """A graph in which each value is replaced by `rule(value, remade)`.

        `remade` is the same primitive on the operands' replacements; return it to change nothing.
        """
        replaced: dict[Value, Value] = {}
        for value in self.values:
            remade = Value(value.op, [replaced[x] for x in value.operands], value.dtype, value.shape)
            replaced[value] = remade if isinstance(value.op, ops.Input) else rule(value, remade)
            attribute(replaced[value], value.origin or Origin("unknown"))
        names = {name: replaced[x] for name, x in self.names.items() if x in replaced}
        return Graph(tuple(replaced[x] for x in self.inputs), tuple(replaced[x] for x in self.outputs), names)

    def bind(self, constants: Mapping[Value, Value]) -> Graph:
        """The graph in which some inputs are constants instead."""
        bound = {x: Value(constant.op, [], x.dtype, x.shape) for x, constant in constants.items()}
        for given, constant in bound.items():
            constant.origin = given.origin
        return self.with_inputs((x for x in self.inputs if x not in bound), bound)

    def with_inputs(self, inputs: Iterable[Value], replacements: Mapping[Value, Value]) -> Graph:
        """The graph of other `inputs`, from which the `replacements` of some of its leaves are computed."""
        replaced = {x: x for x in self.inputs} | dict(replacements)
        for value in (x for x in self.values if x not in replaced):
            replaced[value] = Value(value.op, [replaced[x] for x in value.operands], value.dtype, value.shape)
            replaced[value].origin = value.origin
        return Graph(tuple(inputs), tuple(replaced[x] for x in self.outputs))

    def __str__(self) -> str:
        names = {value: f"%{number}" for number, value in enumerate(self.values)}
        lines = []
        for value in self.values:
            settings = [f"{f.name}={getattr(value.op, f.name)}" for f in fields(value.op) if f.repr]
            arguments = ", ".join([*(names[x] for x in value.operands), *settings])
            line = f"{names[value]}: {value.type} = {type(value.op).__name__}({arguments})"
            lines.append(f"{line}  # {value.origin.module}" if value.origin and value.origin.module else line)
        return "\n".join([*lines, f"return {', '.join(names[x] for x in self.outputs)}"])


def source_order(value: Value, order: Order) -> Order | None:
    """How the tensor behind `value` must lie for that to have `order`. None unless it is only permuted."""
    while isinstance(value.op, ops.View):
        own, index, source = axes(value.shape), value.op.index, value.operands[0]
        moving = [index.index(own[axis]) for axis in order if value.shape[axis] != 1 and own[axis] in index]
        if len(moving) != sum(size != 1 for size in value.shape) or value.numel != source.numel:
            return None
        value, order = source, (*(axis for axis in range(source.rank) if axis not in moving), *moving)
    return order


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> set[Value]:
    """`values` and all that they depend on, leaving out and not looking past those that `stop` accepts."""
    found: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found and not stop(value):
            found.add(value)
            pending.extend(value.operands)
    return found


def attribute(value: Value, origin: Origin) -> None:
    """Give `origin` to `value` and to the newly made values behind it."""
    pending = [value]
    while pending:
        if (fresh := pending.pop()).origin is None:
            fresh.origin = origin
            pending += fresh.operands


def behind_views(value: Value) -> Value:
    while isinstance(value.op, ops.View):
        value = value.operands[0]
    return value


def keeps_precision(value: Value) -> bool:
    return value.origin is not None and value.origin.keeps_precision


def is_constant(value: Value) -> bool:
    """Whether `value` is a constant, or a view of one."""
    return isinstance(behind_views(value).op, ops.Constant)


def has_adjacent(value: Value, axis: int) -> bool:
    """Whether `value` is a view whose neighbours along `axis` are adjacent, if its operand is row-major."""
    if not isinstance(value.op, ops.View):
        return False
    linear = affine_strides(flatten(value.op.index, value.operands[0].shape), value.shape)
    return linear is not None and linear[1][axis] == 1
