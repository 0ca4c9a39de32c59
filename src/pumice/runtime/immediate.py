"""A small compute graph that is written into the stream on each call, with that call's addresses."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pumice.ir.symbolic import evaluate
from pumice.runtime.compute_graph import ComputeGraph
from pumice.runtime.encoder import argument_of, grid_of
from pumice.runtime.faults import FaultsPool
from pumice.runtime.memory_plan import plan_memory
from pumice.runtime.nodes import ExecuteNode, GraphValue
from pumice.runtime.taint import log_of
from pumice.runtime.transfer import addressable_bytes, check_counts
from pumice.runtime.watchdog import Part, batches, submits_for
from pumice.spirv import PARAMETER_BYTES, Parameter, Source
from pumice.vulkan import Allocation, Pipeline, Update
from pumice.vulkan.block import aligned
from pumice.vulkan.stream import ENOUGH_WORK

_SMALL_BYTES = 1 << 20
_FAULTS, _NOWHERE = -2, -1


class _Arguments(NamedTuple):
    """Each is a number plus one of the call's addresses; the last two are its fault words and zero."""

    layout: struct.Struct
    terms: list[tuple[int, int]]

    def pack(self, addresses: Sequence[int]) -> bytes:
        return self.layout.pack(*[addresses[slot] + number for slot, number in self.terms])


class _Step(NamedTuple):
    pipeline: Pipeline
    pushed: _Arguments
    grid: tuple[int, int]
    overflow: tuple[int, _Arguments] | None

    def only(self, part: Part) -> "_Step":
        """With the last of its push constants: the first workgroup's number."""
        layout, terms = self.pushed
        pushed = _Arguments(struct.Struct(f"{layout.format}I"), [*terms, (_NOWHERE, part.first_group)])
        return self._replace(pushed=pushed, grid=part.grid)


class Immediate:
    """The graph must be static, and lowered with `direct`. `given` are the values that each call brings."""

    def __init__(
        self, graph: ComputeGraph, given: Sequence[GraphValue], inlined: Sequence[GraphValue]
    ) -> None:
        """The `inlined` inputs are a few bytes each, and travel among the commands."""
        self._graph, self._stream = graph, graph.device.stream
        self._log, self._faults_pool = log_of(graph.device), FaultsPool()
        check_counts(graph.counts, {})
        self._sizes = {value: addressable_bytes(value.type) for value in graph.values}
        brought = [value for value in (*given, *inlined) if value not in graph.weights]
        self._plan = plan = plan_memory(graph.execute_nodes, self._sizes, (), brought)
        self._scratch, self._inlined = len(given), plan.arena_bytes
        self._places = {value: (_NOWHERE, memory.address) for value, memory in graph.weights.items()}
        self._places |= {value: (self._scratch, offset) for value, offset in plan.offsets.items()}
        self._places |= {value: (slot, 0) for slot, value in enumerate(given)}
        self._places |= {value: (self._scratch, self._inlined + 16 * at) for at, value in enumerate(inlined)}
        self.scratch_bytes = self._inlined + (aligned(16 * len(inlined)) if inlined else 0)
        nodes = [node for node in plan.nodes if evaluate(node.groups, {}) > 0]
        steps, costs = [self._step(node) for node in nodes], [submits_for(x, {}, graph.device) for x in nodes]
        cut = batches([(step.grid, cost) for step, cost in zip(steps, costs, strict=True)])
        self._batches = [[steps[part.place].only(part) for part in batch] for batch in cut]
        self._may_fault = any(node.kernel.may_fault for node in nodes)
        self._work = len(nodes) + sum(self._sizes.values()) // _SMALL_BYTES + sum(costs) * ENOUGH_WORK

    def __call__(
        self,
        addresses: list[int],
        scratch: Allocation | None,
        inlined: bytes,
        memories: Sequence[Allocation],
        made: int,
        changed: Sequence[int],
    ) -> None:
        """`inlined` has 16 bytes for each such input. `memories` hold what is at `addresses`.

        The last `made` of them are new results, and those at the positions in `changed` are written in place.
        """
        stream, ticket, words = self._stream, 0, None
        stream.require()
        if self._may_fault:
            words = self._faults_pool.take(self._graph.device)
        addresses += (scratch.address if scratch else 0, words.address if words else 0, 0)
        with stream.lock:
            if inlined and scratch:
                stream.update(Update(inlined, scratch.span(self._inlined, len(inlined))))
            for steps in self._batches:
                for pipeline, pushed, grid, overflow in steps:
                    if overflow and scratch:
                        stream.update(Update(overflow[1].pack(addresses), scratch.span(overflow[0])))
                    stream.dispatch(pipeline, pushed.pack(addresses), grid)
                # The work of several batches is enough to end a submit with each.
                ticket = stream.added(self._work, (self, memories, scratch))
            collect = partial(self._faults_pool.collect, words) if words else None
            self._log.add(ticket, memories, made, changed, collect)

    def _step(self, node: ExecuteNode) -> _Step:
        kernel, overflow, first = node.kernel, None, []
        if kernel.overflow:
            overflow, first = (
                (self.scratch_bytes, self._arguments(node, kernel.overflow)),
                [self.scratch_bytes],
            )
            self.scratch_bytes += aligned(overflow[1].layout.size)
        pushed = self._arguments(node, kernel.pushed, first, PARAMETER_BYTES)
        return _Step(self._graph.pipelines[node], pushed, grid_of(node, {}, self._graph.device), overflow)

    def _arguments(
        self,
        node: ExecuteNode,
        parameters: Sequence[Parameter],
        in_scratch: Sequence[int] = (),
        size: int = 0,
    ) -> _Arguments:
        layout = "<" + "Q" * len(in_scratch) + "".join("Q" if x.size == 8 else "I" for x in parameters)
        terms = [*((self._scratch, x) for x in in_scratch), *(self._term(node, x) for x in parameters)]
        return _Arguments(struct.Struct(f"{layout}{max(size - struct.calcsize(layout), 0)}x"), terms)

    def _term(self, node: ExecuteNode, parameter: Parameter) -> tuple[int, int]:
        if parameter.source is Source.FAULTS:
            return _FAULTS, 0
        found = argument_of(node, parameter, {}, self._graph.faults, self._sizes)
        return (_NOWHERE, found) if isinstance(found, int) else self._places[self._plan.owners[found]]
