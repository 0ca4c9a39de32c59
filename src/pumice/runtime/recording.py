"""A compute graph's commands for one set of sizes, ready to be replayed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from pumice.errors import UnsupportedError
from pumice.ir import Array, TensorType
from pumice.ir.symbolic import evaluate
from pumice.runtime.barriers import addresses, with_barriers
from pumice.runtime.encoder import Encoder
from pumice.runtime.memory_plan import plan_memory
from pumice.runtime.nodes import GraphValue, Sizes
from pumice.runtime.transfer import host_view
from pumice.vulkan import Allocation, Dispatch, Span, Transfer, Update
from pumice.vulkan.memory import aligned

if TYPE_CHECKING:
    from pumice.runtime.compute_graph import ComputeGraph

DIRECT_BYTES = 1 << 20
"""Up to this size a staging kernel reaches host memory itself. Beyond it, a copy command is faster."""
_CALLER_ADDRESSES = 1 << 64
"""The caller's tensors are not known yet. For placing barriers they lie here, past any real address."""


class Recording:
    def __init__(self, graph: ComputeGraph, sizes: Sizes, from_caller: Sequence[GraphValue]) -> None:
        """`from_caller` are the staging values for which each call brings device memory."""
        self._device = graph.device
        self.types = {value: concrete(value.type, sizes) for value in graph.values}
        self.nbytes = {value: _byte_count(type) for value, type in self.types.items()}
        hosted = [value for value in (*graph.inputs, *graph.outputs) if value not in from_caller]
        direct = {value for value in hosted if self.nbytes[value] <= DIRECT_BYTES}
        self.plan = plan = plan_memory(graph.execute_nodes, self.nbytes, direct, from_caller)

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
        work: list[Dispatch | Transfer] = [
            *(Transfer(on_host[value], carried[value]) for value in graph.inputs if value in carried),
            *(self._encoder.dispatch(node, graph.pipelines[node]) for node in nodes),
            *(Transfer(carried[value], on_host[value]) for value in graph.outputs if value in carried),
        ]
        self.nodes, self.commands = nodes, with_barriers(work)
        self._buffer = graph.device.recorder.record(self.commands)
        self._slots = [(plan.owners[value], places[value].start) for value in self._encoder.slotted]
        self._bound: list[int] | None = None
        self._keep = (list(graph.weights.values()), graph.faults)

    def submit(self, memory: Mapping[GraphValue, Allocation]) -> int:
        """Queue a replay on the caller's `memory`. New addresses only change the parameter block."""
        device, buffers = self._device, [self._buffer]
        bound = [memory[owner].address if owner in memory else address for owner, address in self._slots]
        if bound != self._bound and (contents := self._encoder.contents(bound)):
            update = Update(contents, self._encoder.block.span(0, len(contents)))
            buffers.insert(0, device.recorder.record([update]))
        self._bound = None  # unknown, should the submit fail
        ticket = device.queue.submit(buffers, keep=(self, memory))
        self._bound = bound
        return ticket


def concrete(type: TensorType, sizes: Sizes) -> TensorType:
    return TensorType(type.dtype, tuple(evaluate(size, sizes) for size in type.shape))


def _byte_count(type: TensorType) -> int:
    if evaluate(type.numel, {}) >= 2**31:
        raise UnsupportedError(f"a tensor of {type} is too large: kernels index fewer than 2^31 elements")
    return evaluate(type.nbytes, {})


def _side_by_side(memory: Allocation, sizes: Mapping[GraphValue, int]) -> dict[GraphValue, Span]:
    spans, offset = {}, 0
    for value, size in sizes.items():
        spans[value] = memory.span(offset, size)
        offset += aligned(size)
    return spans
