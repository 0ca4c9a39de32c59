"""A workgroup's block of queries, and the blocks of keys that it sees."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from pumice.ir import DType, Index, Size
from pumice.ir.indexing import broadcast_index, unflatten
from pumice.ir.ops import Attention
from pumice.ir.symbolic import ceil_div, content, product
from pumice.kernels.attention.block_mask import SIDE, Block
from pumice.kernels.attention.scores import first_query, score_of, score_operands, sink_of
from pumice.kernels.matmul.problem import GemmOperand
from pumice.kernels.matmul.tile import Tile
from pumice.kernels.operands import Loader
from pumice.kernels.tensor_kernel import Condition, TensorKernel
from pumice.kernels.vectors import Vector, element
from pumice.spirv import BOOL, I32, Glsl, Register


def query_blocks(query: Loader, rows: int) -> Size:
    return product(query.shape[:-2]) * ceil_div(query.shape[-2], rows)


class QueryBlock:
    def __init__(
        self, k: TensorKernel, op: Attention, operands: Sequence[Loader], number: Size, shape: tuple[int, int]
    ) -> None:
        """`number` is among the `query_blocks`, and `shape` is the queries and the keys in a block."""
        self.k, self.op, (self.rows, self.columns) = k, op, shape
        self._query, key, _, _, start = op.split(operands)
        self._operands, self.score_operands = operands, score_operands(op, operands)
        self.queries, self.keys = self._query.shape[-2], key.shape[-2]
        blocks, self.key_blocks = ceil_div(self.queries, self.rows), ceil_div(self.keys, self.columns)
        # Under a causal mask the last queries have the most to do, so they start first.
        self.batch, self.first_row = number // blocks, (blocks - 1 - number % blocks) * self.rows
        self.batch_index = unflatten(self.batch, self._query.shape[:-2])
        self._shift = first_query(k, start, self.batch_index, self.keys)
        self.first_block: Size = 0
        """Of keys. The earlier ones are skipped."""
        self.block_mask = operands[-1] if op.has_block_mask else None

    def sink(self) -> Register | None:
        return sink_of(self.op, self._operands, self.batch_index)

    def visible_blocks(self) -> Register:
        """How many the causal rule leaves."""
        k = self.k
        if not self.op.causal:
            return k.integer(self.key_blocks)
        reached = (self._shift + k.integer(self.first_row + self.rows + self.columns - 1)) // self.columns
        return reached.call(Glsl.UMin, k.integer(self.key_blocks))

    def is_all(self, kind: Block, first_key: Size) -> Register:
        """Whether the block mask says so of all this block's scores, with the keys from `first_key` on."""
        k, load = self.k, self.block_mask
        assert load is not None and all(x % SIDE == 0 or SIDE % x == 0 for x in (self.rows, self.columns))
        rows, columns = (
            [k.clamp((first + at) // SIDE, extent) for at in range(0, size, SIDE)]
            for first, size, extent in zip(
                (self.first_row, first_key), (self.rows, self.columns), load.shape[-2:], strict=True
            )
        )
        indices = [broadcast_index((*self.batch_index, row, x), load.shape) for row in rows for x in columns]
        return reduce(Register.__and__, (load(index, 1)[0].eq(kind) for index in indices))

    def needs_masking(self, first_key: Size, first_row: Size) -> Condition:
        """Whether `scores` may do more than scale, for the rows from `first_row` on."""
        k, end, reasons = self.k, self.k.integer(first_key + self.columns), []
        if self.op.score_mods or self.op.cap or (self.score_operands and self.block_mask is None):
            return None
        if self.score_operands:
            reasons.append(~self.is_all(Block.FULL, first_key))
        reasons += [end > limit for limit in self._limits(first_row)]
        return reduce(Register.__or__, reasons) if reasons else k.constant(BOOL, False)

    def tile(
        self, load: Loader, shape: tuple[int, int], k_axis: int, dtype: DType, for_matrices: bool = False
    ) -> Tile:
        """Of the queries, keys or values of this block's head. A matmul sums over their `k_axis`."""

        def locate(_k: TensorKernel, _batch: Size, along: Size, position: Size) -> tuple[None, Index]:
            batch = list(self.batch_index)
            if batch:  # a group of the query's heads shares each of the others'
                batch[-1] = batch[-1] // (self._query.shape[-3] // load.shape[-3])
            return None, (*batch, *((along, position) if k_axis == -1 else (position, along)))

        other = -3 - k_axis
        k_major = load.is_faster(k_axis, than=other)
        operand = GemmOperand(load, locate, k_major, load.shape[k_axis if k_major else other])
        return Tile(self.k, operand, shape, (load.shape[other], load.shape[k_axis]), dtype, for_matrices)

    def scores(self, dots: Vector, row: Size, first_key: Size) -> Vector:
        """From a query's dot products with neighbouring keys. Those that it cannot see get minus infinity."""
        scores = [
            score_of(self.op, dot, others)
            for dot, others in zip(
                dots, self.entries(self.score_operands, len(dots), row, first_key), strict=True
            )
        ]
        return self.within_limits(scores, row, first_key, -math.inf)

    def entries(
        self, loaders: Sequence[Loader], length: int, row: Size, first_key: Size
    ) -> list[list[Register]]:
        """For each of a row's neighbouring scores, its element of each loader, which broadcasts to them."""
        k, found = self.k, []
        count, query = math.gcd(8, length, content(self.keys)), k.clamp(row, self.queries)
        for at in range(0, length, count):
            vector = k.clamp((first_key + at) // count, self.keys // count) * count + element(count)
            vectors = [
                load(broadcast_index((*self.batch_index, query, vector), load.shape), count)
                for load in loaders
            ]
            found += [[x[place] for x in vectors] for place in range(count)]
        return found

    def within_limits(self, values: Vector, row: Size, first_key: Size, otherwise: float) -> Vector:
        if not (limits := self._limits(row)):
            return values
        limit = limits[0] if len(limits) == 1 else limits[0].call(Glsl.UMin, limits[1])
        room = (limit - self.k.integer(first_key)).bitcast(I32)
        return [(room > at).select(value, otherwise) for at, value in enumerate(values)]

    def _limits(self, row: Size) -> list[Register]:
        """A query sees no key from any of these on."""
        k, ragged = self.k, content(self.keys) % self.columns != 0
        return [k.integer(self.keys)] * ragged + [self._shift + k.integer(row + 1)] * self.op.causal


class KeyLoop:
    """Goes through the blocks of keys that are not hidden. `load` is called a block ahead."""

    def __init__(self, block: QueryBlock, load: Callable[[Size], None]) -> None:
        self._k, self._block, self._load, self._end = block.k, block, load, block.visible_blocks()
        self._following = self._first_visible(self._k.integer(block.first_block))
        self._current = self._k.variable(self._following)
        self.prefetch()

    @contextmanager
    def each(self) -> Iterator[Size]:
        """Gives the block's first key. The body must call `prefetch`."""
        with self._k.repeat(lambda: self._current.get() < self._end, trip_count=self._block.key_blocks):
            number = self._current.get()
            self._following = self._first_visible(number + 1)
            yield self._first_key(number)
            self._current.set(self._following)

    def prefetch(self) -> None:
        with self._k.when(self._following < self._end):
            self._load(self._first_key(self._following))

    def _first_key(self, number: Register) -> Size:
        blocks = self._block.key_blocks
        if self._k.device.loads_past_loop_end or self._block.block_mask is not None:
            number = number.call(Glsl.UMin, self._k.integer(blocks - 1))
        return self._k.bind(number, blocks) * self._block.columns

    def _first_visible(self, start: Register) -> Register:
        if self._block.block_mask is None:
            return start
        number = self._k.variable(start)

        def is_hidden() -> Register:
            now = number.get()
            return (now < self._end) & self._block.is_all(Block.HIDDEN, self._first_key(now))

        with self._k.repeat(is_hidden, trip_count=1):
            number.set(number.get() + 1)
        return number.get()
