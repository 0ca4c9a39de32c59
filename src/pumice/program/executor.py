"""Runs a graph's parts in turn, moving values between the device and the host where they must."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.errors import FormatError, PumiceError
from pumice.ir import Array, Graph, Value, ops
from pumice.ir.verify import InvalidGraphError, Obligations
from pumice.lowering import Resident, lower
from pumice.passes.partition import GpuPart, HostPart, is_host_call, partition
from pumice.program.host import host_array
from pumice.runtime import ComputeGraph
from pumice.runtime.compute_graph import Progress
from pumice.runtime.nodes import Sizes, Timing
from pumice.runtime.recording import concrete
from pumice.runtime.transfer import download, upload_pieces
from pumice.vulkan import Allocation, Device


@dataclass(frozen=True)
class _Lowered:
    part: GpuPart
    compute: ComputeGraph
    stays: dict[bool, list[bool]]
    """Which results are left on the device, by whether the caller wants its own there."""


class Executor:
    def __init__(
        self,
        graph: Graph,
        device: Device,
        progress: Progress,
        tune: bool,
        residents: dict[ops.Weight, Resident],
        obligations: Obligations | None = None,
    ) -> None:
        """`residents` are the weights that the device has already. The others are added to it.

        A graph from a file comes with `obligations`, which each call's sizes must meet.
        """
        self._obligations = obligations
        self.graph, self.device, self.residents, self._tune = graph, device, residents, tune
        self.states = {x.op.weight: x.type for x in graph.values if isinstance(x.op, ops.State | ops.Assign)}
        self.steps = [self._lower(x, progress) if isinstance(x, GpuPart) else x for x in partition(graph)]
        self.computes = [step.compute for step in self.steps if isinstance(step, _Lowered)]
        self._lock = threading.RLock()

    def run(
        self,
        inputs: Sequence[Array | Allocation],
        sizes: Sizes,
        on_device: bool,
        timings: list[Timing] | None = None,
    ) -> list[Any]:
        """The graph's outputs: arrays, device memory, or what a host call gave. None for an assignment."""
        values: dict[Value, Any] = dict(zip(self.graph.inputs, inputs, strict=True))
        with self._lock:
            if self._obligations is not None and sizes:
                _check(self._obligations, sizes)
            for step in self.steps:
                if isinstance(step, HostPart):
                    self._run_on_host(step, values, sizes)
                else:
                    given = [_for_gpu(values[source], source, sizes) for source in step.part.sources]
                    results = step.compute.execute(
                        given, sizes, step.stays[on_device], step is self.steps[-1] and not on_device, timings
                    )
                    values.update(zip(step.part.results, results, strict=True))
        return [values.get(output) for output in self.graph.outputs]

    def reset(self) -> None:
        self.restore({weight: weight for weight in self.states})

    def snapshot(self) -> dict[ops.Weight, ops.Weight]:
        """What each state holds now."""
        with self._lock:
            return {
                weight: ops.Weight(weight.name, download(self.device, self.residents[weight].memory, type))
                for weight, type in self.states.items()
            }

    def restore(self, snapshot: Mapping[ops.Weight, ops.Weight]) -> None:
        with self._lock:
            for weight in snapshot.keys() & self.states.keys():
                upload_pieces(self.device, snapshot[weight].pieces(), self.residents[weight].memory)

    def _lower(self, part: GpuPart, progress: Progress) -> _Lowered:
        for_host = [any(map(is_host_call, self.graph.users[result])) for result in part.results]
        returned = [result in self.graph.outputs for result in part.results]
        stays = {
            True: [not needed for needed in for_host],
            False: [not (needed or given) for needed, given in zip(for_host, returned, strict=True)],
        }
        return _Lowered(part, lower(part.graph, self.device, progress, self.residents, self._tune), stays)

    def _run_on_host(self, part: HostPart, values: dict[Value, Any], sizes: Sizes) -> None:
        from pumice import frontend

        for call in part.calls:
            assert isinstance(call.op, ops.HostCall)
            for operand in call.operands:
                if isinstance(values[operand], Allocation):
                    values[operand] = download(self.device, values[operand], concrete(operand.type, sizes))
            values[call] = frontend.run_host_call(call.op, [values[x] for x in call.operands], sizes)


def _for_gpu(given: Any, source: Value, sizes: Sizes) -> Any:
    if not is_host_call(source):
        return given
    array, expected = host_array(given), concrete(source.type, sizes)
    if array is None or (array.dtype, array.shape) != (expected.dtype.numpy, expected.shape):
        got = type(given).__name__ if array is None else f"{array.dtype}{list(array.shape)}"
        raise PumiceError(f"{source.op.operator} gave {got} on the CPU, but was compiled to give {expected}")  # type: ignore[attr-defined]
    return array


def _check(obligations: Obligations, sizes: Sizes) -> None:
    try:
        obligations.check(sizes)
    except InvalidGraphError as error:
        raise FormatError(f"The loaded graph is not valid for the sizes {dict(sizes)}: {error}") from error
