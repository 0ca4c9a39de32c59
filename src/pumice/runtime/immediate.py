"""A small compute graph that is streamed on each call, with that call's addresses."""

from collections.abc import Sequence
from functools import partial

from pumice.runtime.faults import FaultsPool
from pumice.runtime.launch_plan import LaunchPlan, Location, bases_for
from pumice.runtime.memory_plan import plan_memory
from pumice.runtime.nodes import GraphValue, NodeGraph
from pumice.runtime.taint import log_of
from pumice.runtime.transfer import addressable_bytes, check_counts
from pumice.vulkan import Allocation, Update
from pumice.vulkan.block import aligned

_INLINED_BYTES = 16


class Immediate:
    """The graph must be static, and lowered with `direct`. `given` are the values that each call brings.

    A call also brings scratch memory: for the activations, then the inlined inputs, then the parameter block.
    """

    def __init__(self, graph: NodeGraph, given: Sequence[GraphValue], inlined: Sequence[GraphValue]) -> None:
        """The `inlined` inputs are a few bytes each, and travel among the commands."""
        self._device, self._log, self._faults_pool = graph.device, log_of(graph.device), FaultsPool()
        self._graph = graph  # which holds the weights
        check_counts(graph.counts, {})
        nbytes = {value: addressable_bytes(value.type) for value in graph.values}
        brought = [value for value in (*given, *inlined) if value not in graph.weights]
        memory = plan_memory(graph.execute_nodes, nbytes, (), brought)
        self._inlined_at = memory.arena_bytes
        self._block_at = self._inlined_at + (aligned(_INLINED_BYTES * len(inlined)) if inlined else 0)
        offsets = memory.offsets | {x: self._inlined_at + _INLINED_BYTES * at for at, x in enumerate(inlined)}
        owned = {x: Location.of(held.span()) for x, held in graph.weights.items()}
        owned |= {x: Location(len(given), offset, nbytes[x]) for x, offset in offsets.items()}
        owned |= {x: Location(base, 0, nbytes[x]) for base, x in enumerate(given)}
        locations = {x: owned[owner] for x, owner in memory.owners.items() if owner in owned}
        self._plan = LaunchPlan(graph.device, [(x, graph.pipelines[x]) for x in memory.nodes], locations, {})
        self.scratch_bytes = self._block_at + self._plan.parameter_bytes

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
        plan, stream = self._plan, self._device.stream
        stream.require()
        words = self._faults_pool.take(self._device) if plan.may_fault else None
        addresses.append(start := scratch.address if scratch else 0)
        bases = bases_for(addresses, start + self._block_at, words.address if words else 0)
        block = (
            scratch.span(self._block_at, plan.parameter_bytes) if scratch and plan.parameter_bytes else None
        )
        with stream.lock:
            if inlined and scratch:
                stream.add(Update(inlined, scratch.span(self._inlined_at, len(inlined))))
            ticket = plan.stream(bases, block, (self, memories, scratch))
            collect = partial(self._faults_pool.collect, words) if words else None
            self._log.add(ticket, memories, made, changed, collect)
