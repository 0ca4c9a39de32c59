"""Flash attention on cooperative matrices: the scores never reach device memory.

A workgroup takes a block of queries, and each of its subgroups one fragment's rows of them. They go through
the keys block by block, with an online softmax.
"""

import math
from collections.abc import Sequence
from functools import reduce

from pumice.ir import DType, Index, Shape, Size, Value
from pumice.ir.indexing import broadcast_index, unflatten
from pumice.ir.ops import Attention
from pumice.ir.size_classes import likely_at_most
from pumice.ir.symbolic import ceil_div, content, product
from pumice.kernels.attention.base import AttentionAlgorithm
from pumice.kernels.attention.config import AttentionConfig
from pumice.kernels.attention.scores import first_query, max_of, score_of, score_operands
from pumice.kernels.matmul.config import pitch
from pumice.kernels.matmul.heuristics import matrix_shapes
from pumice.kernels.matmul.problem import GemmOperand
from pumice.kernels.matmul.tile import Tile
from pumice.kernels.operands import Loader, Storer
from pumice.kernels.registry import Problem, algorithm
from pumice.kernels.tensor_kernel import TensorKernel, all_of
from pumice.kernels.vectors import Vector, element
from pumice.spirv import (
    F32,
    I32,
    VEC4,
    Capabilities,
    Format,
    Glsl,
    Handle,
    Matrices,
    Register,
    Shared,
    all_reduce,
    composite,
    pack,
    unpack,
)


