"""GEMM whose B goes from device memory straight into cooperative matrices, and whose result straight back.

Only A passes through shared memory. A sum may be taken in any order, and B's columns may come in any, so both
are renumbered until what a lane holds of its fragments lies together in memory. That needs no prepacking.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from pumice.ir import DType, Index, Size, Value, ops
from pumice.ir.symbolic import ceil_div, content
from pumice.kernels.fragments import corner
from pumice.kernels.matmul import heuristics
from pumice.kernels.matmul.config import GemmConfig
from pumice.kernels.matmul.from_registers import RegisterEpilogue, holds_no_copies, renumbered, renumbering
from pumice.kernels.matmul.gemm import TiledGemm
from pumice.kernels.matmul.grid import launch_tiles
from pumice.kernels.matmul.problem import Gemm
from pumice.kernels.matmul.tile import PrefetchedTile, Tile
from pumice.kernels.registry import Problem, algorithm
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.kernels.vectors import element
from pumice.spirv import (
    VEC4,
    Capabilities,
    Format,
    FragmentLayout,
    Handle,
    Matrices,
    Register,
    Shared,
    pack,
    unpack,
)

# A subgroup's fragments along M and N, the subgroups along those, and the step along K.
_SHAPES = [((8, 2), (1, 8), 64), ((8, 2), (1, 4), 64), ((4, 4), (2, 4), 64), ((4, 2), (1, 4), 64)]
_SHAPES_ON_A_CPU = [((1, 2), (2, 2), 64)]


@algorithm(ops.Matmul)
class DirectGemm(TiledGemm):
    def supports(self, value: Value, device: Capabilities) -> bool:
        is_half = value.operands[0].dtype is DType.FLOAT16 and bool(
            heuristics.matrix_shapes(device, DType.FLOAT16)
        )
        return is_half and device.many_registers and content(value.operands[0].shape[-1]) % 8 == 0

    def priority(self, value: Value) -> int:
        """It is seldom faster, so only tuning chooses it."""
        return -1

    def wants_fragment_layouts(self, value: Value, device: Capabilities) -> bool:
        return True

    def configs(self, problem: Problem[ops.Matmul], device: Capabilities) -> list[GemmConfig]:
        matrix = heuristics.matrix_shapes(device, DType.FLOAT16)[0]
        if len(problem.core) > 1 or (layouts := dict(device.fragment_layouts).get(matrix)) is None:
            return []
        gemm, a, b = self.gemm(problem), renumbering(layouts.a, 1), renumbering(layouts.b.transposed, 1)
        if not (gemm.a.k_major and gemm.b.k_major and a == b and holds_no_copies(layouts.accumulator)):
            return []
        every = (
            GemmConfig(m * along_m * matrix.m, n * along_n * matrix.n, step, (along_m, along_n, 1), matrix)
            for (m, n), (along_m, along_n), step in (_SHAPES_ON_A_CPU if device.software else _SHAPES)
        )
        return [
            x
            for x in every
            if x.threads(device) <= device.max_threads
            and 2 * 16 * x.block_m * _pitch(layouts.a, x) <= device.shared_bytes
            and x.block_k % (_fragments_per_load(layouts.a) * matrix.k) == 0
        ]

    def emit(self, k: TensorKernel, problem: Problem[ops.Matmul], config: GemmConfig) -> None:
        workgroup = _Workgroup(k, self.gemm(problem), config)
        workgroup.accumulate()
        workgroup.store_results()


def _fragments_per_load(layout: FragmentLayout) -> int:
    """Along K, for a lane to hold a whole vec4 of each row."""
    return max(8 // len(layout.columns), 1)


def _pitch(layout: FragmentLayout, config: GemmConfig) -> int:
    """Of A in shared memory. If four neighbouring lanes read one row, the next must take other banks."""
    return config.block_k // 8 + (4 if layout.row_masks == [1, 2] else 1)


class _Workgroup:
    def __init__(self, k: TensorKernel, gemm: Gemm, config: GemmConfig) -> None:
        self.k, self.gemm, self.config, one = k, gemm, config, config.fragment
        layouts = dict(k.device.fragment_layouts)[one]
        self.a, self.b = layouts.a, layouts.b.transposed
        self.batch, self.first_row, first_column = launch_tiles(k, gemm, config)
        self.matrices, lanes = Matrices(k, one), k.device.subgroup_size or 1
        thread, (along_m, along_n, _) = k.bind(k.local_index, k.threads), config.fragments
        self.lane, (row, column) = (
            thread % lanes,
            (thread // lanes // config.workers[1], thread // lanes % config.workers[1]),
        )
        self.rows = [(row * along_m + at) * one.m for at in range(along_m)]
        self.first_column = first_column + column * along_n * one.n
        self.fragments_per_load = _fragments_per_load(self.a)
        self.along_k = renumbering(self.a, self.fragments_per_load)
        self.epilogue = RegisterEpilogue(k, gemm, layouts.accumulator, along_n)
        self.offsets = range(0, config.block_k, self.fragments_per_load * one.k)
        self.steps = ceil_div(gemm.k, config.block_k)

        tile = Tile(k, gemm.a, (config.block_m, config.block_k), (gemm.m, gemm.k), DType.FLOAT16, True)
        tile.pitch = _pitch(self.a, config)
        self.tile, self.shared = PrefetchedTile(tile), Shared(k, VEC4, 2 * tile.length)
        self.weights = {offset: list(map(k.variable, self._load_b(offset))) for offset in self.offsets}
        self.acc = [[k.variable(self.matrices.zeros()) for _ in range(along_n)] for _ in self.rows]

    def accumulate(self) -> None:
        """Shared memory has two buffers. B is loaded one step ahead, and A two."""
        k, length = self.k, self.tile.tile.length
        self._load_a(0)
        self.tile.store_shared(self.shared, 0)
        self._load_a(1)
        for step in k.each(self.steps, unroll=1):
            k.barrier()
            for offset, weights in self.weights.items():
                b = self._fragments_of_b([word.get() for word in weights])
                following = self._load_b(k.clamp(step + 1, self.steps) * self.config.block_k + offset)
                for word, loaded in zip(weights, following, strict=True):
                    word.set(loaded)
                for row, line in zip(self.rows, self.acc, strict=True):
                    for a, across in zip(
                        self._fragments_of_a(step % 2 * length, row, offset), b, strict=True
                    ):
                        for acc, other in zip(line, across, strict=True):
                            acc.set(self.matrices.multiply_add(a, other, acc.get()))
                if offset == 0:
                    self.tile.store_shared(self.shared, (step + 1) % 2 * length)
                    self._load_a(step + 2)

    def _load_a(self, step: Size) -> None:
        self.tile.load_global(
            self.batch, self.first_row, self.k.clamp(step, self.steps) * self.config.block_k
        )

    def _vec4s(self, layout: FragmentLayout) -> Iterator[tuple[Size, Size]]:
        """The row, and the place along K, of each that a lane holds of one load's fragments."""
        down, across = corner(layout, self.lane)
        for row, at in product(layout.rows, range(0, self.fragments_per_load * len(layout.columns), 8)):
            yield down + row, renumbered(self.along_k, across) + at

    def _components(self, layout: FragmentLayout, words: Sequence[Register]) -> Iterator[list[Register]]:
        """Each fragment's, from the words of `_vec4s`."""
        elements, per_row = unpack(Format.FLOAT16, words, 2 * len(words)), len(layout.columns)
        for fragment in range(self.fragments_per_load):
            yield [
                elements[
                    (layout.rows.index(row) * self.fragments_per_load + fragment) * per_row
                    + layout.columns.index(column)
                ]
                for row, column in layout.positions
            ]

    def _fragments_of_a(self, start: Size, first_row: Size, offset: int) -> list[Handle]:
        places = (self.tile.tile.offset(first_row + row, offset + at) for row, at in self._vec4s(self.a))
        words = [word for place in places for word in self.shared[self.k.integer(start + place)].scalars()]
        return list(map(self.matrices.make_a, self._components(self.a, words)))

    def _load_b(self, position: Size) -> list[Register]:
        k, gemm, words = self.k, self.gemm, []
        for fragment, (row, at) in product(range(self.config.fragments[1]), self._vec4s(self.b)):
            column = self.first_column + self.epilogue.column_of(fragment * self.config.fragment.n + row)
            inside, vector = k.guard((position + at) // 8, gemm.k // 8)
            _, index = gemm.b.locate(k, self.batch, k.clamp(column, gemm.n), vector * 8 + element(8))
            words += k.choose(inside, partial(self._words, index), [k.u32(0)] * 4)
        return words

    def _words(self, index: Index) -> list[Register]:
        return pack(Format.FLOAT16, self.gemm.b.load(index, 8))

    def _fragments_of_b(self, words: Sequence[Register]) -> list[tuple[Handle, ...]]:
        """By their place along K, and then along N."""
        count = len(words) // self.config.fragments[1]
        columns = (self._components(self.b, words[at : at + count]) for at in range(0, len(words), count))
        return list(zip(*(map(self.matrices.make_b, column) for column in columns), strict=True))

    def store_results(self) -> None:
        one, acc = self.config.fragment, [[x.get() for x in line] for line in self.acc]
        rows = tuple(self.first_row + row for row in self.rows)
        columns = tuple(self.first_column + at * one.n for at in range(len(acc[0])))
        self.epilogue.store(self.matrices, acc, self.batch, rows, columns)
