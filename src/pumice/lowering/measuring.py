"""Measures what the cost model needs to know of a device, within a few seconds."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from pumice.errors import DeviceError, OutOfMemoryError
from pumice.ir import Array, DType, Graph, TensorType, Value, build, ops
from pumice.ir.symbolic import evaluate, symbol
from pumice.kernels.peak import multiply_add
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.lowering.bench import Bench, least_seconds
from pumice.lowering.lower import Lowering
from pumice.runtime import ExecuteNode, GraphValue, NodeKind, Role
from pumice.spirv import Capabilities, Slowness
from pumice.vulkan import Device

Verdict: TypeAlias = Literal["faster", "slower", "wrong"]

SECONDS = 2.5
"""After which nothing more is waited for or started."""
_ENOUGH_ON_THE_HOST = 0.002
"""Seconds of work, beside which a submit is short."""
_ENOUGH_ON_THE_DEVICE = 0.0004
"""By its own clock. Such a run can fit in one time slice, where processes share a GPU."""
_STREAMED_BYTES = 128 << 20
"""Read, and as many written: together, more than any cache holds."""
_GROUPS, _MOST_ITERATIONS = 2048, 4096
_SIDE = 1024
_IN_ONE_KERNEL = Slowness(dispatch=2.0**20)
"""So that no second one, as of split-K, seems worth it."""
_TOLERANCE = 1e-4
"""Room for float32 sums that are not rounded to nearest, but none for sums in half."""


@dataclass
class Measurements:
    """None where there was no time, or nothing to measure."""

    flops: float | None = None
    """Float32 operations a second."""
    core_flops: float | None = None
    """Those of one workgroup alone."""
    dispatch_seconds: float | None = None
    """With the barrier after it."""
    bandwidth: float | None = None
    matrices: Verdict | None = None
    """How a matmul with them compares with one without."""
    half_dot_product: Verdict | None = None
    """Likewise, where matmuls do not use cooperative matrices."""


def measure(device: Device) -> Measurements:
    found, pool = Measurements(), ThreadPoolExecutor(4)
    try:
        with suppress(TimeoutError):
            _Meter(device, pool).measure(found)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return found


class _Meter:
    def __init__(self, device: Device, pool: ThreadPoolExecutor) -> None:
        self.device, self._pool, self._deadline = device, pool, time.monotonic() + SECONDS
        self._enough = _ENOUGH_ON_THE_DEVICE if device.clock.bits else _ENOUGH_ON_THE_HOST

    def measure(self, found: Measurements) -> None:
        offers = self.device.capabilities
        plain = replace(offers, matrix_shapes=())
        streamed = min(_STREAMED_BYTES, self.device.free_bytes() // 16, self.device.largest_allocation)
        arithmetic = self._start(lambda: _arithmetic(offers))
        copy = self._start(lambda: self._lowered(lambda x: -x, DType.FLOAT32, (streamed // 16 * 4,), offers))
        trial = _Trial(self, offers) if offers.matrix_shapes else None
        if trial and not trial.is_right():  # first, as nothing else bears on results
            found.matrices, trial = "wrong", None
        found.flops, found.core_flops, found.dispatch_seconds = self._rates(arithmetic())
        if trial:
            found.matrices = trial.verdict(found.flops, plain)
        if offers.half_dot_product and found.matrices != "faster":
            trial, plain = _Trial(self, plain), replace(plain, half_dot_product=False)
            found.half_dot_product = trial.verdict(found.flops, plain) if trial.is_right() else "wrong"
        found.bandwidth = 2 * streamed / self.seconds(Bench(self.device, node := copy()), node)

    def _rates(self, node: ExecuteNode) -> tuple[float, float, float]:
        """The operations a second of all cores and of one, and the seconds of a dispatch that does none."""
        bench = Bench(self.device, node)

        def seconds(groups: int, iterations: int) -> float:
            bench.sizes = {"groups": groups, "iterations": iterations}
            return self.seconds(bench, node)

        def rate(groups: int) -> float:
            iterations = 1
            while (taken := seconds(groups, iterations)) < self._enough / 4 and iterations < _MOST_ITERATIONS:
                iterations = min(int(iterations * self._enough / taken), _MOST_ITERATIONS)
            return evaluate(node.flops, bench.sizes) / taken

        return rate(_GROUPS), rate(1), seconds(1, 0)

    def seconds(self, bench: Bench, node: ExecuteNode) -> float:
        return least_seconds(partial(bench.recorded, node), self._enough, self._deadline)

    def matmul(self, transposed: int, offers: Capabilities) -> Callable[[], ExecuteNode]:
        """Of two square matrices in one input, of which one is `transposed`."""

        def product(x: Value) -> Value:
            a, b = (build.reshape(build.narrow(x, 0, at, 1), x.shape[1:]) for at in range(2))
            operands = [build.transpose(y) if at == transposed else y for at, y in enumerate((a, b))]
            return Value(ops.Matmul(), operands, DType.FLOAT32, a.shape)

        return self._start(lambda: self._lowered(product, DType.FLOAT16, (2, _SIDE, _SIDE), offers))

    def _start(self, make: Callable[[], ExecuteNode]) -> Callable[[], ExecuteNode]:
        """Builds a kernel in another thread, as a driver cannot be interrupted. Returns what waits for it."""

        def built() -> ExecuteNode:
            self.device.pipelines.get((node := make()).kernel)
            return node

        future = self._pool.submit(built)
        return lambda: future.result(self._deadline - time.monotonic())

    def _lowered(
        self, function: Callable[[Value], Value], dtype: DType, shape: tuple[int, ...], offers: Capabilities
    ) -> ExecuteNode:
        x = Value(ops.Input("x"), [], dtype, shape)
        offers = replace(offers, slowness=_IN_ONE_KERNEL)
        nodes = Lowering(Graph((x,), (function(x),)), self.device, offers=offers).nodes()
        (node,) = (node for node in nodes if node.kind is NodeKind.COMPUTE)
        return node


class _Trial:
    """A matmul on hardware that a driver may claim without having, or may drive wrongly."""

    def __init__(self, meter: _Meter, offers: Capabilities) -> None:
        self._meter, self._kernels = meter, [meter.matmul(transposed, offers) for transposed in range(2)]
        self._operands: Array = np.random.default_rng(0).integers(-64, 64, (2, _SIDE, _SIDE), np.int8)

    def is_right(self) -> bool:
        a, b = self._operands.astype(np.float32)
        for kernel, expected in zip(self._kernels, (a.T @ b, a @ b.T), strict=True):
            try:
                node = kernel()
            except OutOfMemoryError:
                raise
            except DeviceError:  # the driver cannot even build it
                self._meter.device.require()
                return False
            (bench := self._bench(node)).recorded(node, 1)()
            if not (abs(bench.results(node)[0] - expected) <= _TOLERANCE * abs(expected).mean()).all():
                return False
        return True

    def verdict(self, peak_flops: float, without: Capabilities) -> Verdict:
        seconds = self._seconds(self._kernels[1]())
        beats_peak = 2 * _SIDE**3 / seconds > peak_flops
        return (
            "faster" if beats_peak or seconds < self._seconds(self._meter.matmul(1, without)()) else "slower"
        )

    def _seconds(self, node: ExecuteNode) -> float:
        return self._meter.seconds(self._bench(node), node)

    def _bench(self, node: ExecuteNode) -> Bench:
        bench = Bench(self._meter.device, node)
        bench.fill(node.reads[0], self._operands.astype(np.float16))
        bench.randomize(node.writes)
        return bench


def _arithmetic(offers: Capabilities) -> ExecuteNode:
    k, threads = TensorKernel("arithmetic", offers), min(offers.max_threads, 1024)
    flops = multiply_add(
        k, symbol("groups", 1, _GROUPS, 1), threads, symbol("iterations", 0, _MOST_ITERATIONS, 1)
    )
    result = GraphValue(TensorType(DType.FLOAT32, (threads,)), Role.ACTIVATION)
    return ExecuteNode(k.finish(), (result,), k.groups, flops=flops)
