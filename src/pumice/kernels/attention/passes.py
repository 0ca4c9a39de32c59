"""The passes of attention for training, on cooperative matrices and without.

Rows and columns are called queries and keys here, although the passes for a key's gradients swap them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial, reduce
from itertools import chain

from pumice.ir import DType, Size, Value, ops
from pumice.ir.attention_passes import weights
from pumice.ir.indexing import row_major
from pumice.ir.symbolic import hint
from pumice.kernels.attention.base import heads_side_by_side, typical_sizes
from pumice.kernels.attention.blocks import KeyLoop, QueryBlock, query_blocks
from pumice.kernels.attention.register_config import RegisterConfig, register_configs
from pumice.kernels.attention.scores import max_of, powers
from pumice.kernels.attention.strips import Strips
from pumice.kernels.attention.thread_block import ThreadBlock, TiledConfig, tiled_configs
from pumice.kernels.math import scalar
from pumice.kernels.matmul.heuristics import matrix_shapes
from pumice.kernels.registry import Algorithm, Config, Layouts, Problem, algorithm
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.kernels.vectors import Vector, element
from pumice.spirv import F32, Capabilities, Position, Register

Pass = Problem[ops.AttentionPass]


class _PassAlgorithm(Algorithm[ops.AttentionPass, Config]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        has_widths = all(isinstance(x, int) for x in (*_depths(value), value.shape[-1]))
        return has_widths and value.dtype.arithmetic is DType.FLOAT32 and device.loop_iterations is None

    def layouts(self, value: Value) -> Layouts:
        return Layouts(heads_side_by_side(value.rank) if _width(value) else row_major(value.rank))


def _depths(value: Value) -> list[Size]:
    assert isinstance(value.op, ops.AttentionPass)
    return [a.shape[-1] for a, _ in value.op.split(value.operands)[0]]


def _width(value: Value) -> int:
    """Of the matrix that the weights multiply. Zero if there is none."""
    assert isinstance(value.op, ops.AttentionPass)
    return 0 if value.op.split(value.operands)[2] is None else hint(value.shape[-1])


class _Weights:
    """Launches the kernel, and turns dot products into a pass's weights."""

    def __init__(
        self, k: TensorKernel, problem: Pass, shape: tuple[int, int], parts: int, threads: int
    ) -> None:
        self._k, self._op, self._shape = k, problem.op, shape
        self.pairs, entries, self.summed = problem.op.split(problem.operands)
        group, _ = k.launch(query_blocks(self.pairs[0][0], shape[0]) * parts, threads, subgroups=True)
        self._number, self.part, self._entries = group // parts, group % parts, list(entries.values())
        dots = [Value(ops.Input("dot"), [], DType.FLOAT32, ()) for _ in self.pairs]
        named = {name: Value(ops.Input(name), [], x.type.dtype, ()) for name, x in entries.items()}
        self._inputs, self._weight = [*dots, *named.values()], weights(problem.op, dots, named)

    @cached_property
    def block(self) -> QueryBlock:
        """It leaves out the blocks that the causal rule hides."""
        (a, b), is_causal, is_swapped = self.pairs[0], "key" in self._op.entries, self._op.rows_are_keys
        block = QueryBlock(
            self._k, ops.Attention(1.0, is_causal and not is_swapped), [a, b, b], self._number, self._shape
        )
        if is_causal and is_swapped:
            block.first_block = block.first_row // block.columns
        return block

    def __call__(self, dots: Sequence[Vector], row: Size, first_key: Size) -> Vector:
        """From each product's dots of one row with neighbouring columns."""
        entries = self.block.entries(self._entries, len(dots[0]), row, first_key)
        found = [self._evaluated([*own, *others]) for *own, others in zip(*dots, entries, strict=True)]
        return self.block.within_limits(found, row, first_key, 0 if "max" in self._op.entries else -math.inf)

    def _evaluated(self, inputs: Sequence[Register]) -> Register:
        given = dict(zip(self._inputs, inputs, strict=True))

        @cache
        def evaluate(value: Value) -> Register:
            match value.op:
                case ops.Fill(number):
                    return scalar.literal(self._k, number, value.dtype)
                case ops.Cast():
                    return scalar.convert(evaluate(value.operands[0]), value.dtype)
                case ops.Elementwise(
                    function
                ):  # rounded alike in every pass, or a score could pass its maximum
                    operands = list(map(evaluate, value.operands))
                    with self._k.exact(value.dtype.is_float):
                        return scalar.apply(function, value.dtype, *operands)
            return given[value]

        return evaluate(self._weight)


class _Row:
    """One row's sum of weights; or its greatest score and the sum of its powers. Each thread has a part."""

    def __init__(self, k: TensorKernel, problem: Pass) -> None:
        self._k, self._store, self._has_scores = k, problem.store, "max" not in problem.op.entries
        self._max, self._sum = (k.variable(k.constant(F32, first)) for first in (-math.inf, 0))

    def add(self, terms: Vector) -> None:
        total = self._sum.get()
        if self._has_scores:
            old_max = self._max.get()
            self._max.set(row_max := reduce(max_of, terms, old_max))
            *terms, correction = powers([*terms, old_max], row_max)
            total = total * correction
        self._sum.set(reduce(Register.__add__, terms, total))

    def store(
        self, block: QueryBlock, is_first: Condition, row: Size, over_row: Callable[..., Register]
    ) -> None:
        total, results = self._sum.get(), []
        if self._has_scores:
            results.append(over_row(self._max.get(), max_of))
            total = total * powers([self._max.get()], results[0])[0]
        results.append(over_row(total, Register.__add__))
        inside, row = self._k.guard(row, block.queries)
        with self._k.when(all_of(inside, is_first)):
            self._store((*block.batch_index, row, element(len(results))), results)


