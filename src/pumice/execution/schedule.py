"""A graph's parts, fitted to the devices. Runs them in turn, moving values between those and the host."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pumice.errors import PumiceError
from pumice.execution import offloading
from pumice.execution.budget import DeviceBudget
from pumice.execution.control import RunGraph, read_size, run_control
from pumice.execution.fitting import Planned, fit, planned_for
from pumice.execution.host import host_array
from pumice.ir import Array, Graph, Value, control, ops
from pumice.ir.symbolic import Sizes
from pumice.passes.partition import GpuPart, HostPart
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
        self._inner = {
            inner: Schedule(inner, budgets, sizes, progress, tune, [*inner.inputs, *inner.outputs])
            for value in graph.values
            if isinstance(value.op, control.Control)
            for inner in value.op.graphs
        }
        self.computes += [compute for schedule in self._inner.values() for compute in schedule.computes]
        self._whole = self._only_step()

    def run(
        self,
        inputs: Sequence[Array | Allocation],
        sizes: Sizes,
        on_device: bool,
        timings: list[Timing] | None,
        allocate: Allocate | None = None,
        check: Callable[[Sizes], None] = lambda _: None,
    ) -> list[Any]:
        """`check` is shown the sizes whenever one has been read."""
        # The usual case, in which a small model feels each microsecond.
        if (whole := self._whole) is not None:
            return whole.compute.execute(
                inputs, sizes, whole.stays[on_device], not on_device, timings, allocate
            )

        def run_inner(graph: Graph, given: Sequence[Any]) -> list[Any]:
            return self._inner[graph].run(given, sizes, True, timings, None, check)

        values: dict[Value, Any] = dict(zip(self.graph.inputs, inputs, strict=True))
        for step in self.steps:
            if isinstance(step, HostPart):
                for value in step.calls:
                    values[value] = self._run_on_host(value, values, sizes, run_inner)
                    if isinstance(value.op, control.ReadSize):
                        check(sizes := {**sizes, value.op.symbol.name: values[value]})
                continue
            if step.part.device:
                self._bring_to_host(step.part.sources, values, sizes)
            given = [_for_gpu(values[source], source, sizes) for source in step.part.sources]
            waits = bool(step.part.device) or (step is self.steps[-1] and not on_device)
            results = step.compute.execute(given, sizes, step.stays[on_device], waits, timings, allocate)
            values.update(zip(step.part.results, results, strict=True))
        return [values.get(output) for output in self.graph.outputs]

    def _only_step(self) -> _Lowered | None:
        """If it is on the first device, and takes and gives just what the graph does."""
        match self.steps:
            case [_Lowered(part) as step] if not part.device:
                is_whole = (part.sources, part.results) == (self.graph.inputs, self.graph.outputs)
                return step if is_whole else None
        return None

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
            bool(part.device)
            or result in remote
            or any(_reads_on_host(x, result) for x in self.graph.users[result])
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

    def _run_on_host(self, step: Value, values: dict[Value, Any], sizes: Sizes, run_inner: RunGraph) -> Any:
        self._bring_to_host([x for x in step.operands if _reads_on_host(step, x)], values, sizes)
        if isinstance(step.op, ops.HostCall):
            from pumice.pytorch.fallback.host_calls import run_host_call

            return run_host_call(step.op, [values[x] for x in step.operands], sizes)
        given = [_for_gpu(values[x], x, sizes) for x in step.operands]
        match step.op:
            case control.ReadSize():
                return read_size(step.op, given[0])
            case control.Unpack(position):
                return given[0][position]
        assert isinstance(step.op, control.Control)
        return run_control(step.op, given, sizes, self.device, run_inner)


def _reads_on_host(step: Value, operand: Value) -> bool:
    is_condition = isinstance(step.op, control.Cond) and operand is step.operands[0]
    return is_condition or isinstance(step.op, ops.HostCall | control.ReadSize)


def _offloaded(budget: DeviceBudget, steps: Sequence[Planned]) -> set[ops.Weight] | None:
    """Makes room for the steps, and tells which of their weights to leave on the host."""
    if not budget.offloads:
        return None
    return offloading.make_room(budget, sum(x.arena_bytes for x in steps), [x.lowering for x in steps])


def _for_gpu(given: Any, source: Value, sizes: Sizes) -> Any:
    if not isinstance(source.op, ops.HostCall):
        return given
    array, expected = host_array(given), concrete(source.type, sizes)
    if array is None or (array.dtype, array.shape) != (expected.dtype.numpy, expected.shape):
        got = type(given).__name__ if array is None else f"{array.dtype}{list(array.shape)}"
        raise PumiceError(f"{source.op.operator} gave {got} on the CPU, but was compiled to give {expected}")
    return array
