"""Moves an operand's tile from device memory, through registers, into shared memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import cast

from pumice.ir import DType, Index, Size
from pumice.ir.symbolic import content
from pumice.kernels.matmul.config import pitch
from pumice.kernels.matmul.problem import GemmOperand
from pumice.kernels.operands import Quantized
from pumice.kernels.quant import halves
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
        reorder: Callable[[Size], Size] | None = None,
        run: int | None = None,
    ) -> None:
        """`extent` is the operand's outer and inner size. The tile is kept as `dtype`.

        A K-major tile may `reorder` its lines: that says which of the operand's each one holds. Its threads
        may each move a `run` of elements that is several vec4s long.
        """
        super().__init__(shape, operand.k_major, dtype, for_matrices)
        self.k, self.operand, self.extent, self._reorder = k, operand, extent, reorder or (lambda line: line)
        self.format = format_of(operand.load.type.dtype)
        self.run = run or self.per_vec4
        self.count = math.gcd(self.run, content(operand.contiguous))
        self.zeros = [k.u32(0)] * (len(list(self._shares())) * self.format.words(self.run))

    def load_global(self, batch: Size, first_outer: Size, first_inner: Size) -> list[Register]:
        """Issues this thread's loads of the tile at that corner. They are first needed in `store_shared`."""
        words = []
        for vectors in self._vectors(batch, first_outer, first_inner):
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

    def start_loads(self, batch: Size, first_outer: Size, first_inner: Size) -> None:
        """Of the quantised blocks that a later `load_global` will decode."""
        source = cast(Quantized, self.operand.load.source)
        for inside, index in chain(*self._vectors(batch, first_outer, first_inner)):
            if inside is None:
                halves.start_loads(self.k, source, index)

    def _vectors(
        self, batch: Size, first_outer: Size, first_inner: Size
    ) -> Iterator[list[tuple[Condition, Index]]]:
        """Those of each run."""
        for _, outer, inner in self._shares():
            corner = first_outer + self._reorder(outer), first_inner + inner
            yield [self._locate(batch, *corner, start) for start in range(0, self.run, self.count)]

    def store_shared(self, words: list[Register], shared: Shared, start: Size) -> None:
        for (needed, outer, inner), elements in zip(self._shares(), self._runs(words), strict=True):
            with self.k.when(needed):
                for at in range(0, self.run, self.per_vec4):
                    self._store(
                        shared, start + self.offset(outer, inner + at), elements[at:][: self.per_vec4]
                    )

    def _runs(self, words: list[Register]) -> list[list[Register]]:
        step = self.format.words(self.run)
        return [unpack(self.format, words[at : at + step], self.run) for at in range(0, len(words), step)]

    def _store(self, shared: Shared, place: Size, elements: Sequence[Register]) -> None:
        shared[self.k.integer(place)] = composite(pack(format_of(self.dtype), elements))

    def _shares(self) -> Iterator[tuple[Condition, Size, Size]]:
        """The outer and inner position in the tile of each run that this thread moves."""
        for needed, line, position in self._along_lines(self.lines, self.vec4s * self.per_vec4):
            yield (needed, line, position) if self.k_major else (needed, position, line)

    def _along_lines(self, lines: int, width: int) -> Iterator[tuple[Condition, Size, Size]]:
        k, runs = self.k, width // self.run
        thread, total = k.bind(k.local_index, k.threads), lines * runs
        for first in range(0, total, k.threads):
            number = k.clamp(first + thread, total)
            yield k.guard(first + thread, total)[0], number // runs, number % runs * self.run

    def _locate(self, batch: Size, outer: Size, inner: Size, start: int) -> tuple[Condition, Index]:
        # Past the outer edge anything may be read, as those results are not stored. K needs zeros.
        k, k_major = self.k, self.operand.k_major
        outer_width, inner_width = (1, self.count) if k_major else (self.count, 1)
        outer, inner = (outer, inner + start) if k_major else (outer + start, inner)
        outer = k.clamp(outer // outer_width, self.extent[0] // outer_width) * outer_width + element(
            outer_width
        )
        in_k, inner = k.guard(inner // inner_width, self.extent[1] // inner_width)
        present, index = self.operand.locate(k, batch, outer, inner * inner_width + element(inner_width))
        return all_of(in_k, present), index

    def _load_words(self, index: Index) -> list[Register]:
        return pack(self.format, self.operand.load(index, self.count))


class TransposedTile(Tile):
    """A K-major operand, kept with K slowest as float32. Each thread turns blocks of 4 by 4."""

    def __init__(
        self,
        k: TensorKernel,
        operand: GemmOperand,
        shape: tuple[int, int],
        extent: tuple[Size, Size],
        run: int | None = None,
    ) -> None:
        super().__init__(k, replace(operand, k_major=False), shape, extent, DType.FLOAT32, False, None, run)
        self.operand = operand

    def offset(self, outer: Size, inner: Size) -> Size:
        """A thread stores to four neighbouring lines. Interleaving them avoids bank conflicts."""
        return super().offset(outer, inner % 4 * (self.lines // 4) + inner // 4)

    def store_shared(self, words: list[Register], shared: Shared, start: Size) -> None:
        shares, runs = list(self._shares()), self._runs(words)
        for first in range(0, len(runs), 4):
            _, outer, inner = shares[first]
            for at, turned in enumerate(zip(*runs[first : first + 4], strict=True)):
                self._store(shared, start + self.offset(outer, inner + at), turned)

    def _shares(self) -> Iterator[tuple[Condition, Size, Size]]:
        k, along_k = self.k, self.lines // 4
        thread = k.bind(k.local_index, k.threads)
        for first, row in product(range(0, along_k * self.vec4s, k.threads), range(4)):
            yield None, (first + thread) // along_k * 4 + row, (first + thread) % along_k * 4


class TransposedRuns(TransposedTile):
    """The same for quantised weights. A thread decodes runs of one column, and stores them word by word."""

    def store_shared(self, words: list[Register], shared: Shared, start: Size) -> None:
        k = self.k
        for (needed, outer, inner), run in zip(self._shares(), self._runs(words), strict=True):
            with k.when(needed):
                for at, word in enumerate(pack(format_of(self.dtype), run)):
                    shared.set_word(
                        k.integer(start + self.offset(outer, inner + at)), k.integer(outer % 4), word
                    )

    def _shares(self) -> Iterator[tuple[Condition, Size, Size]]:
        return self._along_lines(self.outer, self.lines)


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
