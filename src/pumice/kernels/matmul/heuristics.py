"""GEMM's configurations, and the cost model that ranks them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn, cast

from pumice.ir import DType, TensorType
from pumice.ir.size_classes import is_guarded, likely_at_most
from pumice.ir.symbolic import hint, minimum
from pumice.kernels.matmul.config import GemmConfig
from pumice.kernels.matmul.from_registers import holds_no_copies
from pumice.kernels.matmul.problem import Gemm, GemmOperand
from pumice.kernels.operands import Loader, Storer
from pumice.spirv import Capabilities, MatrixShape

# A subgroup's fragments (along M, N, K), the grid of subgroups, prefetch (negative overlaps) and buffers.
# Sides that are no power of two let the tiles fill the cores evenly. The last of each list is the least code.
_COOPERATIVE = [
    ((3, 3, 4), (3, 4, 1), -1, 1),
    ((3, 3, 4), (4, 3, 1), -1, 1),
    ((4, 3, 4), (2, 4, 1), -1, 1),
    ((3, 4, 4), (4, 2, 1), -1, 1),
    ((2, 5, 4), (4, 2, 1), -1, 1),
    ((5, 2, 4), (2, 4, 1), -1, 1),
    ((4, 2, 4), (2, 4, 1), -1, 1),
    ((4, 2, 4), (4, 2, 1), -1, 1),
    ((2, 3, 4), (4, 2, 1), -1, 1),
    ((2, 2, 4), (4, 2, 1), 1, 1),
    ((2, 2, 4), (2, 2, 1), 1, 1),
    ((3, 2, 4), (2, 2, 2), -1, 1),
    ((2, 3, 4), (2, 2, 2), -1, 1),
    ((2, 2, 4), (2, 2, 2), 2, 1),
    ((2, 3, 2), (2, 1, 4), 2, 1),
    ((2, 2, 2), (2, 1, 4), 3, 1),
    ((2, 2, 2), (1, 1, 8), 3, 1),
    ((2, 1, 2), (1, 1, 8), 3, 1),
    ((2, 2, 2), (1, 1, 4), 3, 2),
    ((1, 1, 4), (2, 2, 1), 2, 2),
    ((2, 2, 2), (4, 1, 1), 1, 1),
    ((2, 2, 1), (2, 2, 1), 1, 1),
]
# For few registers: more subgroups, each with fewer fragments.
_LEAN_COOPERATIVE = [
    ((2, 2, 1), (8, 4, 1), 1, 1),
    ((2, 2, 1), (4, 4, 1), 1, 1),
    ((1, 2, 2), (8, 4, 1), 1, 1),
    ((1, 2, 1), (8, 4, 1), 1, 1),
    ((1, 2, 1), (4, 4, 1), 1, 1),
    ((1, 1, 2), (4, 4, 1), 1, 1),
    ((1, 1, 1), (2, 2, 4), 1, 1),
    ((1, 1, 1), (2, 2, 1), 1, 1),
]
_IN_REGISTERS = [
    GemmConfig(128, 128, 32, (16, 16, 1), None),
    GemmConfig(128, 128, 16, (16, 16, 1), None),
    GemmConfig(128, 64, 16, (16, 8, 1), None),
    GemmConfig(64, 64, 32, (8, 8, 4), None, prefetch=2),
    GemmConfig(64, 64, 32, (16, 16, 1), None),
    GemmConfig(64, 64, 16, (8, 8, 1), None, buffers=2),
    GemmConfig(32, 32, 64, (8, 8, 4), None),
    GemmConfig(32, 32, 32, (8, 8, 2), None, prefetch=2, buffers=2),
    GemmConfig(32, 32, 8, (8, 8, 1), None),
]


class _Costs(NamedTuple):
    mma: float
    shared_read: float
    store_shared: float
    epilogue: float
    step: float
    load_latency: float
    start: float
    traffic: float
    barrier: float


_COOPERATIVE_COSTS = _Costs(0.000253, 0.0041, 0.0095, 0.173, 128, 92, 28, 0.0039, 15.7)
_REGISTER_COSTS = _Costs(0.0018, 0.0046, 0, 0.17, 0, 707, 0, 0.00027, 233)
_FROM_REGISTERS = 2 / 3
"""Of the time of an epilogue through shared memory."""
_DECODING = 0.02
"""Of one weight."""
_REGISTERS_PER_CORE = 1 << 16


def configs(gemm: Gemm, device: Capabilities) -> list[GemmConfig]:
    """Those that fit the device, from the largest tile to the smallest."""
    for shape in matrix_shapes(device, gemm.dtype):
        least = GemmConfig(shape.m, shape.n, shape.k, (1, 1, 1), shape)
        every = [_with_epilogue(x, gemm, device) for x in _cooperative(shape, device)]
        for choices in _with_spare_registers(every, gemm, device), [least]:
            if fitting := [config for config in choices if config.fits(gemm, device)]:
                return fitting
    in_registers = _IN_REGISTERS if device.many_registers else map(_lean, _IN_REGISTERS)
    packed = device.half_dot_product and gemm.dtype is DType.FLOAT16 and gemm.a.k_major and gemm.b.k_major
    every = [replace(config, packed=packed, transposes=not packed) for config in in_registers]
    return [config for config in every if config.fits(gemm, device)]


def _with_epilogue(config: GemmConfig, gemm: Gemm, device: Capabilities) -> GemmConfig:
    layouts = dict(device.fragment_layouts).get(config.fragment)
    is_known = layouts is not None and holds_no_copies(layouts.accumulator)
    return replace(config, from_registers=is_known and gemm.b.k_major and config.workers[2] == 1)


def _with_spare_registers(every: list[GemmConfig], gemm: Gemm, device: Capabilities) -> list[GemmConfig]:
    """Uses those that static sizes and plain operands leave.

    Medium tiles load two steps ahead, as a layer's weights come from memory and not from the cache. And two
    workgroups of four large subgroups can share a core, where each hides the other's barriers.
    """
    is_static = all(isinstance(size, int) for size in (gemm.batch, gemm.m, gemm.n, gemm.k))
    if not (is_static and device.many_registers) or gemm.b.is_decoded:
        return every
    deeper = [
        replace(x, prefetch=2, overlapped=False) if x.overlapped and math.prod(x.fragments[:2]) <= 6 else x
        for x in every
    ]
    first, one = every[0], every[0].fragment
    paired = replace(first, block_m=8 * one.m, block_n=8 * one.n, workers=(2, 2, 1))
    return [*[paired] * (first.from_registers and gemm.a.k_major), *deeper]


def _lean(config: GemmConfig) -> GemmConfig:
    """The same tile for threads with 128 registers, which 8 by 8 accumulators and their operands exceed."""
    along_m, along_n, along_k = config.workers
    return (
        replace(config, workers=(along_m, 2 * along_n, along_k)) if config.fragments[:2] == (2, 2) else config
    )


def _cooperative(shape: MatrixShape, device: Capabilities) -> Iterator[GemmConfig]:
    for fragments, workers, prefetch, buffers in _COOPERATIVE if device.many_registers else _LEAN_COOPERATIVE:
        m, n, k = (a * b * c for a, b, c in zip(fragments, workers, (shape.m, shape.n, shape.k), strict=True))
        yield GemmConfig(m, n, k, workers, shape, abs(prefetch), buffers, overlapped=prefetch < 0)


def _typical_sizes(gemm: Gemm, device: Capabilities) -> list[int]:
    """Batch, M, N and K. Its size class is the largest square tile that nearly fills the cores."""
    sizes = gemm.batch, gemm.m, gemm.n, gemm.k
    if not is_guarded() or all(isinstance(size, int) for size in sizes):
        return [max(hint(size), 1) for size in sizes]
    for side in 128, 64:
        spare_area = 4 * gemm.batch * gemm.m * gemm.n - 3 * device.cores * side * side
        if likely_at_most(0, minimum(spare_area, 4 * minimum(gemm.m, gemm.n) - 3 * side)):
            return [2 * device.cores, side, side, 1024]
    return [device.cores, 32, 32, 1024]


def estimate(config: GemmConfig, gemm: Gemm, device: Capabilities) -> float:
    # A tile whose lines end within a 128-byte cache line loads the rest of that too.
    line = 128 // gemm.dtype.itemsize
    sides = (gemm.a, config.block_m), (gemm.b, config.block_n)
    loaded = sum(size if operand.k_major else math.ceil(size / line) * line for operand, size in sides)
    decoded = sum(
        config.decoding(x, config.run(x, device), device) for operand, x in sides if operand.is_decoded
    )
    return nanoseconds(config, _typical_sizes(gemm, device), loaded, device, decoded)


def least_nanoseconds(sizes: Sequence[int], dtype: DType, device: Capabilities) -> float:
    """Of the best tile, before there is a kernel: the operands are taken to be K-major."""
    operand = GemmOperand(Loader(TensorType(dtype, ()), (), _unused, lambda: None), _unused, True, 0)
    batch, m, n, k = sizes
    gemm = Gemm(batch, m, n, k, operand, operand, cast(Storer, None), _unused)
    return min(estimate(config, gemm, device) for config in configs(gemm, device))


def _unused(*_: object) -> NoReturn:
    raise AssertionError("an estimate emits no code")


def nanoseconds(
    config: GemmConfig, sizes: Sequence[int], loaded: int, device: Capabilities, decoded: int = 0
) -> float:
    """Less what every configuration takes, for a batch, M, N and K, with so many elements `loaded` along K.

    `decoded` is each step's `GemmConfig.decoding`. The coefficients were fitted on an H200, and are
    scaled by what was measured on the device.
    """
    batch, m, n, k = sizes
    groups = batch * math.ceil(m / config.block_m) * math.ceil(n / config.block_n)
    per_core, steps = math.ceil(groups / device.cores), math.ceil(k / config.block_k)
    along_m, along_n, along_k = config.workers
    area, edge = config.block_m * config.block_n, config.block_m + config.block_n
    threads, costs = config.threads(device), _COOPERATIVE_COSTS if config.matrix else _REGISTER_COSTS
    in_flight = edge * config.block_k * config.prefetch * config.shared_dtype.itemsize / 4
    registers = area * along_k + in_flight + 64 * threads
    waves = math.ceil(per_core / max(1, min(_REGISTERS_PER_CORE // registers, 4)))
    padded_k = steps * config.block_k
    fragment_reads = config.block_m * along_n + config.block_n * along_m
    work = padded_k * (area * costs.mma + fragment_reads * costs.shared_read + loaded * costs.store_shared)
    waiting = steps * (costs.step + costs.load_latency / config.prefetch) + costs.start
    traffic = groups * padded_k * edge / device.cores * costs.traffic
    epilogue = area * along_k * costs.epilogue * (_FROM_REGISTERS if config.from_registers else 1)
    computing = per_core * (work + epilogue + steps * (costs.barrier + decoded * _DECODING))
    return computing * device.slowness.arithmetic + waves * waiting + traffic * device.slowness.memory


def matrix_shapes(device: Capabilities, dtype: DType) -> list[MatrixShape]:
    """Those for operands of `dtype` whose sides are whole vec4s, largest first."""
    offered = {
        DType.FLOAT16: device.matrix_shapes,
        DType.BFLOAT16: device.matrix_shapes and device.bfloat16_shapes,
    }
    usable = [x for x in offered.get(dtype, ()) if x.m % 8 == x.n % 8 == x.k % 8 == 0]
    return sorted(usable, key=lambda x: -x.m * x.n * x.k)