@algorithm(ops.AttentionPass)
class PassInRegisters(_PassAlgorithm[RegisterConfig]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        has_matrices = device.many_registers and bool(matrix_shapes(device, value.operands[0].dtype))
        return has_matrices and super().supports(value, device)

    def priority(self, value: Value) -> int:
        return 1

    def wants_fragment_layouts(self, value: Value, device: Capabilities) -> bool:
        return True

    def configs(self, problem: Pass, device: Capabilities) -> Iterator[RegisterConfig]:
        value = problem.value
        return register_configs(
            value.operands[0].dtype, list(map(hint, _depths(value))), _width(value), device
        )

    def cost(self, problem: Pass, config: RegisterConfig, device: Capabilities) -> float:
        return config.nanoseconds(typical_sizes(problem, device), _width(problem.value), device)

    def emit(self, k: TensorKernel, problem: Pass, config: RegisterConfig) -> None:
        threads, one = config.subgroups * (k.device.subgroup_size or 1), config.fragment
        weigh = _Weights(k, problem, (config.rows, config.keys), config.parts(_width(problem.value)), threads)
        strips, first_column = Strips(k, config, lambda: weigh.block), weigh.part * config.width
        block, rows, shapes = (
            strips.block,
            config.accumulator.rows,
            list(zip(weigh.pairs, config.depths, strict=True)),
        )
        keys = [strips.add_tile(b, (config.keys, depth), -1) for (_, b), depth in shapes]
        values = weigh.summed and strips.add_tile(weigh.summed, (config.width, config.keys), -2)
        statistics = [{} if values else {row: _Row(k, problem) for row in rows} for _ in strips.first_rows]
        acc = [
            [k.variable(strips.matrices.zeros()) for _ in range(0, config.width, one.n)] for _ in statistics
        ]

        def load_global(first_key: Size) -> None:
            for tile in keys:
                tile.load_global(block.batch, first_key, 0)
            if values:
                values.load_global(block.batch, first_column, first_key)

        loop, queries = KeyLoop(block, load_global), [strips.load(a, depth) for (a, _), depth in shapes]
        with loop.each() as first_key:
            strips.store_tiles()
            loop.prefetch()
            found: list[dict[Position, Register]] = []
            for first_row, *dots in zip(strips.first_rows, *map(strips.dots, queries, keys), strict=True):
                found.append({})
                for positions, row, column in strips.runs(dots[0], first_row):
                    runs = [[own[x] for x in positions] for own in dots]
                    found[-1].update(zip(positions, weigh(runs, row, first_key + column), strict=True))
            for own, scores in zip(statistics, found, strict=True):
                for row, state in own.items():
                    state.add([x for at, x in scores.items() if at[0] == row])
            if values:
                totals = strips.multiply(
                    list(map(strips.as_operands, found)), values, [[x.get() for x in own] for own in acc]
                )
                for variable, total in zip(chain(*acc), chain(*totals), strict=True):
                    variable.set(total)
        for first_row, own, fragments in zip(strips.first_rows, statistics, acc, strict=True):
            for place, state in own.items():
                state.store(block, *strips.owner_of(first_row, place), strips.over_row)
            for at, fragment in enumerate(fragments):
                strips.store(
                    problem.store, strips.elements([fragment.get()]), first_row, first_column + at * one.n
                )


@algorithm(ops.AttentionPass)
class TiledPass(_PassAlgorithm[TiledConfig]):
    def configs(self, problem: Pass, device: Capabilities) -> list[TiledConfig]:
        return tiled_configs(
            problem.operands[: 2 * problem.op.products], max(_width(problem.value), 1), device
        )

    def cost(self, problem: Pass, config: TiledConfig, device: Capabilities) -> float:
        depth = sum(map(hint, _depths(problem.value)))
        return config.nanoseconds(
            typical_sizes(problem, device), depth, max(_width(problem.value), 1), device
        )

    def emit(self, k: TensorKernel, problem: Pass, config: TiledConfig) -> None:
        gemm, parts = config.scores, math.ceil(max(_width(problem.value), 1) / config.result.block_n)
        weigh = _Weights(k, problem, (gemm.block_m, gemm.block_n), parts, gemm.threads(k.device))
        block, threads = weigh.block, ThreadBlock(k, config, weigh.block, weigh.part * config.result.block_n)
        products, values = (
            [threads.product(a, b) for a, b in weigh.pairs],
            weigh.summed and threads.values(weigh.summed),
        )
        statistics = [] if values else [_Row(k, problem) for _ in threads.rows]
        loop = KeyLoop(block, partial(threads.load_product, products[0]))
        with loop.each() as first_key:
            # No tile is loaded a stage ahead: beside two products' dots, Intel's registers would spill.
            dots = [threads.dots(products[0], first_key)]
            for product in products[1:]:
                threads.load_product(product, first_key)
                dots.append(threads.dots(product, first_key))
            for at, row in enumerate(threads.rows):
                runs = (
                    weigh([own[at][column] for own in dots], block.first_row + row, first_key + column)
                    for column in dots[0][at]
                )
                if values:
                    threads.share(row, dots[0][at], list(chain(*runs)))
                else:
                    statistics[at].add(list(chain(*runs)))
            if values:
                threads.load_values(values, first_key)
                threads.add_values(values, first_key)
            loop.prefetch()
        if values:
            threads.store(problem.store)
        for row, state in zip(threads.rows, statistics, strict=False):
            is_first = k.guard(threads.result.column, 1)[0]
            state.store(
                block,
                is_first,
                block.first_row + row,
                lambda x, combine: threads.over_row([x], combine)[0],
            )
