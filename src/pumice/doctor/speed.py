"""Times a workload as a program would run it, with its tensors on the device."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from pumice import lowering
from pumice.doctor.privacy import anonymous
from pumice.doctor.workloads import Workload
from pumice.errors import PumiceError
from pumice.ir import Value
from pumice.ir.symbolic import hint
from pumice.lowering.bench import least_seconds, random_array
from pumice.lowering.calibration import measurements_of
from pumice.runtime.transfer import upload
from pumice.vulkan import Allocation, Device

SECONDS = 45
"""After which no workload is started."""
_ENOUGH = 0.05
_LEAST_FLOPS = 1e12
"""For the full sizes to finish in time."""


@dataclass(frozen=True)
class Speed:
    sizes: str
    milliseconds: float | None = None
    rate: float | None = None
    unit: str | None = None
    problem: str | None = None


def shrink_for(device: Device) -> int:
    flops = measurements_of(device).flops
    return 1 if flops and flops >= _LEAST_FLOPS else 8 if device.capabilities.software else 2


def timed(workload: Workload, device: Device) -> Speed:
    try:
        seconds = _seconds(workload, device)
    except PumiceError as error:
        return Speed(workload.sizes, problem=anonymous(str(error)))
    scale, unit = (1e12, "TFLOP/s") if workload.bound_by == "arithmetic" else (1e9, "GB/s")
    return Speed(workload.sizes, seconds * 1e3, workload.amount / seconds / scale, unit)


def _seconds(workload: Workload, device: Device) -> float:
    def on_device(value: Value) -> Allocation:
        upload(device, random_array(value.type), (memory := device.allocate(hint(value.type.nbytes))).span())
        return memory

    def prepare(count: int) -> Callable[[], float]:
        def run() -> float:
            start = time.perf_counter()
            for left in reversed(range(count)):
                compute.execute(inputs, {}, on_device=[True], waits=left == 0)
            return time.perf_counter() - start

        return run

    compute, inputs = lowering.lower(workload.graph, device), list(map(on_device, workload.graph.inputs))
    return least_seconds(prepare, _ENOUGH)
