"""Runs and times single kernels on operands of their own, outside any program."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from pumice.ir import Array, TensorType
from pumice.ir.symbolic import Symbol, hint, leaves
from pumice.runtime import ExecuteNode, GraphValue
from pumice.runtime.faults import Faults
from pumice.runtime.launch_plan import LaunchPlan, Location, bases_for
from pumice.runtime.transfer import concrete, download, upload
from pumice.vulkan import Device, Update

_REPEATS = 9
_MOST_IN_A_ROW = 512
_MOST_TURNS, _TURNS_SECONDS = 16, 0.03
"""The least of so many runs counts, or of as many as take that long."""
_SHORTEST = 1e-6
"""A coarse clock may not tick at all."""


class Bench:
    """Operands for nodes that all have the same arguments."""

    def __init__(self, device: Device, node: ExecuteNode) -> None:
        sizes = [size for value in node.arguments for size in value.type.shape]
        sizes += [parameter.key for parameter in (*node.kernel.pushed, *node.kernel.overflow)]  # type: ignore[misc]
        sizes += [node.groups, node.flops, node.instructions, *node.traffic]
        symbols = [leaf for size in sizes for leaf in leaves(size) if isinstance(leaf, Symbol)]
        self.device, self.sizes = device, {symbol.name: symbol.hint for symbol in symbols}
        self.types = {value: concrete(value.type, self.sizes) for value in node.arguments}
        self.memory = {value: device.allocate(hint(type.nbytes)) for value, type in self.types.items()}

    def fill(self, value: GraphValue, array: Array) -> None:
        upload(self.device, array, self.memory[value].span())

    def randomize(self, values: Sequence[GraphValue], first_seed: int = 0) -> None:
        for seed, value in enumerate(values, first_seed):
            self.fill(value, random_array(self.types[value], seed))

    def results(self, node: ExecuteNode) -> list[Array]:
        return [download(self.device, self.memory[x], self.types[x]) for x in node.writes]

    def run(self, node: ExecuteNode) -> tuple[float, list[Array]]:
        """Its median seconds by the device's clock, and its results."""
        self.randomize(node.writes, len(node.arguments))  # what it fails to write must not look right
        plan, bases, keep = self._planned(node, _REPEATS)
        return statistics.median(plan.measure(bases, before=[], keep=keep) or [0.0]), self.results(node)

    def recorded(self, node: ExecuteNode, count: int) -> Callable[[], float]:
        """What runs it so many times in a row, waits, and gives the seconds by the device's clock."""
        plan, bases, keep = self._planned(node, count)
        clock, buffers = self.device.clock, list(map(self.device.recorder.record, plan.commands(bases)))
        return lambda: max(sum(clock.total(x, (plan, keep)) for x in buffers), _SHORTEST)

    def _planned(self, node: ExecuteNode, count: int) -> tuple[LaunchPlan, list[int], object]:
        """Also its bases, and what must live while it runs."""
        device = self.device
        locations = {value: Location.of(memory.span()) for value, memory in self.memory.items()}
        plan = LaunchPlan(device, [(node, device.pipelines.get(node.kernel))] * count, locations, self.sizes)
        block, faults = device.allocate(plan.parameter_bytes), Faults(device)
        bases = bases_for([], block.address, faults.address)
        if plan.parameter_bytes:
            device.run([Update(plan.parameters(bases), block.span())])
        return plan, bases, (self, block, faults)


def least_seconds(
    prepare: Callable[[int], Callable[[], float]], enough: float, deadline: float = math.inf
) -> float:
    """Of one run, among so many that they take `enough` seconds. `prepare` gives what does and times them.

    It raises `TimeoutError` rather than start any after `deadline`, a time by `time.monotonic`.
    """

    def seconds(run: Callable[[], float]) -> float:
        if time.monotonic() > deadline:
            raise TimeoutError
        return run()

    count = 1
    while True:
        run, least = prepare(count), math.inf
        # Another process may interrupt any run, and an idle GPU takes some milliseconds to raise its clock.
        for turn in range(1, _MOST_TURNS + 1):
            least = min(least, seconds(run))
            is_short = least < enough and count < _MOST_IN_A_ROW
            if turn > 1 and (is_short or (turn > 2 and turn * least >= _TURNS_SECONDS)):
                break
        if not is_short:
            return least / count
        count = min(int(2 * count * enough / least), 16 * count, _MOST_IN_A_ROW)


def random_array(type: TensorType, seed: int = 0) -> Array:
    """Integers may be positions, so they are zero."""
    count = hint(type.numel)
    pattern: Array = np.random.default_rng(seed).uniform(-1, 1, min(count, 65521))
    pattern = pattern if type.dtype.is_float else (pattern > -0.5) * (not type.dtype.is_integer)
    return np.resize(pattern.astype(type.dtype.numpy), [hint(size) for size in type.shape])
