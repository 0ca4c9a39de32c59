"""A factor's tile on its way from device memory, through registers, into shared memory."""

import math
from collections.abc import Iterator
from functools import partial

from pumice.ir import DType, Index, Size
from pumice.ir.symbolic import content
from pumice.kernels.access import format_of, lane
from pumice.kernels.matmul.config import pitch
from pumice.kernels.matmul.problem import Factor
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.spirv import Register, Shared, pack, unpack, vector


class Tile:
    """It keeps the orientation it has in device memory, so that both sides move 16 bytes at a time."""

    def __init__(
        self, k: TensorKernel, factor: Factor, shape: tuple[int, int], extent: tuple[Size, Size], dtype: DType
    ) -> None:
        """`shape` is the tile's outer and inner size, and `extent` the factor's. It is shared as `dtype`."""
        self.k, self.factor, self.extent, self.dtype = k, factor, extent, dtype
        self.outer, self.along_inner, self.quad = shape[0], factor.along_inner, 16 // dtype.itemsize
        self.lines, width = shape if self.along_inner else shape[::-1]
        self.quads = width // self.quad
        self.pitch = pitch(self.quads)
        self.format = format_of(factor.load.type.dtype)
        self.count = math.gcd(self.quad, content(factor.granule))
        self.zeros = [k.u32(0)] * (len(list(self._shares())) * self.format.words(self.quad))

    def offset(self, outer: Size, inner: Size) -> Size:
        """Where, in quads from the tile's start, the quad that begins with this element lies."""
        if not self.along_inner:
            return inner * self.pitch + outer // self.quad
        if self.dtype is DType.FLOAT32:
            # A thread owns four neighbouring lines. Dealing them out puts its neighbours' in other banks.
            outer = outer % 4 * (self.outer // 4) + outer // 4
        return outer * self.pitch + inner // self.quad

    def fetch(self, batch: Size, first_outer: Size, first_inner: Size) -> list[Register]:
        """This thread's share of the tile at that corner, as words. Nothing waits for them before `stash`."""
        words = []
        for _, outer, inner in self._shares():
            starts = range(0, self.quad, self.count)
            runs = [self._locate(batch, first_outer + outer, first_inner + inner, start) for start in starts]
            if self.count * self.format.size >= 4:
                for inside, index in runs:
                    zeros = self.zeros[: self.format.words(self.count)]
                    words += self.k.choose(inside, partial(self._load_words, index), zeros)
            else:
                zero = [self.k.constant(self.format.type, 0)]
                singles = [self.k.choose(ok, partial(self.factor.load, index, 1), zero) for ok, index in runs]
                words += pack(self.format, [single for (single,) in singles])
        return words

    def stash(self, words: list[Register], shared: Shared, start: Size) -> None:
        k, step = self.k, self.format.words(self.quad)
        for number, (needed, outer, inner) in enumerate(self._shares()):
            elements = unpack(self.format, words[number * step : (number + 1) * step], self.quad)
            with k.when(needed):
                quad = vector(pack(format_of(self.dtype), elements))
                shared[k.integer(start + self.offset(outer, inner))] = quad

    def _shares(self) -> Iterator[tuple[Condition, Size, Size]]:
        """The outer and inner position in the tile of each quad that this thread moves."""
        k, total = self.k, self.lines * self.quads
        thread = k.bind(k.local_index, k.threads)
        for first in range(0, total, k.threads):
            number = k.clamp(first + thread, total)
            line, position = number // self.quads, number % self.quads * self.quad
            needed = k.guard(first + thread, total)[0]
            yield (needed, line, position) if self.along_inner else (needed, position, line)

    def _locate(self, batch: Size, outer: Size, inner: Size, start: int) -> tuple[Condition, Index]:
        # Past the outer edge anything may be read, as those results are not stored. The sum must see zeros.
        k = self.k
        outer_run, inner_run = (1, self.count) if self.along_inner else (self.count, 1)
        outer, inner = (outer, inner + start) if self.along_inner else (outer + start, inner)
        outer = k.clamp(outer // outer_run, self.extent[0] // outer_run) * outer_run + lane(outer_run)
        in_sum, inner = k.guard(inner // inner_run, self.extent[1] // inner_run)
        present, index = self.factor.locate(batch, outer, inner * inner_run + lane(inner_run))
        return all_of(in_sum, present), index

    def _load_words(self, index: Index) -> list[Register]:
        return pack(self.format, self.factor.load(index, self.count))
