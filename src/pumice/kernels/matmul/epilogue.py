"""GEMM epilogue. Accumulators leave through shared memory: a cooperative matrix hides its element order."""

import math
from collections.abc import Iterator
from functools import reduce

from pumice.ir import Index, Size
from pumice.ir.symbolic import content
from pumice.kernels.matmul.problem import Gemm
from pumice.kernels.matmul.workers import Worker
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.kernels.vectors import Vector, element, widest_vector
from pumice.spirv import Format, Register, Shared, unpack

_UNROLLED_ITERATIONS = 4
_FEW_ITERATIONS = 2


class Epilogue:
    """Stages the accumulators and adds up split-K's parts, in several bands if the tile does not fit."""

    def __init__(self, k: TensorKernel, gemm: Gemm, worker: Worker, shared: Shared, corner: Index) -> None:
        """`corner` is the tile's batch, first row and first column."""
        self.k, self.gemm, self.worker, self.shared = k, gemm, worker, shared
        self.config = worker.config
        self.batch, self.row, self.column = corner
        self.count = math.gcd(widest_vector(self.config.block_n, gemm.store.itemsize), content(gemm.n))
        self.width = max(self.count, 4)
        strips = self.config.fragments[0]
        at_once = min(strips, shared.length // self.config.strip_vec4s)
        self.bands = [range(first, min(first + at_once, strips)) for first in range(0, strips, at_once)]

    def prefetch_if_few(self) -> None:
        """Loads the bias and residual before the K loop, to hide their latency. Needs spare registers."""
        if len(self.bands) == 1 and self._trip_count(self.bands[0]) <= _FEW_ITERATIONS:
            self._prefetch(self.bands[0])

    def store(self) -> None:
        k, worker = self.k, self.worker
        strip = self.config.strip_rows * worker.result_pitch
        self._prefetch(self.bands[0])
        for number, band in enumerate(self.bands):
            k.barrier()
            for place, which in enumerate(band):
                worker.store_accumulators(self.shared, which, (worker.k_slice * len(band) + place) * strip)
            k.barrier()
            for following in self.bands[number + 1 : number + 2]:
                self._prefetch(following)
            self._store_band(band)

    def _prefetch(self, band: range) -> None:
        if self.count == self.width and self._trip_count(band) <= _UNROLLED_ITERATIONS:
            for iteration in range(self._trip_count(band)):
                for _, index in self._vectors(band, *self._share(band, iteration)[1:]):
                    self.gemm.store.prefetch(index)

    def _store_band(self, band: range) -> None:
        k = self.k
        for iteration in k.each(
            self._trip_count(band), unroll=_UNROLLED_ITERATIONS if self.count == self.width else 1
        ):
            needed, line, position = self._share(band, iteration)
            acc = self._reduce_split_k(band, line, position)
            for number, (inside, index) in enumerate(self._vectors(band, line, position)):
                with k.when(all_of(needed, inside)):
                    self.gemm.store(index, acc[number * self.count : (number + 1) * self.count])

    def _trip_count(self, band: range) -> int:
        return -(-self._pieces(band) // self.k.threads)

    def _pieces(self, band: range) -> int:
        return len(band) * self.config.strip_rows * self.config.block_n // self.width

    def _share(self, band: range, iteration: Size) -> tuple[Condition, Size, Size]:
        """Whether this thread has a piece of the band in `iteration`, and its line and position there."""
        k, along_n = self.k, self.config.block_n // self.width
        wanted = iteration * k.threads + k.bind(k.local_index, k.threads)
        number = k.clamp(wanted, self._pieces(band))
        return k.guard(wanted, self._pieces(band))[0], number // along_n, number % along_n * self.width

    def _vectors(self, band: range, line: Size, position: Size) -> Iterator[tuple[Condition, Index]]:
        """A piece's vectors. One outside the result has a clamped index, and a false condition."""
        k, gemm, count = self.k, self.gemm, self.count
        row, vectors = self.row + band.start * self.config.strip_rows + line, gemm.n // count
        for start in range(0, self.width, count):
            vector = (self.column + position + start) // count
            index = gemm.locate(
                self.batch, k.clamp(row, gemm.m), k.clamp(vector, vectors) * count + element(count)
            )
            yield all_of(k.guard(row, gemm.m)[0], k.guard(vector, vectors)[0]), index

    def _reduce_split_k(self, band: range, line: Size, position: Size) -> Vector:
        parts = []
        for part in range(self.config.workers[2]):
            offset = (
                part * len(band) * self.config.strip_rows + line
            ) * self.worker.result_pitch + position // 4
            vec4s = [self.shared[self.k.integer(offset + vec4)] for vec4 in range(self.width // 4)]
            parts.append(
                unpack(Format.FLOAT32, [word for vec4 in vec4s for word in vec4.scalars()], self.width)
            )
        return [reduce(Register.__add__, column) for column in zip(*parts, strict=True)]
