"""Fits a graph onto as few devices as will hold it, before anything is allocated."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pumice.errors import OutOfMemoryError
from pumice.execution.budget import Site
from pumice.ir import DType, Graph, Value, ops
from pumice.ir.symbolic import evaluate
from pumice.lowering import Lowering
from pumice.passes.partition import GpuPart, HostPart, partition
from pumice.passes.split import Bin, lasting, split
from pumice.runtime.compute_graph import Progress
from pumice.runtime.nodes import Sizes
from pumice.runtime.recording import Layout
from pumice.runtime.transfer import addressable_bytes
from pumice.units import readable_bytes
from pumice.vulkan import devices

_TRIES = 3
"""A cut decides the activations on each side of it, and they decide where the next try cuts."""


@dataclass(frozen=True)
class Planned:
    part: GpuPart
    lowering: Lowering
    arena_bytes: int


def fit(
    graph: Graph,
    sites: Sequence[Site],
    sizes: Sizes,
    progress: Progress,
    tune: bool,
    on_device: Collection[Value] = (),
) -> list[Planned | HostPart]:
    """The parts, in order. Activations are those for `sizes`. Inputs that come `on_device` need no room."""
    fitter = _Fitter(graph, sites, sizes, progress, tune, on_device)
    rooms = [site.room() for site in sites]
    if (steps := fitter.within(rooms)) is not None:
        return steps
    gc.collect()  # programs that nobody can reach may still hold memory
    for site in sites:
        site.device.release_spare_memory()
    freed = [site.room() for site in sites]
    if sum(freed) > sum(rooms) and (steps := fitter.within(freed)) is not None:
        return steps
    raise OutOfMemoryError(fitter.complaint())


class _Fitter:
    def __init__(
        self,
        graph: Graph,
        sites: Sequence[Site],
        sizes: Sizes,
        progress: Progress,
        tune: bool,
        on_device: Collection[Value],
    ) -> None:
        self._graph, self._sites, self._sizes, self._on_device = graph, sites, sizes, on_device
        self._progress, self._tune, self._lasting = progress, tune, lasting(graph)
        held = {weight for site in sites for weight in site.residents}
        self._new_bytes = sum(
            addressable_bytes(x.type) for key, x in self._lasting.items() if key not in held
        )
        self._weights: list[int] = []
        self._activations: list[int] = []

    def within(self, rooms: Sequence[int]) -> list[Planned | HostPart] | None:
        holders = [
            at for at, site in enumerate(self._sites) if any(x in site.residents for x in self._lasting)
        ]
        for count in range(max(holders, default=0) + 1, len(rooms) + 1):
            left, tried = list(rooms[:count]), list[list[int]]()
            most = 0 if sum(left) < self._new_bytes else _TRIES if count > 1 else 1
            while len(tried) < most and left not in tried:
                tried.append(left)
                steps = self._plan(left)
                totals = zip(self._weights, self._activations, rooms, strict=False)
                if all(weights + activations <= room for weights, activations, room in totals):
                    return steps
                left = [room - needed for room, needed in zip(rooms, self._activations, strict=False)]
        return None

    def complaint(self) -> str:
        weights, activations = readable_bytes(sum(self._weights)), readable_bytes(sum(self._activations))
        totals = [a + b for a, b in zip(self._weights, self._activations, strict=True)]
        cut = f"; cut into {' and '.join(map(readable_bytes, totals))}" if len(totals) > 1 else ""
        needed = f"{readable_bytes(sum(totals))} ({weights} of weights, {activations} of activations{cut})"
        if not totals:
            needed = f"{readable_bytes(self._new_bytes)} for its weights alone"
        rooms = ", and ".join(site.describe_room() for site in self._sites)
        return f"The program needs {needed}, but {rooms}. What would help: {'; '.join(self._remedies())}."

    def _plan(self, rooms: Sequence[int]) -> list[Planned | HostPart]:
        """Devices fill in proportion to their room, which leaves each some for larger inputs."""
        sites, total = self._sites[: len(rooms)], max(sum(max(room, 0) for room in rooms), 1)
        bins = [
            Bin(room, self._new_bytes * room / total, set(site.residents))
            for room, site in zip(rooms, sites, strict=True)
        ]
        orders = [{weight: x.order for weight, x in site.residents.items()} for site in sites]
        self._weights, self._activations = [0] * len(sites), [0] * len(sites)
        steps: list[Planned | HostPart] = []
        for part in partition(self._graph, split(self._graph, bins) if len(sites) > 1 else None):
            if isinstance(part, HostPart):
                steps.append(part)
                continue
            at = part.device
            lowering = Lowering(part.graph, sites[at].device, self._progress, orders[at], self._tune)
            new = {weight: held for weight, held in lowering.held.items() if weight not in orders[at]}
            orders[at] |= {weight: held.order for weight, held in new.items()}
            compute = lowering.compute
            inputs = zip(compute.inputs, part.sources, strict=True)
            compute.on_device = [x for x, source in inputs if at == 0 and source in self._on_device]
            arena_bytes = Layout(compute, self._sizes, compute.on_device).plan.arena_bytes
            steps.append(Planned(part, lowering, arena_bytes))
            self._weights[at] += sum(evaluate(held.value.type.nbytes, {}) for held in new.values())
            self._activations[at] += arena_bytes
        return steps

    def _remedies(self) -> list[str]:
        values = self._graph.values
        constants = [x for x in self._lasting.values() if isinstance(x.op, ops.Constant)]
        products = [x for x in values if isinstance(x.op, ops.Matmul | ops.Conv)]
        bits = min((x.op.bits for x in values if isinstance(x.op, ops.Dequantize)), default=None)
        has_matrices = bool(constants) and any(isinstance(x.op, ops.Matmul) for x in products)
        options = {
            "a larger memory_limit": any(site.is_limited() for site in self._sites),
            'precision="fp16"': any(x.operands[0].dtype is DType.FLOAT32 for x in products),
            'quantize="int8" or "int4"': has_matrices and bits is None,
            'quantize="int4"': bits == 8,
            "a smaller batch or shorter inputs": sum(self._activations) > sum(self._weights) // 16,
            "a smaller cache, as by max_length": len(constants) < len(self._lasting),
            "device=[...] with more devices": len(devices()) > len(self._sites),
            "closing other programs": not all(site.is_limited() for site in self._sites),
        }
        return [option for option, helps in options.items() if helps]
