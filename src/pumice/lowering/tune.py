"""Times the candidates for a kernel on the device."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pumice import cache
from pumice.ir import Array, TensorType
from pumice.ir.symbolic import Symbol, hint, leaves
from pumice.runtime import ExecuteNode
from pumice.runtime.faults import Faults
from pumice.runtime.launch_plan import LaunchPlan, Location, bases_for
from pumice.runtime.transfer import concrete, download, upload
from pumice.vulkan import Device, Update

_REPEATS = 9
_WORTH_SWITCHING = 0.97
_TOLERANCE = 2e-2


def fastest(device: Device, default: ExecuteNode, others: Callable[[], Sequence[ExecuteNode]]) -> int:
    """The place of the fastest that gives `default`'s result, in `default` followed by the `others`."""
    types = tuple(value.type for value in default.arguments)
    key = (cache.source_version(), device.identity, default.kernel.code, types)
    if (known := cache.load("tuning", key, int)) is not None and known >= 0:
        return known
    nodes = [default, *others()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(device.pipelines.get, [node.kernel for node in nodes]))
    bench = _Bench(device, default)
    (least, expected), winner = bench.run(default), 0
    least *= _WORTH_SWITCHING
    for place, node in enumerate(nodes[1:], start=1):
        seconds, results = bench.run(node)
        if seconds < least and all(map(_agree, results, expected)):
            least, winner = seconds, place
    cache.store("tuning", key, str(winner).encode())
    return winner


class _Bench:
    """Random operands for nodes that all have the same arguments."""

    def __init__(self, device: Device, node: ExecuteNode) -> None:
        sizes = [size for value in node.arguments for size in value.type.shape]
        sizes += [parameter.key for parameter in (*node.kernel.pushed, *node.kernel.overflow)]  # type: ignore[misc]
        sizes += [node.groups, node.flops, node.instructions, *node.traffic]
        symbols = [leaf for size in sizes for leaf in leaves(size) if isinstance(leaf, Symbol)]
        self.device, self.sizes = device, {symbol.name: symbol.hint for symbol in symbols}
        self.types = {value: concrete(value.type, self.sizes) for value in node.arguments}
        self.memory = {value: device.allocate(hint(type.nbytes)) for value, type in self.types.items()}
        for seed, value in enumerate(node.reads):
            upload(device, _random(self.types[value], seed), self.memory[value].span())

    def run(self, node: ExecuteNode) -> tuple[float, list[Array]]:
        device = self.device
        for target in node.writes:  # whatever a candidate fails to write must not look right
            upload(device, _random(self.types[target], len(node.arguments)), self.memory[target].span())
        locations = {value: Location.of(memory.span()) for value, memory in self.memory.items()}
        plan = LaunchPlan(
            device, [(node, device.pipelines.get(node.kernel))] * _REPEATS, locations, self.sizes
        )
        block, faults = device.allocate(plan.parameter_bytes), Faults(device)
        bases = bases_for([], block.address, faults.address)
        if plan.parameter_bytes:
            device.run([Update(plan.parameters(bases), block.span())])
        each = plan.measure(bases, before=[], keep=(self, block, faults)) or [0.0]
        return statistics.median(each), [download(device, self.memory[x], self.types[x]) for x in node.writes]


def _random(type: TensorType, seed: int) -> Array:
    """Integers may be positions, so they are zero."""
    count = hint(type.numel)
    pattern: Array = np.random.default_rng(seed).uniform(-1, 1, min(count, 65521))
    pattern = pattern if type.dtype.is_float else (pattern > -0.5) * (not type.dtype.is_integer)
    return np.resize(pattern.astype(type.dtype.numpy), [hint(size) for size in type.shape])


def _agree(result: Array, expected: Array) -> bool:
    got, want = result.astype(np.float32), expected.astype(np.float32)
    scale = np.abs(want[np.isfinite(want)]).mean() if np.isfinite(want).any() else 0
    return bool(np.allclose(got, want, rtol=_TOLERANCE, atol=_TOLERANCE * scale, equal_nan=True))
