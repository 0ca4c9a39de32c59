"""A subgroup's strips of rows, which it keeps in cooperative matrices whose layouts are known."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from pumice.ir import Size
from pumice.ir.symbolic import content, hint
from pumice.kernels.attention.blocks import QueryBlock
from pumice.kernels.attention.register_config import RegisterConfig
from pumice.kernels.fragments import Elements, corner, operand_dtype, redistributed
from pumice.kernels.matmul.tile import PrefetchedTile
from pumice.kernels.operands import Loader, Storer
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.kernels.vectors import element
from pumice.spirv import F32, VEC4, FragmentLayout, Handle, Matrices, Position, Register, Shared, shuffle_xor


class Strips:
    """Each is one fragment's rows. Make this before any access to memory."""

    def __init__(self, k: TensorKernel, config: RegisterConfig, make_block: Callable[[], QueryBlock]) -> None:
        self.k, self.config, self._one = k, config, config.fragment
        self.matrices, self._lane = (
            Matrices(k, config.matrix),
            k.bind(k.local_index, k.threads) % (k.subgroup_size or 1),
        )
        self.block, first = make_block(), k.bind(k.subgroup_index, config.subgroups) * config.strips
        self.first_rows = [self.block.first_row + (first + at) * self._one.m for at in range(config.strips)]
        self._starts: dict[PrefetchedTile, int] = {}

    def add_tile(self, load: Loader, shape: tuple[int, int], k_axis: int) -> PrefetchedTile:
        tile = PrefetchedTile(self.block.tile(load, shape, k_axis, operand_dtype(self.config.matrix), True))
        self._starts[tile] = sum(x.tile.length for x in self._starts)
        return tile

    @property
    def _shared(self) -> Shared:
        return self.k.once("tiles", lambda: Shared(self.k, VEC4, sum(x.tile.length for x in self._starts)))

    def store_tiles(self) -> None:
        self.k.barrier()
        for tile, start in self._starts.items():
            tile.store_shared(self._shared, start)
        self.k.barrier()

    def load(self, source: Loader, depth: int) -> list[list[Handle]]:
        """Each strip's rows of it as operands, with zeros up to `depth`."""
        firsts = range(0, depth, self._one.k)
        return [[self._load_fragment(source, row, first) for first in firsts] for row in self.first_rows]

    def _load_fragment(self, source: Loader, first_row: Size, first: int) -> Handle:
        k, layout, found = self.k, self.config.operand, dict[Position, Register]()
        for positions, row, inside, column in self._vectors(layout, first_row, first, hint(source.shape[-1])):
            index = (*self.block.batch_index, k.clamp(row, self.block.queries), column)
            zeros = [k.constant(F32, 0)] * len(positions)
            found.update(
                zip(positions, k.choose(inside, partial(source, index, len(zeros)), zeros), strict=True)
            )
        return self._operand([found[position] for position in layout.positions])

    def _vectors(
        self, layout: FragmentLayout, first_row: Size, first: Size, width: int
    ) -> Iterator[tuple[list[Position], Size, Condition, Size]]:
        """A lane's, in the fragment at column `first`: their positions, row, and column with its guard."""
        (down, across), count = corner(layout, self._lane), math.gcd(8, layout.vector_width, content(width))
        for row in layout.rows:
            for column in layout.columns[::count]:
                inside, vector = self.k.guard((first + across + column) // count, width // count)
                positions = [(row, column + at) for at in range(count)]
                yield positions, first_row + down + row, inside, vector * count + element(count)

    def _operand(self, components: Sequence[Register]) -> Handle:
        return (self.matrices.make_b if self.config.transposed else self.matrices.make_a)(components)

    def dots(self, operands: Sequence[Sequence[Handle]], tile: PrefetchedTile) -> list[Elements]:
        """Of each strip's rows with the tile's."""
        zeros = [[self.matrices.zeros()] * (self.config.keys // self._one.n)] * len(operands)
        return list(map(self.elements, self.multiply(operands, tile, zeros)))

    def multiply(
        self, operands: Sequence[Sequence[Handle]], source: PrefetchedTile, totals: Sequence[Sequence[Handle]]
    ) -> list[list[Handle]]:
        """Adds to each strip's `totals` the product of its `operands` and a tile in shared memory."""
        matrices, tile, results = self.matrices, source.tile, list(map(list, totals))
        for step in range(len(operands[0])):
            for at in range(len(results[0])):
                start = self._starts[source] + tile.offset(at * self._one.n, step * self._one.k)
                place = self._shared, self.k.integer(start), tile.pitch
                if self.config.transposed:
                    other = matrices.load_a(*place, tile.k_major)
                else:
                    other = matrices.load_b(*place, not tile.k_major)
                for own, row in zip(operands, results, strict=True):
                    a, b = (other, own[step]) if self.config.transposed else (own[step], other)
                    row[at] = matrices.multiply_add(a, b, row[at])
        return results

    def elements(self, fragments: Sequence[Handle]) -> Elements:
        """Of accumulators side by side."""
        positions, found = self.config.accumulator.positions, dict[Position, Register]()
        for at, fragment in enumerate(fragments):
            moved = [(row, at * self._one.n + column) for row, column in positions]
            found |= self.matrices.elements(fragment, moved)
        return found

    def runs(
        self, elements: Iterable[Position], first_row: Size
    ) -> Iterator[tuple[list[Position], Size, Size]]:
        """The positions of neighbours in a row, with that row and their first column in the block."""
        layout = self.config.accumulator
        (down, across), count = corner(layout, self._lane), layout.vector_width
        for row, column in sorted(elements)[::count]:
            yield [(row, column + at) for at in range(count)], first_row + down + row, across + column

    def as_operands(self, elements: Elements) -> list[Handle]:
        config, operands = self.config, []
        for first in range(0, config.keys, self._one.k):
            wanted = [(row, first + column) for row, column in config.operand.positions]
            operands.append(
                self._operand(redistributed(self.k, elements, config.accumulator, config.operand, wanted))
            )
        return operands

    def over_row(self, value: Register, combine: Callable[[Register, Register], Register]) -> Register:
        for mask in self.config.accumulator.row_masks:
            value = combine(value, shuffle_xor(self.k, value, mask))
        return value

    def owner_of(self, first_row: Size, row: int) -> tuple[Condition, Size]:
        """Whether this lane is the first of those that share one of its rows, and which row that is."""
        down, across = corner(self.config.accumulator, self._lane)
        return self.k.guard(across, 1)[0], first_row + down + row

    def store(self, store: Storer, results: Elements, first_row: Size, first_column: Size) -> None:
        """One fragment."""
        k, held = self.k, self.config.accumulator
        layout = held if held.vector_width > 1 else held.vectorized
        for positions, row, inside, column in self._vectors(
            layout, first_row, first_column, hint(store.shape[-1])
        ):
            vector, (in_rows, row) = (
                redistributed(k, results, held, layout, positions),
                k.guard(row, self.block.queries),
            )
            with k.when(all_of(in_rows, inside)):
                store((*self.block.batch_index, row, column), vector)
