"""A compute graph's commands for one set of sizes, ready to be replayed."""

from collections.abc import Callable, Mapping, Sequence

from pumice.ir.symbolic import Sizes, evaluate
from pumice.runtime.arena import Arena, page_of, within_page
from pumice.runtime.chunked_transfer import ChunkedTransfer, Staging
from pumice.runtime.faults import Faults
from pumice.runtime.launch_plan import LaunchPlan, Location, bases_for
from pumice.runtime.memory_plan import MemoryPlan, plan_memory
from pumice.runtime.nodes import GraphValue, NodeGraph, Role, Timing
from pumice.runtime.transfer import addressable_bytes, check_counts, concrete, host_view
from pumice.runtime.weight_ring import WeightStream
from pumice.vulkan import Allocation, Barrier, Command, CommandBuffer, Update
from pumice.vulkan.block import aligned

DIRECT_BYTES = 1 << 20
"""Up to this size a staging kernel reaches host memory itself. Beyond it, copy commands are faster."""
_NEAR_BYTES = 4096
"""Up to this size any kernel may: another dispatch would cost more than the slower memory does."""
_CALLER_ADDRESSES = 1 << 64
"""The caller's tensors are not known yet. For placing barriers they lie here, past any real address."""


class ValuePlacement:
    """Where the values lie for one set of sizes. Making it allocates nothing."""

    def __init__(self, graph: NodeGraph, sizes: Sizes, from_caller: Sequence[GraphValue] = ()) -> None:
        """`from_caller` are the staging values for which each call brings device memory."""
        self.types = {value: concrete(value.type, sizes) for value in graph.values}
        self.nbytes = {value: addressable_bytes(type) for value, type in self.types.items()}
        check_counts(graph.counts, sizes)
        self.hosted = [value for value in (*graph.inputs, *graph.outputs) if value not in from_caller]
        unified = graph.device.shares_host_memory
        self.direct = {value for value in self.hosted if unified or self.nbytes[value] <= DIRECT_BYTES}
        near = {value for value in self.direct if unified or self.nbytes[value] <= _NEAR_BYTES}
        self.plan = plan_memory(
            graph.execute_nodes, self.nbytes, self.direct - near, from_caller, near, page_of(graph.device)
        )