@algorithm(Attention)
class FlashAttention(AttentionAlgorithm[AttentionConfig]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        return super().supports(value, device) and bool(_configs(value, device))

    def priority(self, value: Value) -> int:
        """Low for a single query, which would leave a cooperative matrix almost empty."""
        return -1 if value.shape[-2] == 1 else 1

    def configs(self, problem: Problem[Attention], device: Capabilities) -> list[AttentionConfig]:
        return _configs(problem.value, device)

    def emit(self, k: TensorKernel, problem: Problem[Attention], config: AttentionConfig) -> None:
        workgroup = _Workgroup(k, problem.op, config, problem.operands)
        workgroup.attend()
        workgroup.store_results(problem.store)


def _configs(attention: Value, device: Capabilities) -> list[AttentionConfig]:
    query, _, value = attention.operands[:3]
    key_width, value_width, size = query.shape[-1], value.shape[-1], device.subgroup_size or 0
    if query.dtype is not DType.FLOAT16 or not (isinstance(key_width, int) and isinstance(value_width, int)):
        return []

    def fits(config: AttentionConfig) -> bool:
        threads_per_row = size // config.matrix.m
        in_registers = max(key_width, value_width) <= 16 * config.matrix.n
        in_shared = config.shared_vec4s(key_width, value_width) * 16 <= device.shared_bytes
        divides = threads_per_row > 0 and config.keys % (8 * threads_per_row) == 0
        return divides and in_registers and in_shared and config.subgroups * size <= device.max_threads

    # Subgroups, and fragments of keys in a block.
    shapes = [(4, 2), (1, 1)] if device.software else [(4, 2), (2, 2), (4, 4), (8, 2), (2, 4), (1, 2), (1, 1)]
    if not (device.software or likely_at_most(128 * device.cores, query.numel // key_width)):
        shapes[:2] = shapes[1::-1]  # few queries: smaller workgroups reach more cores
    every = [
        AttentionConfig(x, subgroups, keys * math.lcm(x.n, x.k))
        for x in matrix_shapes(device)[:1]
        for subgroups, keys in shapes
    ]
    return list(filter(fits, every))


class _Workgroup:
    def __init__(
        self, k: TensorKernel, op: Attention, config: AttentionConfig, operands: Sequence[Loader]
    ) -> None:
        self.k, self.op, self.config, self.matrix = k, op, config, config.matrix
        query, key, value, _, start = op.split(operands)
        self.score_operands = score_operands(op, operands)
        *batches, self.queries, width = query.shape
        self.keys, self.width, size = key.shape[-2], value.shape[-1], k.device.subgroup_size
        assert isinstance(width, int) and isinstance(self.width, int) and size is not None
        self.rows = config.subgroups * self.matrix.m
        blocks = ceil_div(self.queries, self.rows)
        group, thread = k.launch(product(batches) * blocks, config.subgroups * size, subgroups=True)
        self.matrices = Matrices(k, self.matrix)
        # Under a causal mask the last queries have the most to do, so they start first.
        self.batch, self.first_row = group // blocks, (blocks - 1 - group % blocks) * self.rows
        self.batch_index = unflatten(self.batch, tuple(batches))
        self.subgroup = k.bind(k.subgroup_index, config.subgroups)
        # For the softmax a thread works on one row, which it shares with a few others.
        self.threads_per_row, self.line, self.rank = (
            size // self.matrix.m,
            thread % self.matrix.m,
            thread % size // self.matrix.m,
        )
        self.row = self.first_row + self.subgroup * self.matrix.m + self.line

        self.shift = first_query(k, start, self.keys)
        self.shared = Shared(k, VEC4, config.shared_vec4s(width, self.width))
        self.scratch = self.subgroup * config.scratch_vec4s
        self.key_start = config.subgroups * config.scratch_vec4s
        self.value_start = self.key_start + config.tile_vec4s(config.keys, width)
        self.depth, self.padded_width = config.padded(width), config.padded(self.width)
        self.query_tile = self._tile(query, query.shape, self.rows, self.depth, k_axis=-1)
        self.key_tile = self._tile(key, query.shape, config.keys, self.depth, k_axis=-1)
        self.value_tile = self._tile(value, query.shape, self.padded_width, config.keys, k_axis=-2)

        self.row_max, self.row_sum = k.variable(k.constant(F32, -math.inf)), k.variable(k.constant(F32, 0))
        self.acc = [k.variable(self.matrices.zeros()) for _ in range(0, self.padded_width, self.matrix.n)]

    def _tile(self, load: Loader, query_shape: Shape, outer: int, inner: int, k_axis: int) -> Tile:
        def locate(_k: TensorKernel, _batch: Size, along: Size, position: Size) -> tuple[None, Index]:
            batch = list(self.batch_index)
            if batch:  # a group of the query's heads shares each of the others'
                batch[-1] = batch[-1] // (query_shape[-3] // load.shape[-3])
            return None, (*batch, *((along, position) if k_axis == -1 else (position, along)))

        other = -3 - k_axis
        k_major = load.is_faster(k_axis, than=other)
        operand = GemmOperand(load, locate, k_major, load.shape[k_axis if k_major else other])
        return Tile(self.k, operand, (outer, inner), (load.shape[other], load.shape[k_axis]), DType.FLOAT16)

    def attend(self) -> None:
        k, block = self.k, self.config.keys
        blocks = ceil_div(self.keys, block)
        if self.op.causal:
            visible = ((self.shift + k.integer(self.first_row + self.rows + block - 1)) // block).call(
                Glsl.UMin, k.integer(blocks)
            )
        else:
            visible = k.integer(blocks)
        query_words = self.query_tile.load_global(self.batch, self.first_row, 0)
        tiles = self.key_tile, self.value_tile
        registers = [[k.variable(zero) for zero in tile.zeros] for tile in tiles]

        def load_global(first: Size) -> None:
            fetched = (
                self.key_tile.load_global(self.batch, first, 0),
                self.value_tile.load_global(self.batch, 0, first),
            )
            for variables, words in zip(registers, fetched, strict=True):
                for variable, word in zip(variables, words, strict=True):
                    variable.set(word)

        with k.when(k.guard(0, blocks)[0]):
            load_global(0)
        queries = self._query_fragments(query_words)
        with k.loop(0, visible, trip_count=blocks) as counter:
            first = k.bind(counter, blocks) * block
            k.barrier()
            for tile, variables, start in zip(
                tiles, registers, (self.key_start, self.value_start), strict=True
            ):
                tile.store_shared([variable.get() for variable in variables], self.shared, start)
            k.barrier()
            with k.when(counter + 1 < visible):
                load_global(k.bind(counter + 1, blocks) * block)
            self._score(queries)
            self._online_softmax(self._masked(self._own_elements(block // 4), first))
            self._add_values()

    def _query_fragments(self, words: list[Register]) -> list[Handle]:
        tile, row = self.query_tile, self.subgroup * self.matrix.m
        tile.store_shared(words, self.shared, self.key_start)
        self.k.barrier()
        offsets = [
            self.k.integer(self.key_start + tile.offset(row, at))
            for at in range(0, self.depth, self.matrix.k)
        ]
        return [self.matrices.load_a(self.shared, offset, tile.pitch, tile.k_major) for offset in offsets]

    def _score(self, queries: list[Handle]) -> None:
        """Leaves this subgroup's scores in its scratch memory."""
        k, tile, matrices = self.k, self.key_tile, self.matrices
        columns = range(0, self.config.keys, self.matrix.n)
        scores = [matrices.zeros() for _ in columns]
        for step, query in enumerate(queries):
            for at, column in enumerate(columns):
                offset = k.integer(self.key_start + tile.offset(column, step * self.matrix.k))
                keys = matrices.load_b(self.shared, offset, tile.pitch, not tile.k_major)
                scores[at] = matrices.multiply_add(query, keys, scores[at])
        self._store_accumulators(scores)

    def _store_accumulators(self, fragments: Sequence[Handle]) -> None:
        for at, fragment in enumerate(fragments):
            offset = self.k.integer(self.scratch + at * self.matrix.n // 4)
            self.matrices.store(fragment, self.shared, offset, pitch(self.config.keys // 4))
        self.k.barrier(subgroup=True)

    def _own_elements(self, vec4s: int) -> Vector:
        """This thread's part of its row in scratch memory. The row is `vec4s` wide."""
        share = vec4s // self.threads_per_row
        start = self.scratch + self.line * pitch(self.config.keys // 4) + self.rank * share
        words = [word for at in range(share) for word in self.shared[self.k.integer(start + at)].scalars()]
        self.k.barrier(subgroup=True)
        return unpack(Format.FLOAT32, words, len(words))

    def _masked(self, scores: Vector, first_key: Size) -> Vector:
        k, start = self.k, first_key + self.rank * len(scores)
        count, row = math.gcd(8, content(self.keys)), k.clamp(self.row, self.queries)
        for at in range(0, len(scores), count):
            vector = k.clamp((start + at) // count, self.keys // count) * count + element(count)
            index = (*self.batch_index, row, vector)
            entries = [load(broadcast_index(index, load.shape), count) for load in self.score_operands]
            columns = zip(scores[at : at + count], *entries, strict=True)
            scores[at : at + count] = [score_of(self.op, dot, others) for dot, *others in columns]
        ragged = content(self.keys) % self.config.keys != 0
        limits = [k.integer(self.keys)] * ragged + [self.shift + k.integer(self.row + 1)] * self.op.causal
        if not limits:
            return scores
        limit = limits[0] if len(limits) == 1 else limits[0].call(Glsl.UMin, limits[1])
        room = (limit - k.integer(start)).bitcast(I32)
        return [(room > at).select(score, -math.inf) for at, score in enumerate(scores)]

    def _online_softmax(self, scores: Vector) -> None:
        """Leaves the block's probabilities in scratch memory, and rescales `acc` to the new row maximum."""
        k, old_max = self.k, self.row_max.get()
        (row_max,) = all_reduce(
            k, [reduce(max_of, scores, old_max)], max_of, self.threads_per_row, self.matrix.m
        )
        base = row_max.eq(-math.inf).select(0, row_max)
        probabilities, correction = (
            [(score - base).call(Glsl.Exp) for score in scores],
            (old_max - base).call(Glsl.Exp),
        )
        self.row_max.set(row_max)
        self.row_sum.set(self.row_sum.get() * correction + reduce(Register.__add__, probabilities))
        probability_pitch, correction_pitch = pitch(self.config.keys // 8), pitch(self.matrix.n // 4)
        start = self.scratch + self.line * probability_pitch + self.rank * (len(probabilities) // 8)
        for at in range(len(probabilities) // 8):
            self.shared[k.integer(start + at)] = composite(
                pack(Format.FLOAT16, probabilities[8 * at : 8 * at + 8])
            )
        # Which elements of a fragment a thread holds is opaque, so the rows' factors come as a fragment too.
        corrections = self.scratch + self.matrix.m * probability_pitch
        for first in range(0, self.matrix.n // 4, self.threads_per_row):
            needed, vec4 = k.guard(first + self.rank, self.matrix.n // 4)
            with k.when(needed):
                self.shared[k.integer(corrections + self.line * correction_pitch + vec4)] = composite(
                    pack(Format.FLOAT32, [correction] * 4)
                )
        k.barrier(subgroup=True)
        correction_fragment = self.matrices.load_accumulator(
            self.shared, k.integer(corrections), correction_pitch
        )
        for acc in self.acc:
            acc.set(self.matrices.scale(acc.get(), correction_fragment))

    def _add_values(self) -> None:
        k, tile, matrices = self.k, self.value_tile, self.matrices
        for key in range(0, self.config.keys, self.matrix.k):
            probabilities = matrices.load_a(
                self.shared, k.integer(self.scratch + key // 8), pitch(self.config.keys // 8), True
            )
            for at, acc in enumerate(self.acc):
                offset = k.integer(self.value_start + tile.offset(at * self.matrix.n, key))
                values = matrices.load_b(self.shared, offset, tile.pitch, not tile.k_major)
                acc.set(matrices.multiply_add(probabilities, values, acc.get()))

    def store_results(self, store: Storer) -> None:
        k, at_once = self.k, self.config.keys // self.matrix.n
        (row_sum,) = all_reduce(
            k, [self.row_sum.get()], Register.__add__, self.threads_per_row, self.matrix.m
        )
        scale = row_sum.eq(0).select(0 if self.op.zero_fully_masked_rows else math.nan, 1 / row_sum)
        in_rows, row = k.guard(self.row, self.queries)
        k.barrier(subgroup=True)
        for first in range(0, len(self.acc), at_once):
            self._store_accumulators([acc.get() for acc in self.acc[first : first + at_once]])
            results = self._own_elements(self.config.keys // 4)
            count = math.gcd(8, content(self.width))
            start = first * self.matrix.n + self.rank * len(results)
            for at in range(0, len(results), count):
                inside, vector = k.guard((start + at) // count, self.width // count)
                with k.when(all_of(in_rows, inside)):
                    index = (*self.batch_index, row, vector * count + element(count))
                    store(index, [result * scale for result in results[at : at + count]])
