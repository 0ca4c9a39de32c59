"""A compute graph's commands for one set of sizes, ready to be replayed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from pumice.ir import Array, TensorType
from pumice.ir.symbolic import evaluate
from pumice.runtime.barriers import addresses, with_barriers
from pumice.runtime.encoder import Encoder
from pumice.runtime.memory_plan import plan_memory
from pumice.runtime.nodes import GraphValue, Sizes, Timing
from pumice.runtime.shipment import Shipment
from pumice.runtime.transfer import addressable_bytes, host_view
from pumice.vulkan import Allocation, Dispatch, Span, Update
from pumice.vulkan.memory import aligned

if TYPE_CHECKING:
    from pumice.runtime.compute_graph import ComputeGraph

DIRECT_BYTES = 1 << 20
"""Up to this size a staging kernel reaches host memory itself. Beyond it, copy commands are faster."""
_NEAR_BYTES = 4096
"""Up to this size any kernel may: another dispatch would cost more than the slower memory does."""
_CALLER_ADDRESSES = 1 << 64
"""The caller's tensors are not known yet. For placing barriers they lie here, past any real address."""


class Recording:
    def __init__(self, graph: ComputeGraph, sizes: Sizes, from_caller: Sequence[GraphValue]) -> None:
        """`from_caller` are the staging values for which each call brings device memory."""
        self._device, self._sizes = graph.device, dict(sizes)
        self.types = {value: concrete(value.type, sizes) for value in graph.values}
        self.nbytes = {value: addressable_bytes(type) for value, type in self.types.items()}
        hosted = [value for value in (*graph.inputs, *graph.outputs) if value not in from_caller]
        unified = graph.device.shares_host_memory
        direct = {value for value in hosted if unified or self.nbytes[value] <= DIRECT_BYTES}
        near = {value for value in direct if unified or self.nbytes[value] <= _NEAR_BYTES}
        self.plan = plan = plan_memory(graph.execute_nodes, self.nbytes, direct - near, from_caller, near)

        self._arena, self._host = graph.reserve(
            plan.arena_bytes, sum(aligned(self.nbytes[x]) for x in hosted)
        )
        on_host = _side_by_side(self._host, {value: self.nbytes[value] for value in hosted})
        self.host_views: dict[GraphValue, Array] = {x: host_view(on_host[x], self.types[x]) for x in hosted}
        spans = {
            value: self._arena.span(offset, self.nbytes[value]) for value, offset in plan.offsets.items()
        }
        spans |= {value: memory.span() for value, memory in graph.weights.items()}
        spans |= {value: on_host[value] for value in direct}
        places = {value: addresses(span) for value, span in spans.items()}
        for number, value in enumerate(from_caller):
            start = _CALLER_ADDRESSES * (number + 1)
            places[value] = range(start, start + self.nbytes[value])
        places = {value: places[owner] for value, owner in plan.owners.items() if owner in places}

        nodes = [node for node in plan.nodes if evaluate(node.groups, sizes) > 0]
        self._encoder = Encoder(graph.device, nodes, places, sizes, graph.faults)
        carried = {value: spans[plan.owners[value]] for value in hosted if value not in direct}
        self.uploads = {
            x: Shipment(graph.device, on_host[x], carried[x]) for x in graph.inputs if x in carried
        }
        self.downloads = {
            x: Shipment(graph.device, carried[x], on_host[x]) for x in graph.outputs if x in carried
        }
        self.nodes = nodes
        self.may_fault = any(node.kernel.may_fault for node in nodes)
        for_host = unified or self.may_fault or any(x in direct for x in graph.outputs)
        for_host |= any(memory.block.on_host for memory in graph.weights.values())
        self.commands = with_barriers(self._encoder.dispatch(node, graph.pipelines[node]) for node in nodes)
        self._buffer = graph.device.recorder.record(self.commands, for_host=for_host)
        self._slots = [(plan.owners[value], places[value].start) for value in self._encoder.slotted]
        self._bound: list[int] | None = None
        self._keep = (list(graph.weights.values()), graph.faults)

    def submit(self, memory: Mapping[GraphValue, Allocation], timings: list[Timing] | None = None) -> int:
        """Queue a replay on the caller's `memory`. New addresses only change the parameter block.

        With `timings`, wait for it, and add each node's time to them.
        """
        device, first = self._device, []
        bound = [memory[owner].address if owner in memory else address for owner, address in self._slots]
        if bound != self._bound and (contents := self._encoder.contents(bound)):
            first.append(
                device.recorder.record([Update(contents, self._encoder.block.span(0, len(contents)))])
            )
        self._bound = None  # unknown, should the submit fail
        if timings is None:
            # Later commands wait for these, so the caller's memory may be reused at once, just not freed.
            blocks = [allocation.block for allocation in memory.values()]
            ticket = device.queue.submit([*first, self._buffer], keep=(self, blocks))
        else:
            timings += self._timings(device.measure(self.commands, first))
            ticket = device.queue.submitted
        self._bound = bound
        return ticket

    def _timings(self, seconds: Sequence[float]) -> list[Timing]:
        """A barrier's time goes to the dispatch that it waits for."""
        totals: list[float] = []
        for command, taken in zip(self.commands, seconds, strict=True):
            totals.append(taken if isinstance(command, Dispatch) else totals.pop() + taken)
        return [
            Timing(
                node,
                taken,
                evaluate(node.flops, self._sizes),
                sum(evaluate(x, self._sizes) for x in node.traffic),
            )
            for node, taken in zip(self.nodes, totals, strict=True)
        ]


def concrete(type: TensorType, sizes: Sizes) -> TensorType:
    return TensorType(type.dtype, tuple(evaluate(size, sizes) for size in type.shape))


def _side_by_side(memory: Allocation, sizes: Mapping[GraphValue, int]) -> dict[GraphValue, Span]:
    spans, offset = {}, 0
    for value, size in sizes.items():
        spans[value] = memory.span(offset, size)
        offset += aligned(size)
    return spans
