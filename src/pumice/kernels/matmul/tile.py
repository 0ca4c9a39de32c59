"""Moves an operand's tile from device memory, through registers, into shared memory."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from pumice.ir import DType, Index, Size
from pumice.ir.symbolic import content
from pumice.kernels.matmul.config import pitch
from pumice.kernels.matmul.problem import GemmOperand
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.kernels.vectors import element, format_of
from pumice.spirv import Register, Shared, composite, pack, unpack


class TileLayout:
    """Where a tile's elements lie in shared memory."""

    def __init__(self, shape: tuple[int, int], k_major: bool, dtype: DType, for_matrices: bool) -> None:
        """`shape` is its outer and inner size. Unless it is `for_matrices`, single threads read it."""
        self._is_interleaved = not for_matrices
        self.outer, self.k_major, self.dtype, self.per_vec4 = shape[0], k_major, dtype, 16 // dtype.itemsize
        self.lines, width = shape if k_major else shape[::-1]
        self.vec4s = width // self.per_vec4
        self.pitch = pitch(self.vec4s)

    @property
    def length(self) -> int:
        return self.lines * self.pitch

    def offset(self, outer: Size, inner: Size) -> Size:
        """The offset in shared memory, in vec4s, of the vec4 that begins with this element."""
        if not self.k_major:
            return inner * self.pitch + outer // self.per_vec4
        if self._is_interleaved:
            # A thread owns four neighbouring lines. Interleaving them avoids bank conflicts.
            outer = outer % 4 * (self.outer // 4) + outer // 4
        return outer * self.pitch + inner // self.per_vec4


class Tile(TileLayout):
    """A tile keeps its operand's orientation, so that global loads and shared stores both move 16 bytes."""

    def __init__(
        self,
        k: TensorKernel,
        operand: GemmOperand,
        shape: tuple[int, int],
        extent: tuple[Size, Size],
        dtype: DType,
        for_matrices: bool,
        reorder: Callable[[Size], Size] = lambda line: line,
    ) -> None:
        """`extent` is the operand's outer and inner size. The tile is kept as `dtype`.

        A K-major tile may `reorder` its lines: that says which of the operand's each one holds.
        """
        super().__init__(shape, operand.k_major, dtype, for_matrices)
        self.k, self.operand, self.extent, self._reorder = k, operand, extent, reorder
        self.format = format_of(operand.load.type.dtype)
        self.count = math.gcd(self.per_vec4, content(operand.contiguous))
        self.zeros = [k.u32(0)] * (len(list(self._shares())) * self.format.words(self.per_vec4))

    def load_global(self, batch: Size, first_outer: Size, first_inner: Size) -> list[Register]:
        """Issues this thread's loads of the tile at that corner. They are first needed in `store_shared`."""
        words = []
        for _, outer, inner in self._shares():
            starts = range(0, self.per_vec4, self.count)
            vectors = [
                self._locate(batch, first_outer + self._reorder(outer), first_inner + inner, start)
                for start in starts
            ]
            if self.count * self.format.size >= 4:
                for inside, index in vectors:
                    zeros = self.zeros[: self.format.words(self.count)]
                    words += self.k.choose(inside, partial(self._load_words, index), zeros)
            else:
                zero = [self.k.constant(self.format.type, 0)]
                singles = [
                    self.k.choose(ok, partial(self.operand.load, index, 1), zero) for ok, index in vectors
                ]
                words += pack(self.format, [single for (single,) in singles])
        return words

    def store_shared(self, words: list[Register], shared: Shared, start: Size) -> None:
        k, step = self.k, self.format.words(self.per_vec4)
        for number, (needed, outer, inner) in enumerate(self._shares()):
            elements = unpack(self.format, words[number * step : (number + 1) * step], self.per_vec4)
            with k.when(needed):
                vec4 = composite(pack(format_of(self.dtype), elements))
                shared[k.integer(start + self.offset(outer, inner))] = vec4

    def _shares(self) -> Iterator[tuple[Condition, Size, Size]]:
        """The outer and inner position in the tile of each vec4 that this thread moves."""
        k, total = self.k, self.lines * self.vec4s
        thread = k.bind(k.local_index, k.threads)
        for first in range(0, total, k.threads):
            number = k.clamp(first + thread, total)
            line, position = number // self.vec4s, number % self.vec4s * self.per_vec4
            needed = k.guard(first + thread, total)[0]
            yield (needed, line, position) if self.k_major else (needed, position, line)

    def _locate(self, batch: Size, outer: Size, inner: Size, start: int) -> tuple[Condition, Index]:
        # Past the outer edge anything may be read, as those results are not stored. K needs zeros.
        k = self.k
        outer_width, inner_width = (1, self.count) if self.k_major else (self.count, 1)
        outer, inner = (outer, inner + start) if self.k_major else (outer + start, inner)
        outer = k.clamp(outer // outer_width, self.extent[0] // outer_width) * outer_width + element(
            outer_width
        )
        in_k, inner = k.guard(inner // inner_width, self.extent[1] // inner_width)
        present, index = self.operand.locate(k, batch, outer, inner * inner_width + element(inner_width))
        return all_of(in_k, present), index

    def _load_words(self, index: Index) -> list[Register]:
        return pack(self.format, self.operand.load(index, self.count))


class PrefetchedTile:
    """A thread's share of a tile, which waits in registers between its load and its store."""

    def __init__(self, tile: Tile) -> None:
        self.tile, self._words = tile, [tile.k.variable(zero) for zero in tile.zeros]

    def load_global(self, batch: Size, first_outer: Size, first_inner: Size) -> None:
        loaded = self.tile.load_global(batch, first_outer, first_inner)
        for variable, word in zip(self._words, loaded, strict=True):
            variable.set(word)

    def store_shared(self, shared: Shared, start: Size) -> None:
        self.tile.store_shared([variable.get() for variable in self._words], shared, start)
