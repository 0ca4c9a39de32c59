"""GEMM epilogue for cooperative matrices whose layout is known: each lane stores what it holds.

B's columns may come in any order, so they are renumbered until a lane's results lie together in memory.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from pumice.ir import Index, Size
from pumice.ir.symbolic import content
from pumice.kernels.fragments import corner
from pumice.kernels.matmul.problem import Gemm
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.kernels.vectors import element, widest_vector
from pumice.spirv import FragmentLayout, Handle, Matrices

_FEW_RESULTS = 16
"""Of one lane."""


def renumbering(layout: FragmentLayout, fragments: int) -> dict[int, int]:
    """Where each bit of a column in so many fragments goes in memory. A lane's own bits go lowest."""
    own, others = ([x for _, x in bits if x] for bits in (layout.component_bits, layout.lane_bits))
    width = 1 << len(own) + len(others)
    own = sorted(own) + [width << bit for bit in range(fragments.bit_length() - 1)]
    return {bit: 1 << place for place, bit in enumerate(own + sorted(others))}


def renumbered(numbering: Mapping[int, int], column: Size) -> Size:
    return sum(column // bit % 2 * to for bit, to in numbering.items())


def holds_no_copies(accumulator: FragmentLayout) -> bool:
    return all(map(any, accumulator.lane_bits))


class RegisterEpilogue:
    """Fragments come in groups of neighbours along N, of which a lane holds one access in each row."""

    def __init__(self, k: TensorKernel, gemm: Gemm, layout: FragmentLayout, along_n: int) -> None:
        """A subgroup has so many fragments `along_n`."""
        self._k, self._gemm, self._layout, own = k, gemm, layout, len(layout.columns)
        widest = widest_vector(along_n * own, gemm.store.itemsize)
        self.group = max(widest // own, 1)
        self._count = math.gcd(widest, content(gemm.n))
        self._numbering = renumbering(layout, self.group)

    def column_of(self, line: Size) -> Size:
        """Which of B's columns must stand at `line` of its tile."""
        k, width = self._k, 1 << len(self._numbering)
        return line // width * width + k.bind(k.integer(renumbered(self._numbering, line % width)), width)

    def prefetch_if_few(self, batch: Size, rows: Index, columns: Index) -> None:
        """Loads the bias and residual before the K loop, to hide their latency. Needs spare registers."""
        if len(rows) * len(columns) * len(self._layout.positions) <= _FEW_RESULTS:
            self._prefetch(batch, rows, columns)

    def _prefetch(self, batch: Size, rows: Index, columns: Index) -> None:
        for first_row, row, first_column in product(rows, self._layout.rows, columns[:: self.group]):
            for _, _, index in self._vectors(batch, first_row + row, first_column):
                self._gemm.store.prefetch(index)

    def store(
        self, matrices: Matrices, acc: Sequence[Sequence[Handle]], batch: Size, rows: Index, columns: Index
    ) -> None:
        """The accumulators begin at `rows` and `columns` of the result."""
        layout, store = self._layout, self._gemm.store
        self._prefetch(batch, rows, columns)
        for first_row, line in zip(rows, acc, strict=True):
            held = [matrices.elements(x, layout.positions) for x in line]
            for row, first in product(layout.rows, range(0, len(line), self.group)):
                results = [x[row, at] for x in held[first : first + self.group] for at in layout.columns]
                for at, inside, index in self._vectors(batch, first_row + row, columns[first]):
                    with self._k.when(inside):
                        store(index, results[at : at + self._count])

    def _vectors(self, batch: Size, row: Size, column: Size) -> Iterator[tuple[int, Condition, Index]]:
        """A lane's in one row of a group. One outside has a clamped index, and a false condition."""
        k, gemm, count = self._k, self._gemm, self._count
        down, across = corner(self._layout, k.bind(k.local_index, k.threads) % (k.subgroup_size or 1))
        row, column, vectors = row + down, column + renumbered(self._numbering, across), gemm.n // count
        for at in range(0, self.group * len(self._layout.columns), count):
            vector = (column + at) // count
            index = gemm.locate(
                batch, k.clamp(row, gemm.m), k.clamp(vector, vectors) * count + element(count)
            )
            yield at, all_of(k.guard(row, gemm.m)[0], k.guard(vector, vectors)[0]), index