class Recording:
    def __init__(
        self,
        graph: NodeGraph,
        sizes: Sizes,
        from_caller: Sequence[GraphValue],
        faults: Faults,
        reserve: Callable[[int, int], tuple[Arena, Arena]],
    ) -> None:
        """`reserve` gives memory for so many bytes of activations, and of staging on the host."""
        self._device, self._sizes, self._from_caller = graph.device, dict(sizes), list(from_caller)
        layout = ValuePlacement(graph, sizes, from_caller)
        self.plan, self.nbytes = plan, nbytes = layout.plan, layout.nbytes
        hosted, direct = layout.hosted, layout.direct
        offsets, end = _side_by_side({value: nbytes[value] for value in hosted}, page_of(graph.device))
        self._arena, self._host = reserve(plan.arena_bytes, end)
        on_host = {value: self._host.span(offset, nbytes[value]) for value, offset in offsets.items()}
        self.staging = {x: Staging(on_host[x], host_view(on_host[x], layout.types[x])) for x in hosted}
        spans = {
            value: self._arena.span(offset, self.nbytes[value]) for value, offset in plan.offsets.items()
        }
        spans |= {value: memory.span() for value, memory in graph.weights.items()}
        spans |= {value: on_host[value] for value in direct}
        owned = {value: Location.of(span) for value, span in spans.items()}
        owned |= {value: Location(base, 0, nbytes[value]) for base, value in enumerate(from_caller)}
        locations = {value: owned[owner] for value, owner in plan.owners.items() if owner in owned}
        self._launches = launches = _launch_plan(graph, plan, locations, sizes)
        self._block, self._faults = graph.device.allocate(launches.parameter_bytes), faults
        carried = {value: spans[plan.owners[value]] for value in hosted if value not in direct}
        self.uploads = {
            x: ChunkedTransfer(graph.device, on_host[x], carried[x]) for x in graph.inputs if x in carried
        }
        self.direct_inputs = [x for x in graph.inputs if x in direct]
        """Kernels read their staging."""
        self.upload_ticket = self.last_ticket = 0
        """Of the last call that staged anything: the end of its uploads, and its own."""
        self.downloads = {
            x: ChunkedTransfer(graph.device, carried[x], on_host[x]) for x in graph.outputs if x in carried
        }
        self.nodes, self.may_fault = launches.nodes, launches.may_fault
        for_host = (
            graph.device.shares_host_memory or self.may_fault or any(x in direct for x in graph.outputs)
        )
        for_host |= any(x.role is Role.STATE and memory.block.on_host for x, memory in graph.weights.items())
        self._recorded_bases = self._bases([_CALLER_ADDRESSES * (at + 1) for at in range(len(from_caller))])
        submits = launches.commands(self._recorded_bases)
        self.buffers = [graph.device.recorder.record(commands, for_host=for_host) for commands in submits]
        self._bound: list[int] | None = None
        self._weights = list(graph.weights.values())  # queued work must keep them

    @property
    def commands(self) -> list[Command]:
        """Those of every submit. Each begins with a barrier."""
        return [command for buffer in self.buffers for command in (Barrier(), *buffer.commands)][1:]

    def submit(
        self,
        memory: Mapping[GraphValue, Allocation],
        timings: list[Timing] | None = None,
        last: Sequence[CommandBuffer] = (),
    ) -> int:
        """Queue a replay on the caller's `memory`, then `last`. New addresses change only the parameters.

        With `timings`, wait for it, and add each node's time to them.
        """
        device, first = self._device, []
        bound = [memory[value].address for value in self._from_caller]
        if bound != self._bound and self._block.size:
            contents = self._launches.parameters(self._bases(bound))
            first.append(device.recorder.record([Update(contents, self._block.span())]))
        self._bound = None  # unknown, should the submit fail
        if timings is None:
            # Later commands wait for these, so the caller's memory may be reused at once, just not freed.
            keep = self, [allocation.block for allocation in memory.values()]
            for buffer in self.buffers[:-1]:
                device.queue.submit([*first, buffer], keep)
                first = []
            ticket = device.queue.submit([*first, *self.buffers[-1:], *last], keep)
        else:
            timings += self._timings(first, keep=(self, dict(memory)))
            ticket = device.queue.submit(last) if last else device.queue.submitted
        self._bound = bound
        return ticket

    def _bases(self, callers: Sequence[int]) -> list[int]:
        return bases_for(callers, self._block.address, self._faults.address)

    def _timings(self, first: Sequence[CommandBuffer], keep: object) -> list[Timing]:
        totals = self._launches.measure(self._recorded_bases, first, keep)
        return [
            Timing(
                node,
                taken,
                evaluate(node.flops, self._sizes),
                sum(evaluate(x, self._sizes) for x in node.traffic),
            )
            for node, taken in zip(self.nodes, totals, strict=True)
        ]


def _launch_plan(
    graph: NodeGraph, plan: MemoryPlan, locations: dict[GraphValue, Location], sizes: Sizes
) -> LaunchPlan:
    on_host = graph.offloaded
    offloaded = {value: on_host[owner] for value, owner in plan.owners.items() if owner in on_host}
    stream = WeightStream(graph.device, graph.ring, plan.nodes, offloaded, sizes)
    locations = locations | {value: Location.of(span) for value, span in stream.spans.items()}
    work = [(node, graph.pipelines[same]) for node, same in zip(stream.nodes, plan.nodes, strict=True)]
    across_bus = () if graph.device.shares_host_memory else offloaded
    return LaunchPlan(graph.device, work, locations, sizes, fetches=stream.fetches, across_bus=across_bus)


def _side_by_side(sizes: Mapping[GraphValue, int], page: int) -> tuple[dict[GraphValue, int], int]:
    offsets, end = {}, 0
    for value, size in sizes.items():
        offsets[value] = within_page(end, aligned(size), page)
        end = offsets[value] + aligned(size)
    return offsets, end
