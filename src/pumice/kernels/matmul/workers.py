"""The two ways to multiply tiles that lie in shared memory."""

from collections.abc import Iterator
from itertools import chain, product

from pumice.ir import Size
from pumice.ir.indexing import unflatten
from pumice.kernels.matmul.config import GemmConfig, pitch
from pumice.kernels.matmul.tile import TileLayout
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import (
    F32,
    Format,
    Handle,
    Matrices,
    Register,
    Shared,
    add_dot_product,
    composite,
    pack,
    unpack,
)


class Worker:
    """Owns a grid of fragments, interleaved with the other workers' so that strips are contiguous."""

    def __init__(self, k: TensorKernel, config: GemmConfig, number: Register, paired: int = 1) -> None:
        """Workers with consecutive numbers take `paired` rows of one column, before the next column."""
        self.k, self.config = k, config
        along_m, along_n, along_k = config.workers
        self.k_slice, pair, self.column, place = unflatten(
            k.bind(number, along_m * along_n * along_k), (along_k, along_m // paired, along_n, paired)
        )
        self.row = pair * paired + place
        fragment = config.fragment
        self.rows = [(i * along_m + self.row) * fragment.m for i in range(config.fragments[0])]
        self.columns = [(j * along_n + self.column) * fragment.n for j in range(config.fragments[1])]
        self.k_offsets = [(d * along_k + self.k_slice) * fragment.k for d in range(config.fragments[2])]
        self.result_pitch = pitch(config.block_n // 4)

    def multiply(self, shared: Shared, a: TileLayout, a_start: Size, b: TileLayout, b_start: Size) -> None:
        """Accumulates this worker's part of one K step."""
        raise NotImplementedError

    def store_accumulators(self, shared: Shared, strip: int, start: Size) -> None:
        """Write one row of fragments as float32, row-major, into the strip at `start`."""
        raise NotImplementedError

    def _result_offset(self, start: Size, row: int, column: Size) -> Register:
        line = self.row * self.config.fragment.m + row
        return self.k.integer(start + line * self.result_pitch + column // 4)


class SubgroupWorker(Worker):
    """Cooperative matrices: the tensor cores."""

    def __init__(self, k: TensorKernel, config: GemmConfig, group: int = 1) -> None:
        """So many of its fragments are neighbours along N."""
        super().__init__(k, config, k.subgroup_index)
        self.columns = [
            ((j // group * config.workers[1] + self.column) * group + j % group) * config.fragment.n
            for j in range(len(self.columns))
        ]
        self.matrices = Matrices(k, config.fragment)
        self.acc = [[k.variable(self.matrices.zeros()) for _ in self.columns] for _ in self.rows]

    def multiply(self, shared: Shared, a: TileLayout, a_start: Size, b: TileLayout, b_start: Size) -> None:
        for k_offset in self.k_offsets:
            self.multiply_accumulate(self.load(shared, a, a_start, b, b_start, k_offset))

    def load(
        self, shared: Shared, a: TileLayout, a_start: Size, b: TileLayout, b_start: Size, k_offset: Size
    ) -> list[Handle]:
        """The fragments of A at one offset along K, then those of B."""
        k, matrices = self.k, self.matrices
        a_offsets = [k.integer(a_start + a.offset(row, k_offset)) for row in self.rows]
        b_offsets = [k.integer(b_start + b.offset(column, k_offset)) for column in self.columns]
        return [
            *(matrices.load_a(shared, offset, a.pitch, a.k_major) for offset in a_offsets),
            *(matrices.load_b(shared, offset, b.pitch, not b.k_major) for offset in b_offsets),
        ]

    def multiply_accumulate(self, fragments: list[Handle]) -> None:
        for a, line in zip(fragments, self.acc, strict=False):
            for b, acc in zip(fragments[len(self.rows) :], line, strict=True):
                acc.set(self.matrices.multiply_add(a, b, acc.get()))

    def store_accumulators(self, shared: Shared, strip: int, start: Size) -> None:
        for acc, column in zip(self.acc[strip], self.columns, strict=True):
            self.matrices.store(acc.get(), shared, self._result_offset(start, 0, column), self.result_pitch)


class ThreadWorker(Worker):
    """Float32 multiply-adds on 4 by 4 fragments in registers."""

    PAIRED = 2
    """NVIDIA's shared memory serves a 16-byte read in half the time where neighbours share its address."""

    def __init__(self, k: TensorKernel, config: GemmConfig) -> None:
        super().__init__(k, config, k.local_index, self.PAIRED)
        rows, columns = 4 * len(self.rows), 4 * len(self.columns)
        self.acc = [[k.variable(k.constant(F32, 0)) for _ in range(columns)] for _ in range(rows)]

    def multiply(self, shared: Shared, a: TileLayout, a_start: Size, b: TileLayout, b_start: Size) -> None:
        totals = [[total.get() for total in row] for row in self.acc]
        add = add_dot_product if self.config.packed else lambda total, x, y: total + x * y
        for k_offset in self.k_offsets:
            a_elements = [dict(self._fragment(shared, a, a_start, row, k_offset)) for row in self.rows]
            for j, column in enumerate(self.columns):
                # B is loaded as it is needed, which leaves more registers where a compiler keeps that order.
                for (n, inner), y in self._fragment(shared, b, b_start, column, k_offset):
                    for m, row in enumerate(totals):
                        row[4 * j + n] = add(row[4 * j + n], a_elements[m // 4][m % 4, inner], y)
        for variable, total in zip(chain(*self.acc), chain(*totals), strict=True):
            variable.set(total)

    def store_accumulators(self, shared: Shared, strip: int, start: Size) -> None:
        for row, (j, column) in product(range(4), enumerate(self.columns)):
            acc = [total.get() for total in self.acc[4 * strip + row][4 * j : 4 * j + 4]]
            shared[self._result_offset(start, row, column)] = composite(pack(Format.FLOAT32, acc))

    def _fragment(
        self, shared: Shared, tile: TileLayout, start: Size, outer: Size, k_offset: Size
    ) -> Iterator[tuple[tuple[int, int], Register]]:
        """Each element or packed pair, with its outer and inner position in the fragment."""
        for line in range(4):
            place = (outer + line, k_offset) if tile.k_major else (outer, k_offset + line)
            words = shared[self.k.integer(start + tile.offset(*place))].scalars()
            for at, x in enumerate(words if self.config.packed else unpack(Format.FLOAT32, words, 4)):
                yield ((line, at) if tile.k_major else (at, line)), x
