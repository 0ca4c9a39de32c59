"""Chooses how to tile a matrix product, from its shape and the device's capabilities."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pumice.ir import DType, Value, ops
from pumice.ir.symbolic import hint
from pumice.kernels.attention.decode import MOST_WIDTH
from pumice.kernels.attention.flash import AttentionConfig
from pumice.kernels.matmul.config import GemmConfig
from pumice.kernels.matmul.problem import Problem
from pumice.spirv import Capabilities, MatrixShape

# A subgroup's fragments (down, across, deep), the grid of subgroups, prefetch (0 overlaps) and buffers.
# Sides that are no power of two let the tiles fill the cores evenly. The last of each list is the least code.
_COOPERATIVE = [
    ((3, 3, 4), (4, 3, 1), 0, 1),
    ((3, 3, 4), (3, 4, 1), 0, 1),
    ((4, 3, 4), (2, 4, 1), 0, 1),
    ((3, 4, 4), (4, 2, 1), 0, 1),
    ((4, 2, 4), (2, 4, 1), 0, 1),
    ((4, 2, 4), (4, 2, 1), 0, 1),
    ((2, 3, 4), (4, 2, 1), 0, 1),
    ((2, 2, 4), (4, 2, 1), 1, 1),
    ((2, 2, 4), (2, 2, 1), 1, 1),
    ((3, 2, 4), (2, 2, 2), 0, 1),
    ((2, 3, 4), (2, 2, 2), 0, 1),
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
    product: float
    shared_read: float
    stash: float
    result: float
    step: float
    load_latency: float
    start: float
    traffic: float
    barrier: float


_COOPERATIVE_COSTS = _Costs(0.000212, 0.0031, 0.0126, 0.137, 80, 207, 228, 0.0094, 13.5)
_REGISTER_COSTS = _Costs(0.0018, 0.0046, 0, 0.17, 0, 707, 0, 0.00027, 233)
_REGISTERS_PER_CORE = 1 << 16


def tilings(problem: Problem, device: Capabilities) -> list[GemmConfig]:
    """Those that fit the device, the likeliest to be fastest first."""
    if device.software:
        return candidates(problem, device)[::-1]
    return sorted(candidates(problem, device), key=lambda tiling: estimate(tiling, problem, device))


def candidates(problem: Problem, device: Capabilities) -> list[GemmConfig]:
    if problem.dtype is DType.FLOAT16:
        for shape in _matrix_shapes(device):
            least = GemmConfig(shape.m, shape.n, shape.k, (1, 1, 1), shape)
            for choices in _cooperative(shape), [least]:
                if fitting := [tiling for tiling in choices if tiling.fits(problem, device)]:
                    return fitting
    in_registers = _IN_REGISTERS if device.matrix_shapes else map(_lean, _IN_REGISTERS)
    return [tiling for tiling in in_registers if tiling.fits(problem, device)]


def _lean(tiling: GemmConfig) -> GemmConfig:
    """The same tile for threads with only 128 registers, which 8 by 8 sums and their operands exceed.

    Vulkan does not say how many there are. Only a device with cooperative matrices is taken to have more.
    """
    down, across, deep = tiling.workers
    return replace(tiling, workers=(down, 2 * across, deep)) if tiling.fragments[:2] == (2, 2) else tiling


def _cooperative(shape: MatrixShape) -> Iterator[GemmConfig]:
    for fragments, workers, prefetch, buffers in _COOPERATIVE:
        rows, columns, inner = (
            a * b * c for a, b, c in zip(fragments, workers, (shape.m, shape.n, shape.k), strict=True)
        )
        yield GemmConfig(
            rows, columns, inner, workers, shape, max(prefetch, 1), buffers, overlapped=prefetch == 0
        )


def estimate(tiling: GemmConfig, problem: Problem, device: Capabilities) -> float:
    """Nanoseconds, less what every tiling takes. The weights were fitted on an H200; `tune=True` measures."""
    rows, columns, inner = (max(hint(size), 1) for size in (problem.rows, problem.columns, problem.inner))
    groups = hint(problem.batch) * math.ceil(rows / tiling.rows) * math.ceil(columns / tiling.columns)
    per_core, steps = math.ceil(groups / device.cores), math.ceil(inner / tiling.inner)
    (down, across, deep), area, edge = (
        tiling.workers,
        tiling.rows * tiling.columns,
        tiling.rows + tiling.columns,
    )
    threads, costs = tiling.threads(device), _COOPERATIVE_COSTS if tiling.matrix else _REGISTER_COSTS
    in_flight = edge * tiling.inner * tiling.prefetch * tiling.shared_dtype.itemsize / 4
    registers = area * deep + in_flight + 64 * threads
    rounds = math.ceil(per_core / max(1, min(_REGISTERS_PER_CORE // registers, 4)))
    depth = steps * tiling.inner
    fragment_reads = tiling.rows * across + tiling.columns * down
    # A tile whose lines end within a 128-byte cache line fetches the rest of that too.
    line = 128 // problem.dtype.itemsize
    sides = (problem.left, tiling.rows), (problem.right, tiling.columns)
    fetched = sum(size if factor.along_inner else math.ceil(size / line) * line for factor, size in sides)
    work = depth * (area * costs.product + fragment_reads * costs.shared_read + fetched * costs.stash)
    waiting = steps * (costs.step + costs.load_latency / tiling.prefetch) + costs.start
    traffic = groups * depth * edge / device.cores * costs.traffic
    return per_core * (work + area * deep * costs.result + steps * costs.barrier) + rounds * waiting + traffic


def blockings(attention: Value, device: Capabilities) -> list[AttentionConfig]:
    """Likewise for flash attention. Without any, attention goes by rows, or as products and a softmax."""
    query, _, value = attention.operands[:3]
    key_width, value_width, size = query.shape[-1], value.shape[-1], device.subgroup_size or 0
    if query.dtype is not DType.FLOAT16 or not (isinstance(key_width, int) and isinstance(value_width, int)):
        return []
    if query.shape[-2] == 1 and suits_rows(attention):
        return []

    def fits(blocking: AttentionConfig) -> bool:
        team = size // blocking.matrix.m
        in_registers = max(key_width, value_width) <= 16 * blocking.matrix.n
        in_shared = blocking.shared_quads(key_width, value_width) * 16 <= device.shared_bytes
        divides = team > 0 and blocking.keys % (8 * team) == 0
        return divides and in_registers and in_shared and blocking.subgroups * size <= device.max_threads

    shapes = [(4, 2), (1, 1)] if device.software else [(4, 2), (2, 2), (4, 4), (8, 2), (2, 4), (1, 2), (1, 1)]
    if hint(query.numel // key_width) < 128 * device.cores and not device.software:
        shapes[:2] = shapes[1::-1]  # few queries: smaller workgroups reach more cores
    every = [
        AttentionConfig(x, n, keys * math.lcm(x.n, x.k))
        for x in _matrix_shapes(device)[:1]
        for n, keys in shapes
    ]
    return list(filter(fits, every))


def suits_rows(attention: Value) -> bool:
    """Whether to go query by query: there is only one, or products would read the empty part of a cache."""
    query, _, value = attention.operands[:3]
    assert isinstance(attention.op, ops.Attention)
    is_narrow = all(isinstance(x.shape[-1], int) and x.shape[-1] <= MOST_WIDTH for x in (query, value))
    return (
        is_narrow
        and query.dtype.arithmetic is DType.FLOAT32
        and (attention.op.shifted or query.shape[-2] == 1)
    )


def _matrix_shapes(device: Capabilities) -> list[MatrixShape]:
    """Those made of whole 16-byte quads, largest first."""
    usable = [x for x in device.matrix_shapes if x.m % 8 == x.n % 8 == x.k % 8 == 0]
    return sorted(usable, key=lambda x: -x.m * x.n * x.k)
