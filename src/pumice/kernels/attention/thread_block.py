"""A block of scores without cooperative matrices: GEMMs in threads' registers, and their configurations.

A thread keeps the same rows of the scores and of the result. For each block of keys, the queries and keys
pass through shared memory in steps along their width. Then the probabilities take their place there, and the
values pass in steps along the keys. So no width is too great, though wide values need several workgroups.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pumice.ir import DType, Size
from pumice.ir.symbolic import ceil_div, content, hint
from pumice.kernels.attention.blocks import QueryBlock
from pumice.kernels.matmul.config import GemmConfig
from pumice.kernels.matmul.heuristics import nanoseconds
from pumice.kernels.matmul.tile import PrefetchedTile, TileLayout
from pumice.kernels.matmul.workers import ThreadWorker
from pumice.kernels.operands import Loader, Storer
from pumice.kernels.tensor_kernel import TensorKernel, all_of
from pumice.kernels.vectors import Vector, element
from pumice.spirv import F32, VEC4, Capabilities, Format, Register, Shared, all_reduce, composite, pack

_EXCHANGE_BYTES = 28
"""Shared memory that a thread needs to compare its rows' maxima with its neighbours'."""
# Threads along the queries and the keys; a thread's fragments of keys, and its most of the result; the step.
_ROOMY = [
    (32, 8, 2, 2, 16),
    (16, 8, 2, 2, 32),
    (16, 8, 2, 4, 16),
    (16, 8, 1, 5, 16),
    (8, 32, 1, 4, 8),
    (64, 2, 4, 5, 8),
    (32, 4, 4, 3, 8),
]
_LEAN = [
    (16, 16, 1, 2, 16),
    (16, 16, 1, 1, 32),
    (16, 16, 1, 1, 16),
    (16, 16, 1, 1, 8),
    (8, 32, 1, 2, 8),
    (8, 8, 1, 2, 8),
    (8, 8, 1, 1, 8),
]


@dataclass(frozen=True)
class TiledConfig:
    scores: GemmConfig
    result: GemmConfig

    @property
    def probabilities(self) -> TileLayout:
        return TileLayout((self.scores.block_m, self.scores.block_n), True, DType.FLOAT32, for_matrices=False)

    @property
    def shared_vec4s(self) -> int:
        def tile(gemm: GemmConfig, outer: int) -> int:
            return max(gemm.tile_vec4s(outer, k_major) for k_major in (False, True))

        scoring = tile(self.scores, self.scores.block_m) + tile(self.scores, self.scores.block_n)
        return max(scoring, self.probabilities.length + tile(self.result, self.result.block_n))

    def nanoseconds(self, sizes: tuple[int, int, int], depth: int, width: int, device: Capabilities) -> float:
        """For so many heads, queries and keys."""
        (heads, queries, keys), scores, result = sizes, self.scores, self.result
        blocks, parts = math.ceil(keys / scores.block_n), math.ceil(width / result.block_n)
        steps = [(scores, math.ceil(depth / scores.block_k) * scores.block_k), (result, scores.block_n)]
        # Its tiles come from the cache, so it waits about half as long at each step as a matmul does.
        each = (
            nanoseconds(
                replace(x, block_k=2 * x.block_k),
                (heads * parts, queries, x.block_n, blocks * length),
                0,
                device,
            )
            for x, length in steps
        )
        return 0 if device.software else sum(each)

    def fits(self, device: Capabilities) -> bool:
        threads = self.scores.threads(device)
        shared_bytes = 16 * self.shared_vec4s + _EXCHANGE_BYTES * threads
        return threads <= device.max_threads and shared_bytes <= device.shared_bytes


def tiled_configs(factors: Sequence[Loader], width: int, device: Capabilities) -> list[TiledConfig]:
    """For scores that are products of the `factors`, and a result of that `width`."""
    packed = device.half_dot_product and all(
        x.type.dtype is DType.FLOAT16 and x.is_faster(-1, than=-2) for x in factors
    )
    every = []
    for along_m, along_n, keys, most, step in [*_ROOMY * device.many_registers, *_LEAN]:
        needed = math.ceil(width / (4 * along_n))
        fragments = math.ceil(needed / math.ceil(needed / most))
        scores, result = (
            GemmConfig(4 * along_m, 4 * along_n * count, step, (along_m, along_n, 1), None)
            for count in (keys, fragments)
        )
        every.append(TiledConfig(replace(scores, packed=packed), result))
    fitting = [config for config in dict.fromkeys(every) if config.fits(device)]
    return fitting[::-1] if device.software else fitting  # a CPU compiles the least code soonest


class _Product(NamedTuple):
    queries: PrefetchedTile
    keys: PrefetchedTile
    worker: ThreadWorker
    depth: int


class ThreadBlock:
    """The two kinds of GEMM in a block of scores, and the store of the result."""

    def __init__(self, k: TensorKernel, config: TiledConfig, block: QueryBlock, first_column: Size) -> None:
        self.k, self.config, self.block, self._first_column = k, config, block, first_column
        self._shared, self._step = Shared(k, VEC4, config.shared_vec4s), config.scores.block_k
        self.result = ThreadWorker(k, config.result)
        self.rows = [first + at for first in self.result.rows for at in range(4)]

    def product(self, queries: Loader, keys: Loader) -> _Product:
        block, gemm = self.block, self.config.scores
        tiles = (
            block.tile(x, (lines, self._step), -1, gemm.shared_dtype)
            for x, lines in [(queries, block.rows), (keys, block.columns)]
        )
        first, second = map(PrefetchedTile, tiles)
        return _Product(first, second, ThreadWorker(self.k, gemm), hint(queries.shape[-1]))

    def values(self, load: Loader) -> PrefetchedTile:
        return PrefetchedTile(
            self.block.tile(load, (self.config.result.block_n, self._step), -2, DType.FLOAT32)
        )

    def load_product(self, product: _Product, first_key: Size, position: Size = 0) -> None:
        product.queries.load_global(self.block.batch, self.block.first_row, position)
        product.keys.load_global(self.block.batch, first_key, position)

    def load_values(self, values: PrefetchedTile, first_key: Size, position: Size = 0) -> None:
        values.load_global(self.block.batch, self._first_column, first_key + position)

    def dots(self, product: _Product, first_key: Size) -> list[dict[Size, Vector]]:
        """For each of `rows`, its runs of four by their first column. The first step must be loaded."""
        k, (queries, keys, worker, depth) = self.k, product
        for total in (total for row in worker.acc for total in row):
            total.set(k.constant(F32, 0))
        for position in k.each(ceil_div(depth, self._step), unroll=1):
            queries.store_shared(self._shared, 0)
            keys.store_shared(self._shared, queries.tile.length)
            k.barrier()
            self._prefetch(position, depth, partial(self.load_product, product, first_key))
            worker.multiply(self._shared, queries.tile, 0, keys.tile, queries.tile.length)
            k.barrier()
        return [
            {column: [x.get() for x in acc[4 * at : 4 * at + 4]] for at, column in enumerate(worker.columns)}
            for acc in worker.acc
        ]

    def share(self, row: Size, columns: Iterable[Size], weights: Vector) -> None:
        """Leaves a row's runs in shared memory, for `add_values`."""
        for at, column in enumerate(columns):
            offset = self.k.integer(self.config.probabilities.offset(row, column))
            self._shared[offset] = composite(pack(Format.FLOAT32, weights[4 * at : 4 * at + 4]))

    def add_values(self, values: PrefetchedTile, first_key: Size) -> None:
        """The first step must have been loaded."""
        k, keys, weights = self.k, self.block.columns, self.config.probabilities
        for position in k.each(keys // self._step, unroll=1):
            values.store_shared(self._shared, weights.length)
            k.barrier()
            self._prefetch(position, keys, partial(self.load_values, values, first_key))
            start = weights.offset(0, position * self._step)
            self.result.multiply(self._shared, weights, start, values.tile, weights.length)
            k.barrier()

    def _prefetch(self, position: Size, length: int, load: Callable[[Size], None]) -> None:
        """Loads for the step after `position`, if `length` has one."""
        if length > self._step:
            exists, following = self.k.guard(position + 1, ceil_div(length, self._step))
            with self.k.when(exists):
                load(following * self._step)

    def over_row(self, values: Vector, combine: Callable[[Register, Register], Register]) -> Vector:
        return all_reduce(self.k, values, combine, self.config.scores.workers[1], ThreadWorker.PAIRED)

    def store(self, store: Storer, factors: Sequence[Register] = ()) -> None:
        """The result, with each row times its factor if there are any."""
        k, block, width = self.k, self.block, hint(store.shape[-1])
        count = math.gcd(4, content(width))
        for number, (row, acc) in enumerate(zip(self.rows, self.result.acc, strict=True)):
            in_rows, query = k.guard(block.first_row + row, block.queries)
            for at in range(0, len(acc), count):
                column = self._first_column + self.result.columns[at // 4] + at % 4
                inside, vector = k.guard(column // count, width // count)
                with k.when(all_of(in_rows, inside)):
                    totals = [x.get() * factors[number] if factors else x.get() for x in acc[at : at + count]]
                    store((*block.batch_index, query, vector * count + element(count)), totals)
