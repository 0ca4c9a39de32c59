"""Chooses how to tile a matrix product, from its shape and the device's capabilities."""

import math
from collections.abc import Iterator
from itertools import product

from pumice.ir import DType, Value
from pumice.ir.symbolic import hint
from pumice.kernels.attention import Blocking
from pumice.kernels.gemm import Problem, Tiling
from pumice.spirv import Capabilities, MatrixShape


def tilings(problem: Problem, device: Capabilities) -> list[Tiling]:
    """Those that fit the device, the likeliest to be fastest first."""
    if device.software:
        return candidates(problem, device)[::-1]
    return sorted(candidates(problem, device), key=lambda tiling: estimate(tiling, problem, device))


def candidates(problem: Problem, device: Capabilities) -> list[Tiling]:
    if problem.dtype is DType.FLOAT16:
        for shape in _matrix_shapes(device):
            least = Tiling(shape.m, shape.n, shape.k, (1, 1, 1), shape)
            for choices in _cooperative(shape), [least]:
                if fitting := [tiling for tiling in choices if tiling.fits(problem, device)]:
                    return fitting
    return [tiling for tiling in _in_registers() if tiling.fits(problem, device)]


def _cooperative(shape: MatrixShape) -> Iterator[Tiling]:
    # Fragments of a worker (down, across, deep), then the grid of workers.
    layouts = [
        ((4, 2, 4), (2, 4, 1)),
        ((4, 4, 2), (2, 2, 1)),
        ((2, 2, 4), (4, 2, 1)),
        ((2, 2, 4), (2, 2, 1)),
        ((2, 2, 4), (2, 2, 2)),
        ((2, 2, 2), (2, 1, 4)),
        ((2, 2, 2), (1, 1, 8)),
        ((2, 2, 2), (1, 1, 4)),
        ((2, 2, 1), (2, 2, 1)),
    ]
    for (fragments, workers), prefetch in product(layouts, (2, 1)):
        rows, columns, inner = (
            a * b * c for a, b, c in zip(fragments, workers, (shape.m, shape.n, shape.k), strict=True)
        )
        yield Tiling(rows, columns, inner, workers, shape, prefetch)


def _in_registers() -> Iterator[Tiling]:
    yield Tiling(128, 128, 16, (16, 16, 1), None)
    yield Tiling(128, 64, 16, (16, 8, 1), None)
    yield Tiling(64, 64, 32, (16, 16, 1), None)
    yield Tiling(32, 32, 64, (8, 8, 4), None)
    yield Tiling(32, 32, 8, (8, 8, 1), None)


def estimate(tiling: Tiling, problem: Problem, device: Capabilities) -> float:
    rows, columns, inner = (max(hint(size), 1) for size in (problem.rows, problem.columns, problem.inner))
    groups = hint(problem.batch) * -(-rows // tiling.rows) * -(-columns // tiling.columns)
    steps = -(-inner // tiling.inner)
    waves = -(-groups // device.cores)
    work = tiling.inner * (
        tiling.rows * tiling.columns / (1024 if tiling.matrix else 100) + (tiling.rows + tiling.columns) / 24
    )
    return max(waves * steps * work, steps * (600 / tiling.prefetch + work)) + tiling.prefetch


def blockings(attention: Value, device: Capabilities) -> list[Blocking]:
    """Likewise for flash attention. Without any, attention is computed as products and a softmax."""
    query, _, value = attention.operands[:3]
    key_width, value_width, size = query.shape[-1], value.shape[-1], device.subgroup_size or 0
    if query.dtype is not DType.FLOAT16 or not (isinstance(key_width, int) and isinstance(value_width, int)):
        return []

    def fits(blocking: Blocking) -> bool:
        team = size // blocking.matrix.m
        in_registers = max(key_width, value_width) <= 16 * blocking.matrix.n
        in_shared = blocking.shared_quads(key_width, value_width) * 16 <= device.shared_bytes
        divides = team > 0 and blocking.keys % (8 * team) == 0
        return divides and in_registers and in_shared and blocking.subgroups * size <= device.max_threads

    shapes = [(4, 2), (1, 1)] if device.software else [(4, 4), (8, 2), (4, 2), (2, 4), (2, 8), (2, 2), (1, 1)]
    every = [
        Blocking(x, n, keys * math.lcm(x.n, x.k)) for x in _matrix_shapes(device)[:1] for n, keys in shapes
    ]
    return list(filter(fits, every))


def _matrix_shapes(device: Capabilities) -> list[MatrixShape]:
    """Those made of whole 16-byte quads, largest first."""
    usable = [x for x in device.matrix_shapes if x.m % 8 == x.n % 8 == x.k % 8 == 0]
    return sorted(usable, key=lambda x: -x.m * x.n * x.k)
