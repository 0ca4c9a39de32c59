"""GEMV: up to eight rows times a K-major matrix. Its time is that of reading the matrix once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TypeAlias

from pumice.ir import DType, Index, Shape, Size, Value, ops
from pumice.ir.graph import behind_views
from pumice.ir.indexing import axes, broadcast_index, unflatten
from pumice.ir.size_classes import surely_at_most, typical
from pumice.ir.symbolic import ceil_div, content, hint, product
from pumice.kernels.matmul.gemm import matmul_layouts
from pumice.kernels.matmul.matrix_gemv import MatrixGemv, MatrixGemvConfig, matrix_configs, may_use_matrices
from pumice.kernels.matmul.shared_row import SharedRow, can_share_row
from pumice.kernels.operands import Indexed, Quantized
from pumice.kernels.reduce import power_of_two
from pumice.kernels.registry import Algorithm, Layouts, Primitive, Problem, algorithm
from pumice.kernels.tensor_kernel import TensorKernel, all_of
from pumice.kernels.vectors import ACCESS_BYTES, element
from pumice.spirv import F32, Capabilities, Register, all_reduce

_MOST_ROWS = 8
_THREADS = 256
_THREADS_PER_CORE = 768
"""Fewer would leave a core too few loads in flight."""
_LONG_ROW = 1024
"""In vectors. Loading so much of A for each column would take as long as the matrix does."""
_OTHER_SHAPES = [(1, 2), (1, 4), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2)]
"""The columns and loads in flight that tuning tries."""
_MOST_COLUMNS_WITH_PROLOGUE = 1 << 15
"""With more, as in a vocabulary, repeating it in each workgroup costs more than a dispatch."""
_GROUPS_PER_CORE, _MOST_TURNS = 8, 4
"""Beyond so many workgroups, each takes several turns of columns after its prologue."""


@dataclass(frozen=True)
class GemvConfig:
    threads_per_column: int
    """They split K between them."""
    columns: int
    """That each thread accumulates."""
    vector_width: int
    loads_in_flight: int
    """For each thread and column."""
    threads: int


AnyConfig: TypeAlias = GemvConfig | MatrixGemvConfig


def has_few_rows(matmul: Value) -> bool:
    a, b = matmul.operands
    m = product(a.shape[:-1])
    return b.rank == 2 and a.dtype.arithmetic is DType.FLOAT32 and surely_at_most(m, _MOST_ROWS)


def _most_rows(m: Size) -> int:
    """The rows that a kernel computes. Where M is symbolic, those past it repeat the last."""
    return m if isinstance(m, int) else _MOST_ROWS


def is_weight_gemv(matmul: Value) -> bool:
    """Whether a few rows multiply a weight, which is prepacked to suit GEMV."""
    is_weight = isinstance(behind_views(matmul.operands[1]).op, ops.Constant | ops.Dequantize)
    return has_few_rows(matmul) and is_weight and matmul.shape[-1] != 1


class GemvAlgorithm(Algorithm[Primitive, AnyConfig]):
    """For any primitive whose batches each multiply a few rows by a matrix of the second operand."""

    def batches(self, value: Value) -> Shape:
        """The result's leading axes that have a matrix each."""
        return ()

    def matrix(self, k: TensorKernel, problem: Problem[Primitive], value: Value, batch: Index) -> Index:
        """Where the batch's matrix lies in the second operand of `value`, one of the core's."""
        return ()

    def rows(self, value: Value) -> int:
        return _most_rows(product(value.shape[len(self.batches(value)) : -1]))

    def wants_fragment_layouts(self, value: Value, device: Capabilities) -> bool:
        return may_use_matrices(value, self.rows(value), device)

    def configs(self, problem: Problem[Primitive], device: Capabilities) -> list[AnyConfig]:
        is_able = self.wants_fragment_layouts(problem.value, device)
        on_matrices = matrix_configs(problem, self.batches(problem.value), device) if is_able else []
        scalar = self._scalar_configs(problem, device)
        is_narrow = self.rows(problem.value) <= 2 and on_matrices and not on_matrices[0].fills_the_cores
        return [*scalar, *on_matrices] if is_narrow else [*on_matrices, *scalar]

    def _scalar_configs(self, problem: Problem[Primitive], device: Capabilities) -> list[GemvConfig]:
        b, batches, m = problem.operands[1], self.batches(problem.value), self.rows(problem.value)
        bits = b.source.format.bits if isinstance(b.source, Quantized) else 8 * b.type.dtype.itemsize
        width = min(power_of_two(8 * ACCESS_BYTES // bits), 32 if m <= 2 else 16)
        if device.software:
            return [GemvConfig(1, 1, width, 1, 32), GemvConfig(8, 2, width, 2, 32)]
        vectors, threads = -(-typical(b.shape[-2], [2048]) // width), device.reduction_threads(_THREADS)

        def config(columns: int, in_flight: int) -> GemvConfig:
            per_column = max(power_of_two(vectors // in_flight + 1) // 2, min(power_of_two(vectors), 8))
            return GemvConfig(min(per_column, threads), columns, width, in_flight, threads)

        # A second column shares the loads of A, which matter once they outweigh those of the matrix.
        columns = 2 if bits < 16 or m > 1 else 1
        threads_wanted = device.cores * (_THREADS_PER_CORE if bits < 16 else 8 * _THREADS_PER_CORE)
        if bits >= 16 and m == 1 and vectors >= _LONG_ROW and not problem.prologue:
            columns = 4
        # Each workgroup repeats a prologue, so there are fewer.
        least, most = (
            (4 if problem.prologue else 2, 4) if bits >= 16 else (1, power_of_two(bits // 2 + 1) // 2)
        )
        n = typical(product(batches) * b.shape[-1], [4096])
        loads = power_of_two(vectors * n // (columns * threads_wanted) + 1) // 2
        return [config(*x) for x in dict.fromkeys([(columns, min(max(loads, least), most)), *_OTHER_SHAPES])]

    def emit(self, k: TensorKernel, problem: Problem[Primitive], config: AnyConfig) -> None:
        if isinstance(config, MatrixGemvConfig):
            gemv = MatrixGemv(k, problem, config, self.batches(problem.value), self.rows(problem.value))
            gemv.emit(partial(self.matrix, k, problem))
            return
        length, n = problem.operands[1].shape[-2:]
        count, per_column = math.gcd(config.vector_width, content(length)), config.threads_per_column
        block_n = math.gcd(max(config.columns // len(problem.core), 1), content(n))
        per_turn = config.threads // per_column
        groups, turns = ceil_div(product(self.batches(problem.value)) * (n // block_n), per_turn), 1
        if problem.prologue:
            turns = min(hint(ceil_div(groups, _GROUPS_PER_CORE * k.device.cores)), _MOST_TURNS)
        group, thread = k.launch(
            ceil_div(groups, turns), config.threads, subgroups=per_column > 1 or bool(problem.prologue)
        )
        shared_row = cache(partial(SharedRow, k, problem, thread, count)) if problem.prologue else None
        # Without loops it is made later, while the matrix is on its way.
        if shared_row and (turns > 1 or hint(length) > count * per_column * config.loads_in_flight):
            shared_row()
        for turn in k.each(turns, unroll=1):
            block = (group * turns + turn) * per_turn + thread // per_column
            self._emit_block(k, problem, config, (count, block_n), block, thread % per_column, shared_row)

    def _emit_block(
        self,
        k: TensorKernel,
        problem: Problem[Primitive],
        config: GemvConfig,
        tile: tuple[int, int],
        block: Size,
        rank: Size,
        shared_row: Callable[[], SharedRow] | None,
    ) -> None:
        """A few columns, whose threads step along K by `tile`: the elements of a vector, and the columns."""
        a, matrices = problem.operands[0], [problem.loader(x.operands[1]) for x in problem.core]
        (length, n), batches = matrices[0].shape[-2:], self.batches(problem.value)
        m = product(row_shape := a.shape[len(batches) : -1])
        (count, block_n), per_column = tile, config.threads_per_column
        vectors, blocks = length // count, product(batches) * (n // block_n)
        # Spare threads repeat the last columns, because every thread must reach the barriers.
        *batch, own = unflatten(k.clamp(block, blocks), (*batches, n // block_n))
        first, places = own * block_n, [self.matrix(k, problem, x, tuple(batch)) for x in problem.core]
        rows = [(*batch, *unflatten(k.clamp(row, m), row_shape)) for row in range(_most_rows(m))]
        columns = [
            (b, place, first + column)
            for b, place in zip(matrices, places, strict=True)
            for column in range(block_n)
        ]
        results: list[Index] = [(*row, first + element(block_n)) for row in rows]
        acc = [[k.variable(k.constant(F32, 0)) for _ in columns] for _ in rows]
        for index in results:
            problem.store.prefetch(index)
        for source in (b.source for b in matrices):
            if isinstance(source, Indexed):  # the loop's addresses depend on it, so load it first, and once
                for chosen in (x for x in source.positions if x.type.numel == 1):
                    chosen((0,) * len(chosen.shape), 1)

        def along_k(position: Size) -> Size:
            return k.clamp(position, vectors) * count + element(count)

        steps = ceil_div(vectors, per_column)
        in_flight = min(config.loads_in_flight, steps) if isinstance(steps, int) else config.loads_in_flight
        for iteration in k.each(ceil_div(steps, in_flight), unroll=1):
            positions = [(iteration * in_flight + step) * per_column + rank for step in range(in_flight)]
            with k.loads_only():
                for position in positions:
                    for b, place, column in columns:
                        b((*place, along_k(position), column), count)
            for position in positions:
                inside = k.guard(position, vectors)[0]
                for row, row_acc in zip(rows, acc, strict=True):
                    if shared_row:
                        x = shared_row().vector(k.clamp(position, vectors))
                    else:
                        x = a(broadcast_index((*row, along_k(position)), a.shape), count)
                    for (b, place, column), total in zip(columns, row_acc, strict=True):
                        weights = b((*place, along_k(position), column), count)
                        dot = reduce(Register.__add__, map(Register.__mul__, x, weights))
                        total.set(total.get() + (dot if inside is None else inside.select(dot, 0)))
        reduced = [all_reduce(k, [x.get() for x in row_acc], Register.__add__, per_column) for row_acc in acc]
        with k.when(all_of(k.guard(block, blocks)[0], k.guard(rank, 1)[0])):
            for number, (index, vector) in enumerate(zip(results, reduced, strict=True)):
                with k.when(k.guard(number, m)[0]):
                    problem.pin(problem.value, vector[:block_n])  # of a pair, the storer takes the second
                    problem.store(index, vector[-block_n:])


@algorithm(ops.Matmul)
class Gemv(GemvAlgorithm[ops.Matmul]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        return has_few_rows(value)

    def priority(self, value: Value) -> int:
        return 1

    def layouts(self, value: Value) -> Layouts:
        return matmul_layouts(value)

    def rereads(self, value: Value, position: int) -> bool:
        """A matrix that is looked up, as an expert is, is read where it lies."""
        return position == 0 or not isinstance(behind_views(value.operands[1]).op, ops.Gather)

    def can_pair(self, value: Value) -> bool:
        """Both matmuls of a gated MLP, which then load their rows once."""
        return is_weight_gemv(value)

    def prologue_operands(
        self, value: Value, producers: Sequence[tuple[Value, ...]], device: Capabilities
    ) -> tuple[int, ...]:
        """The norm before a projection, for one token."""
        a, b = value.operands
        n = b.shape[-1]
        suits = is_weight_gemv(value) and isinstance(n, int) and 0 < n <= _MOST_COLUMNS_WITH_PROLOGUE
        return (0,) if suits and _will_be_k_major(b) and can_share_row(a, producers[0], device) else ()

    def configs(self, problem: Problem[ops.Matmul], device: Capabilities) -> list[AnyConfig]:
        is_k_major = problem.operands[1].is_faster(-2, than=-1)
        is_committed = len(problem.core) > 1 or problem.prologue
        return super().configs(problem, device) if is_k_major or is_committed else []


def _will_be_k_major(weight: Value) -> bool:
    """A constant is prepacked so. Blocks stay as they are."""
    if isinstance(behind_views(weight).op, ops.Constant):
        return True
    return isinstance(weight.op, ops.View) and weight.op.index[-1] == axes(weight.shape)[0]
