"""Cuts a graph into as few parts as it can, for each GPU and the CPU in turn."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pumice.ir import Graph, Value, control, ops
from pumice.ir.graph import ancestors
from pumice.ir.types import OPAQUE


@dataclass(frozen=True)
class GpuPart:
    """`graph` takes `sources` and gives `results`, values of the whole graph; its assignments follow."""

    graph: Graph
    sources: tuple[Value, ...]
    results: tuple[Value, ...]
    device: int


@dataclass(frozen=True)
class HostPart:
    calls: tuple[Value, ...]


def partition(graph: Graph, placement: Mapping[Value, int] | None = None) -> list[GpuPart | HostPart]:
    """Constants belong to no part: each that uses one has it as a constant of its own.

    `placement` has the number of the device for each value, if there are several.
    """
    sites = _Stages(placement or {})
    return min((_parts(graph, _stages(graph, sites, first), sites) for first in (0, sites.host)), key=len)


def is_host_step(value: Value) -> bool:
    return isinstance(value.op, ops.HostStep)


class _Stages:
    """Numbers the stages of a run, which cycle through the devices and then the host."""

    def __init__(self, placement: Mapping[Value, int]) -> None:
        self._placement, self.host = placement, max(placement.values(), default=0) + 1

    def of(self, value: Value) -> int:
        return self.host if is_host_step(value) else self._placement.get(value, 0)

    def of_stage(self, stage: int) -> int:
        return stage % (self.host + 1)

    def next_stage(self, value: Value, earliest: int) -> int:
        return earliest + self.of_stage(self.of(value) - earliest)

    def last_stage(self, value: Value, latest: int) -> int:
        return latest - self.of_stage(latest - self.of(value))


def _stages(graph: Graph, sites: _Stages, first: int) -> dict[Value, int]:
    """The earliest stage of each value, from `first` on.

    Constants, what follows from them alone and views of what a GPU is given have none: they are made again
    wherever they are needed. Nor has a state, unless another device reads it.
    """
    stages: dict[Value, int] = {}
    ready: dict[Value, int] = {}
    fixed: set[Value] = set()
    readers: dict[str, Value] = {}
    for value in graph.values:
        on_host, operands = is_host_step(value), value.operands
        awaited = [readers[name] for name in readers and control.symbols_in(value) & readers.keys()]
        earliest = max((ready[x] for x in (*operands, *awaited)), default=first)
        if isinstance(value.op, control.ReadSize):
            readers[value.op.symbol.name] = value
        if on_host:
            from_gpu = [x for x in operands if not isinstance(x.op, ops.Input | ops.HostStep)]
            earliest = max([earliest, *(sites.next_stage(x, ready[x]) for x in from_gpu)])
        if isinstance(value.op, ops.State) and _is_read_remotely(value, graph, sites):
            ready[value] = stages[value] = sites.next_stage(value, first)
        elif isinstance(value.op, ops.Input | ops.State):
            ready[value] = first
        elif not on_host and not isinstance(value.op, ops.Assign) and fixed.issuperset(operands):
            fixed.add(value)
            ready[value] = earliest
        elif isinstance(value.op, ops.View) and (operands[0] not in stages or is_host_step(operands[0])):
            ready[value] = earliest
        else:
            ready[value] = stages[value] = sites.next_stage(value, earliest)
    # Whatever the host or the caller takes from a GPU has to be made in some stage.
    for value in [*graph.outputs, *(x for call in graph.values if is_host_step(call) for x in call.operands)]:
        passes_through = isinstance(value.op, ops.Input) and (
            value.type == OPAQUE or value not in graph.outputs
        )
        if value not in stages and not passes_through:
            stages[value] = sites.next_stage(value, ready[value])
    _delay_assignments(graph, stages, sites)
    return stages


def _is_read_remotely(value: Value, graph: Graph, sites: _Stages) -> bool:
    return any(
        sites.of(user) != sites.of(value)
        or (isinstance(user.op, ops.View) and _is_read_remotely(user, graph, sites))
        for user in graph.users[value]
        if not is_host_step(user)
    )


def _delay_assignments(graph: Graph, stages: dict[Value, int], sites: _Stages) -> None:
    """State changes only once nothing reads its old contents any more."""
    states = {value.op.weight: value for value in graph.values if isinstance(value.op, ops.State)}
    for value in graph.outputs:
        if isinstance(value.op, ops.Assign) and value.op.weight in states:
            pending = [states[value.op.weight]]
            while pending:
                reader = pending.pop()
                stages[value] = max(stages[value], sites.last_stage(value, stages.get(reader, 0)))
                pending += graph.users[reader] if reader not in stages or not reader.operands else []


def _parts(graph: Graph, stages: dict[Value, int], sites: _Stages) -> list[GpuPart | HostPart]:
    parts: list[GpuPart | HostPart] = []
    wanted = set(graph.outputs)
    for stage in sorted(set(stages.values()), reverse=True):
        members = [value for value in graph.values if stages.get(value) == stage]
        if sites.of_stage(stage) == sites.host:
            parts.append(HostPart(tuple(members)))
            wanted.update(x for call in members for x in call.operands)
        elif results := [value for value in members if value in wanted]:
            parts.append(part := _cut(results, stage, stages, sites, graph.names))
            wanted.update(part.sources)
    return parts[::-1]


def _cut(
    results: list[Value], stage: int, stages: dict[Value, int], sites: _Stages, names: Mapping[str, Value]
) -> GpuPart:
    device = sites.of_stage(stage)

    def is_outside(value: Value) -> bool:
        if isinstance(value.op, ops.State):
            return sites.of(value) != device
        return isinstance(value.op, ops.Input) or (stages.get(value, stage) != stage and not _is_leaf(value))

    inside = ancestors(results, stop=is_outside)
    sources = _in_order({x for value in inside for x in value.operands}.union(results) - inside)
    copies: dict[Value, Value] = {}
    for value in [*sources, *_in_order(inside)]:
        op = value.op if value in inside else ops.Input(f"source{len(copies)}")
        copies[value] = Value(
            op, [copies[x] for x in value.operands if value in inside], value.dtype, value.shape
        )
        copies[value].origin = value.origin
    results = sorted(results, key=lambda value: isinstance(value.op, ops.Assign))
    graph = Graph(
        tuple(copies[x] for x in sources),
        tuple(copies[x] for x in results),
        {name: copies[x] for name, x in names.items() if x in inside},
    )
    return GpuPart(
        graph, tuple(sources), tuple(x for x in results if not isinstance(x.op, ops.Assign)), device
    )


def _is_leaf(value: Value) -> bool:
    return not value.operands and not is_host_step(value)


def _in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: value.serial)
