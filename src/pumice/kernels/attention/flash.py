"""Flash attention on cooperative matrices: the scores never reach device memory.

A workgroup takes a block of queries, and each of its subgroups one fragment's rows of them. They go through
the keys block by block, keeping each row's running maximum and sum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from pumice.ir import DType, Index, Shape, Size
from pumice.ir.indexing import broadcast_index, unflatten
from pumice.ir.ops import Attention
from pumice.ir.symbolic import ceil_div, content, product
from pumice.kernels.access import Loader, Run, Storer, lane
from pumice.kernels.attention.scores import finished, first_query, greater, score_operands
from pumice.kernels.matmul.config import pitch
from pumice.kernels.matmul.operands import is_faster
from pumice.kernels.matmul.problem import Factor
from pumice.kernels.matmul.tile import Tile
from pumice.kernels.tensor_kernel import TensorKernel, all_of
from pumice.spirv import (
    F32,
    I32,
    VEC4,
    Format,
    Glsl,
    Handle,
    Matrices,
    MatrixShape,
    Register,
    Shared,
    all_reduce,
    pack,
    unpack,
    vector,
)


@dataclass(frozen=True)
class AttentionConfig:
    matrix: MatrixShape
    subgroups: int
    keys: int
    """Keys in a block."""

    def padded(self, width: int) -> int:
        step = math.lcm(self.matrix.n, self.matrix.k)
        return -(-width // step) * step

    @property
    def scratch_quads(self) -> int:
        """A subgroup's own shared memory. It holds scores, and then weights beside a matrix of factors."""
        return self.matrix.m * max(pitch(self.keys // 4), pitch(self.keys // 8) + pitch(self.matrix.n // 4))

    def tile_quads(self, lines: int, width: int) -> int:
        """Room for either orientation."""
        return max(lines * pitch(self.padded(width) // 8), self.padded(width) * pitch(lines // 8))

    def shared_quads(self, key_width: int, value_width: int) -> int:
        blocks = self.tile_quads(self.keys, key_width) + self.tile_quads(self.keys, value_width)
        queries = self.tile_quads(self.subgroups * self.matrix.m, key_width)
        return max(blocks, queries) + self.subgroups * self.scratch_quads


def attention(
    k: TensorKernel, op: Attention, blocking: AttentionConfig, operands: Sequence[Loader], store: Storer
) -> None:
    workgroup = _Workgroup(k, op, blocking, operands)
    workgroup.attend()
    workgroup.store_results(store)


class _Workgroup:
    def __init__(
        self, k: TensorKernel, op: Attention, blocking: AttentionConfig, operands: Sequence[Loader]
    ) -> None:
        self.k, self.op, self.blocking, self.matrix = k, op, blocking, blocking.matrix
        query, key, value, _, start = op.split(operands)
        self.score_operands = score_operands(op, operands)
        *batches, self.queries, width = query.shape
        self.keys, self.width, size = key.shape[-2], value.shape[-1], k.device.subgroup_size
        assert isinstance(width, int) and isinstance(self.width, int) and size is not None
        self.rows = blocking.subgroups * self.matrix.m
        blocks = ceil_div(self.queries, self.rows)
        group, thread = k.launch(product(batches) * blocks, blocking.subgroups * size, subgroups=True)
        self.matrices = Matrices(k, self.matrix)
        # Under a causal mask the last queries have the most to do, so they start first.
        self.batch, self.first_row = group // blocks, (blocks - 1 - group % blocks) * self.rows
        self.batch_index = unflatten(self.batch, tuple(batches))
        self.subgroup = k.bind(k.subgroup_index, blocking.subgroups)
        # Outside the products a thread works on one row, which it shares with a team.
        self.team, self.line, self.member = (
            size // self.matrix.m,
            thread % self.matrix.m,
            thread % size // self.matrix.m,
        )
        self.row = self.first_row + self.subgroup * self.matrix.m + self.line

        self.shift = first_query(k, start, self.keys)
        self.shared = Shared(k, VEC4, blocking.shared_quads(width, self.width))
        self.scratch = self.subgroup * blocking.scratch_quads
        self.key_start = blocking.subgroups * blocking.scratch_quads
        self.value_start = self.key_start + blocking.tile_quads(blocking.keys, width)
        self.depth, self.padded_width = blocking.padded(width), blocking.padded(self.width)
        self.query_tile = self._tile(query, query.shape, self.rows, self.depth, sums_over=-1)
        self.key_tile = self._tile(key, query.shape, blocking.keys, self.depth, sums_over=-1)
        self.value_tile = self._tile(value, query.shape, self.padded_width, blocking.keys, sums_over=-2)

        self.peak, self.total = k.variable(k.constant(F32, -math.inf)), k.variable(k.constant(F32, 0))
        self.sums = [k.variable(self.matrices.zeros()) for _ in range(0, self.padded_width, self.matrix.n)]

    def _tile(self, load: Loader, query_shape: Shape, outer: int, inner: int, sums_over: int) -> Tile:
        def locate(_batch: Size, along: Size, position: Size) -> tuple[None, Index]:
            batch = list(self.batch_index)
            if batch:  # a group of the query's heads shares each of the others'
                batch[-1] = batch[-1] // (query_shape[-3] // load.shape[-3])
            return None, (*batch, *((along, position) if sums_over == -1 else (position, along)))

        other = -3 - sums_over
        along_inner = is_faster(load, sums_over, than=other)
        factor = Factor(load, locate, along_inner, load.shape[sums_over if along_inner else other])
        return Tile(self.k, factor, (outer, inner), (load.shape[other], load.shape[sums_over]), DType.FLOAT16)

    def attend(self) -> None:
        k, block = self.k, self.blocking.keys
        blocks = ceil_div(self.keys, block)
        if self.op.causal:
            visible = ((self.shift + k.integer(self.first_row + self.rows + block - 1)) // block).call(
                Glsl.UMin, k.integer(blocks)
            )
        else:
            visible = k.integer(blocks)
        query_words = self.query_tile.fetch(self.batch, self.first_row, 0)
        tiles = self.key_tile, self.value_tile
        held = [[k.variable(zero) for zero in tile.zeros] for tile in tiles]

        def fetch(first: Size) -> None:
            fetched = self.key_tile.fetch(self.batch, first, 0), self.value_tile.fetch(self.batch, 0, first)
            for variables, words in zip(held, fetched, strict=True):
                for variable, word in zip(variables, words, strict=True):
                    variable.set(word)

        with k.when(k.guard(0, blocks)[0]):
            fetch(0)
        queries = self._query_fragments(query_words)
        with k.loop(0, visible, turns=blocks) as counter:
            first = k.bind(counter, blocks) * block
            k.barrier()
            for tile, variables, start in zip(tiles, held, (self.key_start, self.value_start), strict=True):
                tile.stash([variable.get() for variable in variables], self.shared, start)
            k.barrier()
            with k.when(counter + 1 < visible):
                fetch(k.bind(counter + 1, blocks) * block)
            self._score(queries)
            self._weigh(self._masked(self._own_quads(block // 4), first))
            self._add_values()

    def _query_fragments(self, words: list[Register]) -> list[Handle]:
        tile, row = self.query_tile, self.subgroup * self.matrix.m
        tile.stash(words, self.shared, self.key_start)
        self.k.barrier()
        offsets = [
            self.k.integer(self.key_start + tile.offset(row, at))
            for at in range(0, self.depth, self.matrix.k)
        ]
        return [
            self.matrices.load_left(self.shared, offset, tile.pitch, tile.along_inner) for offset in offsets
        ]

    def _score(self, queries: list[Handle]) -> None:
        """Leaves this subgroup's scores in its scratch memory."""
        k, tile, matrices = self.k, self.key_tile, self.matrices
        columns = range(0, self.blocking.keys, self.matrix.n)
        scores = [matrices.zeros() for _ in columns]
        for step, query in enumerate(queries):
            for at, column in enumerate(columns):
                offset = k.integer(self.key_start + tile.offset(column, step * self.matrix.k))
                keys = matrices.load_right(self.shared, offset, tile.pitch, not tile.along_inner)
                scores[at] = matrices.multiply_add(query, keys, scores[at])
        self._spill(scores)

    def _spill(self, fragments: Sequence[Handle]) -> None:
        for at, fragment in enumerate(fragments):
            offset = self.k.integer(self.scratch + at * self.matrix.n // 4)
            self.matrices.store(fragment, self.shared, offset, pitch(self.blocking.keys // 4))
        self.k.barrier(subgroup=True)

    def _own_quads(self, quads: int) -> Run:
        """This thread's part of its row of what was spilled, which is `quads` wide."""
        share = quads // self.team
        start = self.scratch + self.line * pitch(self.blocking.keys // 4) + self.member * share
        words = [word for at in range(share) for word in self.shared[self.k.integer(start + at)].scalars()]
        self.k.barrier(subgroup=True)
        return unpack(Format.FLOAT32, words, len(words))

    def _masked(self, scores: Run, first_key: Size) -> Run:
        k, start = self.k, first_key + self.member * len(scores)
        count, row = math.gcd(8, content(self.keys)), k.clamp(self.row, self.queries)
        for at in range(0, len(scores), count):
            run = k.clamp((start + at) // count, self.keys // count) * count + lane(count)
            index = (*self.batch_index, row, run)
            entries = [load(broadcast_index(index, load.shape), count) for load in self.score_operands]
            columns = zip(scores[at : at + count], *entries, strict=True)
            scores[at : at + count] = [finished(self.op, dot, others) for dot, *others in columns]
        ragged = content(self.keys) % self.blocking.keys != 0
        limits = [k.integer(self.keys)] * ragged + [self.shift + k.integer(self.row + 1)] * self.op.causal
        if not limits:
            return scores
        limit = limits[0] if len(limits) == 1 else limits[0].call(Glsl.UMin, limits[1])
        room = (limit - k.integer(start)).bitcast(I32)
        return [(room > at).select(score, -math.inf) for at, score in enumerate(scores)]

    def _weigh(self, scores: Run) -> None:
        """Leaves the block's weights in scratch memory, and shrinks the sums so far to match them."""
        k, earlier = self.k, self.peak.get()
        (peak,) = all_reduce(k, [reduce(greater, scores, earlier)], greater, self.team, self.matrix.m)
        base = peak.eq(-math.inf).select(0, peak)
        weights, factor = [(score - base).call(Glsl.Exp) for score in scores], (earlier - base).call(Glsl.Exp)
        self.peak.set(peak)
        self.total.set(self.total.get() * factor + reduce(Register.__add__, weights))
        weight_pitch, factor_pitch = pitch(self.blocking.keys // 8), pitch(self.matrix.n // 4)
        start = self.scratch + self.line * weight_pitch + self.member * (len(weights) // 8)
        for at in range(len(weights) // 8):
            self.shared[k.integer(start + at)] = vector(pack(Format.FLOAT16, weights[8 * at : 8 * at + 8]))
        # Which elements of a fragment a thread holds is opaque, so the rows' factors come as a fragment too.
        factors = self.scratch + self.matrix.m * weight_pitch
        for first in range(0, self.matrix.n // 4, self.team):
            needed, quad = k.guard(first + self.member, self.matrix.n // 4)
            with k.when(needed):
                self.shared[k.integer(factors + self.line * factor_pitch + quad)] = vector(
                    pack(Format.FLOAT32, [factor] * 4)
                )
        k.barrier(subgroup=True)
        shrink = self.matrices.load_sums(self.shared, k.integer(factors), factor_pitch)
        for sums in self.sums:
            sums.set(self.matrices.scale(sums.get(), shrink))

    def _add_values(self) -> None:
        k, tile, matrices = self.k, self.value_tile, self.matrices
        for key in range(0, self.blocking.keys, self.matrix.k):
            weights = matrices.load_left(
                self.shared, k.integer(self.scratch + key // 8), pitch(self.blocking.keys // 8), True
            )
            for at, sums in enumerate(self.sums):
                offset = k.integer(self.value_start + tile.offset(at * self.matrix.n, key))
                values = matrices.load_right(self.shared, offset, tile.pitch, not tile.along_inner)
                sums.set(matrices.multiply_add(weights, values, sums.get()))

    def store_results(self, store: Storer) -> None:
        k, at_once = self.k, self.blocking.keys // self.matrix.n
        (total,) = all_reduce(k, [self.total.get()], Register.__add__, self.team, self.matrix.m)
        scale = total.eq(0).select(0 if self.op.zero_fully_masked_rows else math.nan, 1 / total)
        in_rows, row = k.guard(self.row, self.queries)
        k.barrier(subgroup=True)
        for first in range(0, len(self.sums), at_once):
            self._spill([sums.get() for sums in self.sums[first : first + at_once]])
            results = self._own_quads(self.blocking.keys // 4)
            count = math.gcd(8, content(self.width))
            start = first * self.matrix.n + self.member * len(results)
            for at in range(0, len(results), count):
                inside, run = k.guard((start + at) // count, self.width // count)
                with k.when(all_of(in_rows, inside)):
                    index = (*self.batch_index, row, run * count + lane(count))
                    store(index, [result * scale for result in results[at : at + count]])
