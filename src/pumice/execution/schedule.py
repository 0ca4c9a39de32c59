"""A graph's parts, fitted to the devices. Runs them in turn, moving values between those and the host."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pumice.errors import PumiceError
from pumice.execution import offloading
from pumice.execution.budget import DeviceBudget
from pumice.execution.fitting import Planned, fit, planned_for
from pumice.execution.host import host_array
from pumice.ir import Array, Graph, Value, ops
from pumice.ir.symbolic import Sizes
from pumice.passes.partition import GpuPart, HostPart, is_host_call
from pumice.runtime import ComputeGraph
from pumice.runtime.compute_graph import Allocate, Progress
from pumice.runtime.nodes import Timing
from pumice.runtime.transfer import concrete, download
from pumice.vulkan import Allocation


@dataclass(frozen=True)
class _Lowered:
    part: GpuPart
    compute: ComputeGraph
    stays: dict[bool, list[bool]]
    """Which results are left on the device, by whether the caller wants its own there."""


class Schedule:
    def __init__(
        self,
        graph: Graph,
        budgets: Sequence[DeviceBudget],
        sizes: Sizes,
        progress: Progress,
        tune: bool,
        on_device: Collection[Value],
    ) -> None:
        self.graph, self.device = graph, budgets[0].device
        planned = fit(graph, budgets, sizes, progress, tune, on_device)
        remote = {
            x for step in planned if isinstance(step, Planned) and step.part.device for x in step.part.sources
        }
        offloaded = [_offloaded(budget, planned_for(planned, at)) for at, budget in enumerate(budgets)]
        self.steps: list[_Lowered | HostPart] = [
            self._load(x, budgets[x.part.device], offloaded[x.part.device], remote, progress)
            if isinstance(x, Planned)
            else x
            for x in planned
        ]
        self.computes = [step.compute for step in self.steps if isinstance(step, _Lowered)]

    def run(
        self,
        inputs: Sequence[Array | Allocation],
        sizes: Sizes,
        on_device: bool,
        timings: list[Timing] | None,
        allocate: Allocate | None = None,
    ) -> list[Any]:
        values: dict[Value, Any] = dict(zip(self.graph.inputs, inputs, strict=True))
        for step in self.steps:
            if isinstance(step, HostPart):
                self._run_on_host(step, values, sizes)
                continue
            if step.part.device:
                self._bring_to_host(step.part.sources, values, sizes)
            given = [_for_gpu(values[source], source, sizes) for source in step.part.sources]
            waits = bool(step.part.device) or (step is self.steps[-1] and not on_device)
            results = step.compute.execute(given, sizes, step.stays[on_device], waits, timings, allocate)
            values.update(zip(step.part.results, results, strict=True))
        return [values.get(output) for output in self.graph.outputs]

    def _load(
        self,
        planned: Planned,
        budget: DeviceBudget,
        offloaded: set[ops.Weight] | None,
        remote: set[Value],
        progress: Progress,
    ) -> _Lowered:
        part = planned.part
        leaves = [
            bool(part.device) or result in remote or any(map(is_host_call, self.graph.users[result]))
            for result in part.results
        ]
        returned = [result in self.graph.outputs for result in part.results]
        stays = {
            True: [not needed for needed in leaves],
            False: [not (needed or given) for needed, given in zip(leaves, returned, strict=True)],
        }
        planned.lowering.compute.ring = budget.ring
        compute = planned.lowering.load(budget.residents, progress, offloaded)
        compute.reserve(planned.arena_bytes, 0)
        compute.admit = partial(offloading.admit, budget) if budget.offloads else budget.admit
        budget.computes.add(compute)
        return _Lowered(part, compute, stays)

    def _bring_to_host(self, wanted: Sequence[Value], values: dict[Value, Any], sizes: Sizes) -> None:
        for value in wanted:
            if isinstance(values[value], Allocation):
                values[value] = download(self.device, values[value], concrete(value.type, sizes))

    def _run_on_host(self, part: HostPart, values: dict[Value, Any], sizes: Sizes) -> None:
        from pumice.pytorch.fallback.host_calls import run_host_call

        for call in part.calls:
            assert isinstance(call.op, ops.HostCall)
            self._bring_to_host(call.operands, values, sizes)
            values[call] = run_host_call(call.op, [values[x] for x in call.operands], sizes)


def _offloaded(budget: DeviceBudget, steps: Sequence[Planned]) -> set[ops.Weight] | None:
    """Makes room for the steps, and tells which of their weights to leave on the host."""
    if not budget.offloads:
        return None
    return offloading.make_room(budget, sum(x.arena_bytes for x in steps), [x.lowering for x in steps])


def _for_gpu(given: Any, source: Value, sizes: Sizes) -> Any:
    if not is_host_call(source):
        return given
    array, expected = host_array(given), concrete(source.type, sizes)
    if array is None or (array.dtype, array.shape) != (expected.dtype.numpy, expected.shape):
        got = type(given).__name__ if array is None else f"{array.dtype}{list(array.shape)}"
        raise PumiceError(f"{source.op.operator} gave {got} on the CPU, but was compiled to give {expected}")  # type: ignore[attr-defined]
    return array
