"""Runs a graph's parts in turn, moving values between the devices and the host where they must."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.errors import FormatError, PumiceError
from pumice.execution.budget import DeviceBudget, placement_of
from pumice.execution.fitting import Planned, fit
from pumice.execution.freeing import register
from pumice.execution.host import host_array
from pumice.execution.lifetime import Lifetime
from pumice.ir import Array, Graph, Value, ops
from pumice.ir.symbolic import Sizes
from pumice.ir.verify import InvalidGraphError, ShapeConstraints
from pumice.passes.partition import GpuPart, HostPart, is_host_call
from pumice.runtime import ComputeGraph
from pumice.runtime.compute_graph import Progress
from pumice.runtime.nodes import Timing
from pumice.runtime.transfer import concrete, download, upload_pieces
from pumice.vulkan import Allocation


@dataclass(frozen=True)
class _Lowered:
    part: GpuPart
    compute: ComputeGraph
    stays: dict[bool, list[bool]]
    """Which results are left on the device, by whether the caller wants its own there."""


class Executor:
    """Inputs and results that are device memory are the first device's. Others trade through the host."""

    def __init__(
        self,
        graph: Graph,
        budgets: Sequence[DeviceBudget],
        sizes: Sizes,
        progress: Progress = lambda *_: None,
        tune: bool = False,
        constraints: ShapeConstraints | None = None,
        on_device: Collection[int] = (),
    ) -> None:
        """The weights that `budgets` lack are added to them. Memory is set aside for a call with `sizes`.

        A graph from a file comes with `constraints`, which each call's sizes must meet. For the inputs at the
        positions in `on_device`, calls are expected to bring device memory.
        """
        self.devices = [budget.device for budget in budgets]
        self.lifetime, self._constraints = Lifetime(self.devices, "program"), constraints
        self.graph, self.budgets, self.device = graph, list(budgets), budgets[0].device
        self.states = graph.states()
        self.steps: list[_Lowered | HostPart] = []
        if constraints is not None and sizes:
            _check(constraints, sizes)
        planned = fit(graph, budgets, sizes, progress, tune, {graph.inputs[at] for at in on_device})
        remote = {
            x for step in planned if isinstance(step, Planned) and step.part.device for x in step.part.sources
        }
        self.steps = [self._load(x, remote, progress) if isinstance(x, Planned) else x for x in planned]
        register(self)

    def __del__(self) -> None:
        self.lifetime.collect(self._let_go)

    @property
    def computes(self) -> list[ComputeGraph]:
        return [step.compute for step in self.steps if isinstance(step, _Lowered)]

    def run(
        self,
        inputs: Sequence[Array | Allocation],
        sizes: Sizes,
        on_device: bool,
        timings: list[Timing] | None = None,
    ) -> list[Any]:
        """The graph's outputs: arrays, device memory, or what a host call gave. None for an assignment."""
        self.lifetime.require()
        with self.lifetime.lock:  # `in_use`, without the microseconds that a context manager costs
            self.lifetime.require()
            if self._constraints is not None and sizes:
                _check(self._constraints, sizes)
            values: dict[Value, Any] = dict(zip(self.graph.inputs, inputs, strict=True))
            for step in self.steps:
                if isinstance(step, HostPart):
                    self._run_on_host(step, values, sizes)
                    continue
                if step.part.device:
                    self._bring_to_host(step.part.sources, values, sizes)
                given = [_for_gpu(values[source], source, sizes) for source in step.part.sources]
                waits = bool(step.part.device) or (step is self.steps[-1] and not on_device)
                results = step.compute.execute(given, sizes, step.stays[on_device], waits, timings)
                values.update(zip(step.part.results, results, strict=True))
            return [values.get(output) for output in self.graph.outputs]

    def close(self) -> None:
        self.lifetime.close(self._let_go)

    def let_go_if_failed(self) -> None:
        if (
            self.budgets
            and any(device.has_failed for device in self.devices)
            and self.lifetime.lock.acquire(blocking=False)
        ):
            for budget in self.budgets:
                budget.residents.clear()
            self._let_go()
            self.lifetime.lock.release()
            for device in self.devices:
                device.trim()

    def reset(self) -> None:
        self.restore({weight: weight for weight in self.states})

    def snapshot(self) -> dict[ops.Weight, ops.Weight]:
        """What each state holds now."""
        with self.lifetime.in_use():
            return {
                weight: ops.Weight(weight.name, download(*placement_of(weight, self.budgets), type))
                for weight, type in self.states.items()
            }

    def restore(self, snapshot: Mapping[ops.Weight, ops.Weight]) -> None:
        with self.lifetime.in_use():
            for weight in snapshot.keys() & self.states.keys():
                device, memory = placement_of(weight, self.budgets)
                upload_pieces(device, snapshot[weight].pieces(), memory)

    def _let_go(self) -> None:
        self._constraints = None
        self.graph, self.budgets, self.states, self.steps = Graph((), ()), [], {}, []

    def _load(self, planned: Planned, remote: set[Value], progress: Progress) -> _Lowered:
        part, budget = planned.part, self.budgets[planned.part.device]
        leaves = [
            bool(part.device) or result in remote or any(map(is_host_call, self.graph.users[result]))
            for result in part.results
        ]
        returned = [result in self.graph.outputs for result in part.results]
        stays = {
            True: [not needed for needed in leaves],
            False: [not (needed or given) for needed, given in zip(leaves, returned, strict=True)],
        }
        compute = planned.lowering.load(budget.residents, progress)
        compute.reserve(planned.arena_bytes, 0)
        compute.admit = budget.admit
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


def _for_gpu(given: Any, source: Value, sizes: Sizes) -> Any:
    if not is_host_call(source):
        return given
    array, expected = host_array(given), concrete(source.type, sizes)
    if array is None or (array.dtype, array.shape) != (expected.dtype.numpy, expected.shape):
        got = type(given).__name__ if array is None else f"{array.dtype}{list(array.shape)}"
        raise PumiceError(f"{source.op.operator} gave {got} on the CPU, but was compiled to give {expected}")  # type: ignore[attr-defined]
    return array


def _check(constraints: ShapeConstraints, sizes: Sizes) -> None:
    try:
        constraints.check(sizes)
    except InvalidGraphError as error:
        raise FormatError(f"The loaded graph is not valid for the sizes {dict(sizes)}: {error}") from error
