"""One workgroup's tile of a matrix product: the pipelined loop over the sum, then the results' way out."""

import math
from functools import reduce

from pumice.ir import Size
from pumice.ir.indexing import unflatten
from pumice.ir.symbolic import at_most, ceil_div, content
from pumice.kernels.access import Run, lane, run_length
from pumice.kernels.gemm.problem import Problem
from pumice.kernels.gemm.tile import Tile
from pumice.kernels.gemm.tiling import Tiling
from pumice.kernels.gemm.workers import SubgroupWorker, ThreadWorker
from pumice.kernels.tensor_kernel import TensorKernel, all_of
from pumice.spirv import QUAD, Format, Shared, Value, unpack


def tiled_product(k: TensorKernel, problem: Problem, tiling: Tiling) -> None:
    workgroup = _Workgroup(k, problem, tiling)
    if tiling.overlapped and not at_most(workgroup.steps, 1):
        workgroup.accumulate_overlapped()
    else:
        workgroup.accumulate()
    workgroup.store_results()


class _Workgroup:
    def __init__(self, k: TensorKernel, problem: Problem, tiling: Tiling) -> None:
        self.k, self.problem, self.tiling = k, problem, tiling
        grid = (problem.batch, ceil_div(problem.rows, tiling.rows), ceil_div(problem.columns, tiling.columns))
        cooperative = tiling.matrix is not None
        group, self.thread = k.launch(grid[0] * grid[1] * grid[2], tiling.threads(k.device), cooperative)
        self.worker = SubgroupWorker(k, tiling) if cooperative else ThreadWorker(k, tiling)
        self.batch, down, across = unflatten(group, grid)
        self.row, self.column = down * tiling.rows, across * tiling.columns
        self.shared = Shared(k, QUAD, tiling.shared_quads(problem))
        self.tiles = [
            Tile(
                k,
                problem.left,
                (tiling.rows, tiling.inner),
                (problem.rows, problem.inner),
                tiling.shared_dtype,
            ),
            Tile(
                k,
                problem.right,
                (tiling.columns, tiling.inner),
                (problem.columns, problem.inner),
                tiling.shared_dtype,
            ),
        ]

        self.steps = ceil_div(problem.inner, tiling.inner)
        # Each step's loads are issued `prefetch` steps early, and wait in these registers.
        self.held = [
            [[k.variable(x) for x in tile.zeros] for tile in self.tiles] for _ in range(tiling.prefetch)
        ]
        for slot in range(tiling.prefetch):
            self._fetch(slot, slot)

    def accumulate(self) -> None:
        k, depth = self.k, self.tiling.prefetch
        for turn in k.each(ceil_div(self.steps, depth), unroll=1):
            for slot in range(depth):
                step = turn * depth + slot
                with k.when(k.guard(step, self.steps)[0]):
                    self._stash(slot, step)
                    k.barrier()
                    self._fetch(slot, step + depth)
                    self.worker.multiply(*self._tiles_of(step))

    def accumulate_overlapped(self) -> None:
        """Each step fetches the next tiles first, and stashes them while its last products are under way."""
        k, worker = self.k, self.worker
        assert isinstance(worker, SubgroupWorker) and self.tiling.prefetch == 1
        self._stash(0, 0)
        k.barrier()
        with k.over(self.steps) as step:
            self._fetch(0, k.clamp(step + 1, self.steps))
            fragments = worker.load(*self._tiles_of(step), worker.depths[0])
            for depth in worker.depths[1:]:
                fragments, earlier = worker.load(*self._tiles_of(step), depth), fragments
                worker.add_products(earlier)
            self._stash(0, step + 1)
            worker.add_products(fragments)
            k.barrier()

    def _fetch(self, slot: int, wanted: Size) -> None:
        if at_most(self.steps, wanted):
            return
        exists, step = self.k.guard(wanted, self.steps)
        with self.k.when(exists):
            for tile, first, variables in zip(
                self.tiles, (self.row, self.column), self.held[slot], strict=True
            ):
                words = tile.fetch(self.batch, first, step * self.tiling.inner)
                for variable, word in zip(variables, words, strict=True):
                    variable.set(word)

    def _stash(self, slot: int, step: Size) -> None:
        if self.tiling.buffers == 1:
            self.k.barrier()
        _, left, left_start, right, right_start = self._tiles_of(step)
        for tile, start, variables in zip(
            (left, right), (left_start, right_start), self.held[slot], strict=True
        ):
            tile.stash([variable.get() for variable in variables], self.shared, start)

    def _tiles_of(self, step: Size) -> tuple[Shared, Tile, Size, Tile, Size]:
        """Both tiles, each with where it starts in shared memory during `step`."""
        first = step % self.tiling.buffers * self.tiling.operand_quads(self.problem)
        second = first + self.tiling.tile_quads(self.tiling.rows, self.problem.left.along_inner)
        return self.shared, self.tiles[0], first, self.tiles[1], second

    def store_results(self) -> None:
        """Through shared memory, where parts of the sum meet and fragments turn into runs for the storer."""
        k, tiling, worker = self.k, self.tiling, self.worker
        strips = tiling.fragments[0]
        at_once = max(n for n in range(1, strips + 1) if n * tiling.strip_quads <= self.shared.length)
        strip = tiling.strip_rows * worker.result_pitch
        for first in range(0, strips, at_once):
            count = min(at_once, strips - first)
            k.barrier()
            for number in range(count):
                worker.spill(self.shared, first + number, (worker.part * count + number) * strip)
            k.barrier()
            self._store_rows(self.row + first * tiling.strip_rows, count * tiling.strip_rows)

    def _store_rows(self, first_row: Size, rows: int) -> None:
        k, problem = self.k, self.problem
        count = math.gcd(run_length(self.tiling.columns, problem.store.itemsize), content(problem.columns))
        width = max(count, 4)
        across = self.tiling.columns // width
        for turn in k.each(ceil_div(rows * across, k.threads), unroll=4 if count == width else 1):
            needed, number = k.guard(turn * k.threads + self.thread, rows * across)
            line, position = number // across, number % across * width
            in_rows, row = k.guard(first_row + line, problem.rows)
            with k.when(all_of(needed, in_rows)):
                sums = self._gather_sums(rows, line, position, width)
                for start in range(0, width, count):
                    inside, run = k.guard((self.column + position + start) // count, problem.columns // count)
                    with k.when(inside):
                        index = problem.locate(self.batch, row, run * count + lane(count))
                        problem.store(index, sums[start : start + count])

    def _gather_sums(self, rows: int, line: Size, position: Size, width: int) -> Run:
        parts = []
        for part in range(self.tiling.workers[2]):
            offset = (part * rows + line) * self.worker.result_pitch + position // 4
            quads = [self.shared[self.k.integer(offset + quad)] for quad in range(width // 4)]
            parts.append(unpack(Format.FLOAT32, [word for quad in quads for word in quad.scalars()], width))
        return [reduce(Value.__add__, column) for column in zip(*parts, strict=True)]
