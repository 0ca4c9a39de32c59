"""A tile's results on their way out: through shared memory, where parts of the sum meet and become runs."""

import math
from collections.abc import Iterator
from functools import reduce

from pumice.ir import Index, Size
from pumice.ir.symbolic import content
from pumice.kernels.access import Run, lane, run_length
from pumice.kernels.matmul.problem import Problem
from pumice.kernels.matmul.workers import Worker
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.spirv import Format, Register, Shared, unpack

_UNROLLED_TURNS = 4
_FEW_TURNS = 2


class Results:
    """They leave in bands of as many strips as shared memory holds."""

    def __init__(
        self, k: TensorKernel, problem: Problem, worker: Worker, shared: Shared, corner: Index
    ) -> None:
        """`corner` is the tile's batch, first row and first column."""
        self.k, self.problem, self.worker, self.shared, self.tiling = (
            k,
            problem,
            worker,
            shared,
            worker.tiling,
        )
        self.batch, self.row, self.column = corner
        self.count = math.gcd(
            run_length(self.tiling.columns, problem.store.itemsize), content(problem.columns)
        )
        self.width = max(self.count, 4)
        strips = self.tiling.fragments[0]
        at_once = min(strips, shared.length // self.tiling.strip_quads)
        self.bands = [range(first, min(first + at_once, strips)) for first in range(0, strips, at_once)]

    def prefetch_if_few(self) -> None:
        """Before the sum: a small tile has the registers to spare, and its kernel is short enough to care."""
        if len(self.bands) == 1 and self._turns(self.bands[0]) <= _FEW_TURNS:
            self._prefetch(self.bands[0])

    def store(self) -> None:
        k, worker = self.k, self.worker
        strip = self.tiling.strip_rows * worker.result_pitch
        self._prefetch(self.bands[0])
        for number, band in enumerate(self.bands):
            k.barrier()
            for place, which in enumerate(band):
                worker.spill(self.shared, which, (worker.part * len(band) + place) * strip)
            k.barrier()
            for following in self.bands[number + 1 : number + 2]:
                self._prefetch(following)
            self._store_band(band)

    def _prefetch(self, band: range) -> None:
        if self.count == self.width and self._turns(band) <= _UNROLLED_TURNS:
            for turn in range(self._turns(band)):
                for _, index in self._runs(band, *self._share(band, turn)[1:]):
                    self.problem.store.prefetch(index)

    def _store_band(self, band: range) -> None:
        k = self.k
        for turn in k.each(self._turns(band), unroll=_UNROLLED_TURNS if self.count == self.width else 1):
            needed, line, position = self._share(band, turn)
            sums = self._sums(band, line, position)
            for number, (inside, index) in enumerate(self._runs(band, line, position)):
                with k.when(all_of(needed, inside)):
                    self.problem.store(index, sums[number * self.count : (number + 1) * self.count])

    def _turns(self, band: range) -> int:
        return -(-self._pieces(band) // self.k.threads)

    def _pieces(self, band: range) -> int:
        return len(band) * self.tiling.strip_rows * self.tiling.columns // self.width

    def _share(self, band: range, turn: Size) -> tuple[Condition, Size, Size]:
        """Whether this thread has a piece of the band in `turn`, and its line and position there."""
        k, across = self.k, self.tiling.columns // self.width
        wanted = turn * k.threads + k.bind(k.local_index, k.threads)
        number = k.clamp(wanted, self._pieces(band))
        return k.guard(wanted, self._pieces(band))[0], number // across, number % across * self.width

    def _runs(self, band: range, line: Size, position: Size) -> Iterator[tuple[Condition, Index]]:
        """A piece's runs. One that lies outside the result has a valid index all the same."""
        k, problem, count = self.k, self.problem, self.count
        row, runs = self.row + band.start * self.tiling.strip_rows + line, problem.columns // count
        for start in range(0, self.width, count):
            run = (self.column + position + start) // count
            index = problem.locate(
                self.batch, k.clamp(row, problem.rows), k.clamp(run, runs) * count + lane(count)
            )
            yield all_of(k.guard(row, problem.rows)[0], k.guard(run, runs)[0]), index

    def _sums(self, band: range, line: Size, position: Size) -> Run:
        parts = []
        for part in range(self.tiling.workers[2]):
            offset = (
                part * len(band) * self.tiling.strip_rows + line
            ) * self.worker.result_pitch + position // 4
            quads = [self.shared[self.k.integer(offset + quad)] for quad in range(self.width // 4)]
            parts.append(
                unpack(Format.FLOAT32, [word for quad in quads for word in quad.scalars()], self.width)
            )
        return [reduce(Register.__add__, column) for column in zip(*parts, strict=True)]
