"""Fits a graph onto as few devices as will hold it, before anything is allocated."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pumice.errors import OutOfMemoryError
from pumice.execution.budget import DeviceBudget
from pumice.execution.offloading import most_room
from pumice.ir import DType, Graph, Value, ops
from pumice.ir.symbolic import Sizes, evaluate
from pumice.ir.weight_formats import FORMATS
from pumice.lowering import Lowering
from pumice.passes.partition import GpuPart, HostPart, partition
from pumice.passes.split import Bin, persistent, split
from pumice.runtime.compute_graph import Progress
from pumice.runtime.recording import ValuePlacement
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
    budgets: Sequence[DeviceBudget],
    sizes: Sizes,
    progress: Progress,
    tune: bool,
    on_device: Collection[Value] = (),
) -> list[Planned | HostPart]:
    """The parts, in order. Activations are those for `sizes`. What lies `on_device` needs no room."""
    fitter = _Fitter(graph, budgets, sizes, progress, tune, on_device)
    rooms = [budget.room() for budget in budgets]
    if (steps := fitter.within(rooms)) is not None:
        return steps
    gc.collect()  # programs that nobody can reach may still hold memory
    for budget in budgets:
        budget.device.release_spare_memory()
    freed = [budget.room() for budget in budgets]
    if sum(freed) > sum(rooms) and (steps := fitter.within(freed)) is not None:
        return steps
    if budgets[0].offloads:
        return fitter.with_offloading()
    raise OutOfMemoryError(fitter.complaint())


def planned_for(steps: Sequence[Planned | HostPart], device: int) -> list[Planned]:
    return [x for x in steps if isinstance(x, Planned) and x.part.device == device]


class _Fitter:
    def __init__(
        self,
        graph: Graph,
        budgets: Sequence[DeviceBudget],
        sizes: Sizes,
        progress: Progress,
        tune: bool,
        on_device: Collection[Value],
    ) -> None:
        self._graph, self._budgets, self._sizes, self._on_device = graph, budgets, sizes, on_device
        self._progress, self._tune, self._persistent = progress, tune, persistent(graph)
        held = {weight for budget in budgets for weight in budget.residents}
        self._new_bytes = sum(
            addressable_bytes(x.type) for key, x in self._persistent.items() if key not in held
        )
        self._weights: list[int] = []
        self._activations: list[int] = []
        self._uncut: list[Planned | HostPart] | None = None
        """The last plan, if it was for one device. Its room makes no difference to that."""

    def within(self, rooms: Sequence[int]) -> list[Planned | HostPart] | None:
        holders = [
            at
            for at, budget in enumerate(self._budgets)
            if any(x in budget.residents for x in self._persistent)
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

    def with_offloading(self) -> list[Planned | HostPart]:
        """Every device takes its share, and needs room only for state and activations."""
        rooms = [max(most_room(budget), 0) for budget in self._budgets]
        scale = 1 + 2 * self._new_bytes // max(sum(rooms), 1)  # so that the cut is by shares alone
        steps = self._plan([room * scale for room in rooms])
        for at, budget in enumerate(self._budgets):
            lowerings = [x.lowering for x in planned_for(steps, at)]
            if (lack := self._activations[at] - most_room(budget, lowerings)) > 0:
                raise OutOfMemoryError(
                    f"With every weight offloaded, the program needs {readable_bytes(rooms[at] + lack)} "
                    f"for activations and state, but {budget.device.info} has room for "
                    f"{readable_bytes(rooms[at])}. What would help: {'; '.join(self._remedies())}."
                )
        return steps

    def complaint(self) -> str:
        weights, activations = readable_bytes(sum(self._weights)), readable_bytes(sum(self._activations))
        totals = [a + b for a, b in zip(self._weights, self._activations, strict=True)]
        cut = f"; cut into {' and '.join(map(readable_bytes, totals))}" if len(totals) > 1 else ""
        needed = f"{readable_bytes(sum(totals))} ({weights} of weights, {activations} of activations{cut})"
        if not totals:
            needed = f"{readable_bytes(self._new_bytes)} for its weights alone"
        rooms = ", and ".join(budget.describe_room() for budget in self._budgets)
        return f"The program needs {needed}, but {rooms}. What would help: {'; '.join(self._remedies())}."

    def _plan(self, rooms: Sequence[int]) -> list[Planned | HostPart]:
        """Devices fill in proportion to their room, which leaves each some for larger inputs."""
        if len(rooms) == 1 and self._uncut is not None:
            return self._uncut
        budgets, total = self._budgets[: len(rooms)], max(sum(max(room, 0) for room in rooms), 1)
        bins = [
            Bin(room, self._new_bytes * room / total, set(budget.residents))
            for room, budget in zip(rooms, budgets, strict=True)
        ]
        orders = [{weight: x.order for weight, x in budget.residents.items()} for budget in budgets]
        self._weights, self._activations = [0] * len(budgets), [0] * len(budgets)
        steps: list[Planned | HostPart] = []
        for part in partition(self._graph, split(self._graph, bins) if len(budgets) > 1 else None):
            if isinstance(part, HostPart):
                steps.append(part)
                continue
            at = part.device
            lowering = Lowering(part.graph, budgets[at].device, self._progress, orders[at], self._tune)
            new = {weight: held for weight, held in lowering.held.items() if weight not in orders[at]}
            orders[at] |= {weight: held.order for weight, held in new.items()}
            compute = lowering.compute
            inputs = zip(compute.inputs, part.sources, strict=True)
            compute.on_device = [x for x, source in inputs if at == 0 and source in self._on_device]
            outputs = zip(compute.outputs, part.results, strict=True)
            compute.on_device += [x for x, result in outputs if at == 0 and result in self._on_device]
            arena_bytes = ValuePlacement(compute, self._sizes, compute.on_device).plan.arena_bytes
            steps.append(Planned(part, lowering, arena_bytes))
            self._weights[at] += sum(evaluate(held.value.type.nbytes, {}) for held in new.values())
            self._activations[at] += arena_bytes
        self._uncut = steps if len(rooms) == 1 else None
        return steps

    def _remedies(self) -> list[str]:
        values = self._graph.values
        constants = [x for x in self._persistent.values() if isinstance(x.op, ops.Constant)]
        contractions = [x for x in values if isinstance(x.op, ops.Matmul | ops.IndexedMatmul | ops.Conv)]
        formats = {x.op.format for x in values if isinstance(x.op, ops.Dequantize)}
        bits = min((FORMATS[name].bits for name in formats), default=None)
        holds_weights = bool(constants) and not self._budgets[0].offloads
        has_matrices = holds_weights and any(isinstance(x.op, ops.Matmul) for x in contractions)
        weights = 0 if self._budgets[0].offloads else sum(self._weights)
        options = {
            "a larger memory_limit": any(budget.is_limited() for budget in self._budgets),
            'precision="fp16"': any(x.operands[0].dtype is DType.FLOAT32 for x in contractions),
            'quantize="int8" or "int4"': has_matrices and bits is None,
            'quantize="int4"': holds_weights and bits == 8,
            "offload=True": holds_weights,
            "a smaller batch or shorter inputs": sum(self._activations) > weights // 16,
            "a smaller cache, as by max_length": len(constants) < len(self._persistent),
            "device=[...] with more devices": len(devices()) > len(self._budgets),
            "closing other programs": not all(budget.is_limited() for budget in self._budgets),
        }
        return [option for option, helps in options.items() if helps]
