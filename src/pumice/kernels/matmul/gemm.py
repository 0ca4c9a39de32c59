"""One workgroup's tile of a matrix product: the pipelined loop over the sum."""

from pumice.ir import Size
from pumice.ir.indexing import unflatten
from pumice.ir.symbolic import at_most, ceil_div
from pumice.kernels.matmul.config import GemmConfig
from pumice.kernels.matmul.epilogue import Results
from pumice.kernels.matmul.problem import Problem
from pumice.kernels.matmul.tile import Tile
from pumice.kernels.matmul.workers import SubgroupWorker, ThreadWorker
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import VEC4, Shared


def tiled_product(k: TensorKernel, problem: Problem, tiling: GemmConfig) -> None:
    workgroup = _Workgroup(k, problem, tiling)
    results = Results(
        k, problem, workgroup.worker, workgroup.shared, (workgroup.batch, workgroup.row, workgroup.column)
    )
    results.prefetch_if_few()
    if tiling.overlapped and not at_most(workgroup.steps, 1):
        workgroup.accumulate_overlapped()
    else:
        workgroup.accumulate()
    results.store()


class _Workgroup:
    def __init__(self, k: TensorKernel, problem: Problem, tiling: GemmConfig) -> None:
        self.k, self.problem, self.tiling = k, problem, tiling
        grid = (problem.batch, ceil_div(problem.rows, tiling.rows), ceil_div(problem.columns, tiling.columns))
        cooperative = tiling.matrix is not None
        group, self.thread = k.launch(grid[0] * grid[1] * grid[2], tiling.threads(k.device), cooperative)
        self.worker = SubgroupWorker(k, tiling) if cooperative else ThreadWorker(k, tiling)
        self.batch, down, across = unflatten(group, grid)
        self.row, self.column = down * tiling.rows, across * tiling.columns
        self.shared = Shared(k, VEC4, tiling.shared_quads(problem))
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
        for step in k.each(self.steps, unroll=0):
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
