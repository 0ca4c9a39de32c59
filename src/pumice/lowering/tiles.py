"""Chooses how to tile a matrix product, from its shape and the device's capabilities."""

from collections.abc import Iterator
from itertools import product

from pumice.ir import DType
from pumice.ir.symbolic import hint
from pumice.kernels.gemm import Problem, Tiling
from pumice.spirv import Capabilities, MatrixShape


def choose_tiling(problem: Problem, device: Capabilities) -> Tiling:
    if device.software:
        return candidates(problem, device)[-1]
    return min(candidates(problem, device), key=lambda tiling: estimate(tiling, problem, device))


def candidates(problem: Problem, device: Capabilities) -> list[Tiling]:
    shapes = [x for x in device.matrix_shapes if x.m % 8 == x.n % 8 == x.k % 8 == 0]  # whole 16-byte quads
    if problem.dtype is DType.FLOAT16:
        for shape in sorted(shapes, key=lambda x: -x.m * x.n * x.k):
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
