"""The two ways to multiply tiles that lie in shared memory."""

from itertools import product

from pumice.ir import Size
from pumice.ir.indexing import unflatten
from pumice.kernels.matmul.config import GemmConfig, pitch
from pumice.kernels.matmul.tile import Tile
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import F32, Format, Handle, Matrices, Register, Shared, pack, unpack, vector


class Worker:
    """Owns a grid of fragments, interleaved with the other workers' so that strips are contiguous."""

    def __init__(self, k: TensorKernel, tiling: GemmConfig, number: Register) -> None:
        self.k, self.tiling = k, tiling
        down, across, deep = tiling.workers
        self.part, self.row, self.column = unflatten(
            k.bind(number, down * across * deep), (deep, down, across)
        )
        fragment = tiling.fragment
        self.rows = [(i * down + self.row) * fragment.m for i in range(tiling.fragments[0])]
        self.columns = [(j * across + self.column) * fragment.n for j in range(tiling.fragments[1])]
        self.depths = [(d * deep + self.part) * fragment.k for d in range(tiling.fragments[2])]
        self.result_pitch = pitch(tiling.columns // 4)

    def multiply(self, shared: Shared, left: Tile, left_start: Size, right: Tile, right_start: Size) -> None:
        """Add this worker's part of one step to its sums."""
        raise NotImplementedError

    def spill(self, shared: Shared, strip: int, start: Size) -> None:
        """Write one row of fragments as float32, row-major, into the strip at `start`."""
        raise NotImplementedError

    def _result_offset(self, start: Size, row: int, column: Size) -> Register:
        line = self.row * self.tiling.fragment.m + row
        return self.k.integer(start + line * self.result_pitch + column // 4)


class SubgroupWorker(Worker):
    """Cooperative matrices: the tensor cores."""

    def __init__(self, k: TensorKernel, tiling: GemmConfig) -> None:
        super().__init__(k, tiling, k.subgroup_index)
        self.matrices = Matrices(k, tiling.fragment)
        self.sums = [[k.variable(self.matrices.zeros()) for _ in self.columns] for _ in self.rows]

    def multiply(self, shared: Shared, left: Tile, left_start: Size, right: Tile, right_start: Size) -> None:
        for depth in self.depths:
            self.add_products(self.load(shared, left, left_start, right, right_start, depth))

    def load(
        self, shared: Shared, left: Tile, left_start: Size, right: Tile, right_start: Size, depth: Size
    ) -> list[Handle]:
        """The left fragments at one depth, then the right ones."""
        k, matrices = self.k, self.matrices
        lefts = [k.integer(left_start + left.offset(row, depth)) for row in self.rows]
        rights = [k.integer(right_start + right.offset(column, depth)) for column in self.columns]
        return [
            *(matrices.load_left(shared, offset, left.pitch, left.along_inner) for offset in lefts),
            *(matrices.load_right(shared, offset, right.pitch, not right.along_inner) for offset in rights),
        ]

    def add_products(self, fragments: list[Handle]) -> None:
        for left, line in zip(fragments, self.sums, strict=False):
            for right, sums in zip(fragments[len(self.rows) :], line, strict=True):
                sums.set(self.matrices.multiply_add(left, right, sums.get()))

    def spill(self, shared: Shared, strip: int, start: Size) -> None:
        for sums, column in zip(self.sums[strip], self.columns, strict=True):
            self.matrices.store(sums.get(), shared, self._result_offset(start, 0, column), self.result_pitch)


class ThreadWorker(Worker):
    """Float32 multiply-adds on 4 by 4 fragments in registers."""

    def __init__(self, k: TensorKernel, tiling: GemmConfig) -> None:
        super().__init__(k, tiling, k.local_index)
        rows, columns = 4 * len(self.rows), 4 * len(self.columns)
        self.sums = [[k.variable(k.constant(F32, 0)) for _ in range(columns)] for _ in range(rows)]

    def multiply(self, shared: Shared, left: Tile, left_start: Size, right: Tile, right_start: Size) -> None:
        for depth in self.depths:
            a = [line for row in self.rows for line in self._fragment(shared, left, left_start, row, depth)]
            for j, column in enumerate(self.columns):
                b = self._fragment(shared, right, right_start, column, depth)
                for i, n in product(range(len(a)), range(4)):
                    total = self.sums[i][4 * j + n].get()
                    for x, y in zip(a[i], b[n], strict=True):
                        total = total + x * y
                    self.sums[i][4 * j + n].set(total)

    def spill(self, shared: Shared, strip: int, start: Size) -> None:
        for row, (j, column) in product(range(4), enumerate(self.columns)):
            sums = [total.get() for total in self.sums[4 * strip + row][4 * j : 4 * j + 4]]
            shared[self._result_offset(start, row, column)] = vector(pack(Format.FLOAT32, sums))

    def _fragment(
        self, shared: Shared, tile: Tile, start: Size, outer: Size, depth: Size
    ) -> list[list[Register]]:
        """Four outer positions, with four elements of the sum for each."""
        places = [(outer + n, depth) if tile.along_inner else (outer, depth + n) for n in range(4)]
        quads = [shared[self.k.integer(start + tile.offset(*place))] for place in places]
        lines = [unpack(Format.FLOAT32, quad.scalars(), 4) for quad in quads]
        return lines if tile.along_inner else [list(column) for column in zip(*lines, strict=True)]
