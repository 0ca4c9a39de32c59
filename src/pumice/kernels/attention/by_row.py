"""Attention with a workgroup for each query: for decoding.

A few threads share each key, and each holds a part of the query and of the result. Every such cluster runs
its own online softmax over its keys, and the clusters are combined once, at the end.
"""

import math
from collections.abc import Sequence
from functools import reduce

from pumice.ir import DType, Index, Size, Value
from pumice.ir.indexing import broadcast_index, row_major, unflatten
from pumice.ir.ops import Attention, PartialAttention
from pumice.ir.size_classes import likely_at_most
from pumice.ir.symbolic import ceil_div, hint, product
from pumice.kernels.attention.base import AttentionAlgorithm
from pumice.kernels.attention.new_key import NewKey, appends_one_key
from pumice.kernels.attention.scores import (
    first_query,
    max_of,
    normalizer,
    powers,
    score_of,
    score_operands,
    sink_of,
)
from pumice.kernels.operands import Loader, Storer
from pumice.kernels.reduce import power_of_two
from pumice.kernels.registry import FixedAlgorithm, Layouts, Problem, algorithm
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.kernels.vectors import Vector, element
from pumice.spirv import F32, U32, Capabilities, Glsl, Register, all_reduce

_MOST_WIDTH = 512
_MOST_THREADS_PER_KEY = 16
_VECTORS_IN_FLIGHT = 4


@algorithm(Attention)
class AttentionByRow(AttentionAlgorithm[None], FixedAlgorithm[Attention]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        """One query, or queries over a cache, whose empty part unfused matmuls would read too."""
        assert isinstance(value.op, Attention)
        query, _, values = value.operands[:3]
        is_narrow = all(isinstance(x.shape[-1], int) and x.shape[-1] <= _MOST_WIDTH for x in (query, values))
        is_decoding = value.op.shifted or query.shape[-2] == 1
        return (
            is_narrow
            and is_decoding
            and query.dtype.arithmetic is DType.FLOAT32
            and super().supports(value, device)
        )

    def rereads(self, value: Value, position: int) -> bool:
        """A single query stays in registers, so its rotary embedding needs no kernel of its own."""
        return not (position == 0 and value.operands[0].shape[-2] == 1) and super().rereads(value, position)

    def prologue_operands(
        self, value: Value, producers: Sequence[tuple[Value, ...]], device: Capabilities
    ) -> tuple[int, ...]:
        return (1, 2) if appends_one_key(value) else ()

    def emit(self, k: TensorKernel, problem: Problem[Attention], config: None) -> None:
        workgroup = _Workgroup(k, problem.op, problem.operands)
        workgroup.attend(NewKey(k, problem) if problem.prologue else None)
        workgroup.store_results(problem.store)


@algorithm(PartialAttention)
class PartialAttentionByRow(AttentionByRow):
    def layouts(self, value: Value) -> Layouts:
        return Layouts(row_major(value.rank))


class _Workgroup:
    def __init__(self, k: TensorKernel, op: Attention, operands: Sequence[Loader]) -> None:
        self.k, self.op = k, op
        self.query, self.key, self.value, _, self.start = op.split(operands)
        self.score_operands = score_operands(op, operands)
        rows, width = self.query.shape[:-1], max(hint(self.query.shape[-1]), hint(self.value.shape[-1]))
        self.count = math.gcd(8, hint(self.query.shape[-1]), hint(self.value.shape[-1]))
        self.threads_per_key = (
            1 if k.device.software else min(power_of_two(width // self.count), _MOST_THREADS_PER_KEY)
        )
        is_busy = k.device.software or likely_at_most(4 * k.device.cores, product(rows))
        threads = 8 if k.device.software else k.device.reduction_threads(128 if is_busy else 512)
        self.keys_per_step = threads // self.threads_per_key
        self.shares = op.shares if isinstance(op, PartialAttention) else 1
        group, thread = k.launch(product(rows) * self.shares, threads, subgroups=True)
        group, self.share = group // self.shares, group % self.shares
        self.key_slot, self.rank = thread // self.threads_per_key, thread % self.threads_per_key
        self.row = unflatten(group, rows)
        self.batch, self.sink = list(self.row[:-1]), sink_of(op, operands, self.row[:-1])
        if self.batch:  # a group of the query's heads shares each of the others'
            self.heads_per_key = self.query.shape[-3] // self.key.shape[-3]
            self.batch[-1] = self.batch[-1] // self.heads_per_key
        self.row_max, self.row_sum = k.variable(k.constant(F32, -math.inf)), k.variable(k.constant(F32, 0))
        self.acc = [
            k.variable(k.constant(F32, 0)) for _ in range(len(self._own_vectors(self.value)) * self.count)
        ]

    def attend(self, new: NewKey | None) -> None:
        k, keys = self.k, self.key.shape[-2]
        visible = k.integer(keys)
        if self.op.causal:
            shift = first_query(k, self.start, self.row[:-1], keys)
            visible = visible.call(Glsl.UMin, shift + k.integer(self.row[-1] + 1))
        query = self._load(self.query, self.row)
        if new is not None:
            is_visible = k.integer(new.place) < visible
            self._append(query, new, is_visible)
            visible = visible - is_visible.to(U32)
        at_once = max(_VECTORS_IN_FLIGHT // len(self._own_vectors(self.key)), 1)
        step = at_once * self.keys_per_step
        start, stride = k.integer(self.share * step), self.shares * step
        with k.loop(start, visible, stride, trip_count=ceil_div(keys, stride)) as first:
            wanted = [
                first + k.integer(iteration * self.keys_per_step + self.key_slot)
                for iteration in range(at_once)
            ]
            numbers = [x.call(Glsl.UMin, visible - 1) for x in wanted]
            places = [k.bind(x if new is None else new.skipped(x), keys) for x in numbers]
            with k.loads_only():
                for place in places:
                    self._load(self.key, (*self.batch, place))
                    self._load(self.value, (*self.batch, place))
            scores = self._scores(query, [self._load(self.key, (*self.batch, x)) for x in places], places)
            self._online_softmax(
                [(x < visible).select(score, -math.inf) for x, score in zip(wanted, scores, strict=True)],
                [self._load(self.value, (*self.batch, x)) for x in places],
            )

    def _append(self, query: Vector, new: NewKey, is_visible: Register) -> None:
        """The first cluster attends to the new key. In the first head of a group, it also stores it."""
        k, is_first = self.k, self.k.guard(self.key_slot + self.share, 1)[0]
        key, value = (self._load(x, (*self.batch, 0)) for x in new.updates)
        (score,) = self._scores(query, [key], [new.place])
        counts = is_visible if is_first is None else is_visible & is_first
        self._online_softmax([counts.select(score, -math.inf)], [[counts.select(x, 0) for x in value]])
        leads = k.guard(self.row[-2] % self.heads_per_key, 1)[0] if self.batch else None
        with k.when(all_of(new.is_valid, is_first, leads)):
            for update, store in zip(new.updates, new.storers, strict=True):
                for inside, at in self._own_vectors(update):
                    with k.when(inside):
                        store((*self.batch, new.place, at), update((*self.batch, 0, at), self.count))

    def _scores(self, query: Vector, keys: Sequence[Vector], places: Sequence[Size]) -> Vector:
        parts = [reduce(Register.__add__, map(Register.__mul__, query, key)) for key in keys]
        dots = all_reduce(self.k, parts, Register.__add__, self.threads_per_key)
        entries = [
            [load(broadcast_index((*self.row, place), load.shape), 1)[0] for load in self.score_operands]
            for place in places
        ]
        return [score_of(self.op, dot, others) for dot, others in zip(dots, entries, strict=True)]

    def _online_softmax(self, scores: Vector, values: Sequence[Vector]) -> None:
        old_max = self.row_max.get()
        row_max = reduce(max_of, scores, old_max)
        *probabilities, correction = powers([*scores, old_max], row_max)
        self.row_max.set(row_max)
        self.row_sum.set(reduce(Register.__add__, probabilities, self.row_sum.get() * correction))
        for row_sum, *column in zip(self.acc, *values, strict=True):
            row_sum.set(
                reduce(
                    Register.__add__, map(Register.__mul__, probabilities, column), row_sum.get() * correction
                )
            )

    def store_results(self, store: Storer) -> None:
        k, own = self.k, self.row_max.get()
        (row_max,) = all_reduce(k, [own], max_of, self.keys_per_step, self.threads_per_key)
        (correction,), row = powers([own], row_max), (*self.row[:-1], self.row[-1] + self.share)
        for number, (inside, position) in enumerate(self._own_vectors(self.value)):
            parts = [self.row_sum, *self.acc[number * self.count : (number + 1) * self.count]]
            row_sum, *acc = all_reduce(
                k,
                [x.get() * correction for x in parts],
                Register.__add__,
                self.keys_per_step,
                self.threads_per_key,
            )
            if self.shares == 1:
                scale = normalizer(self.op, row_sum, row_max, self.sink)
                acc = [x * scale for x in acc]
            with k.when(all_of(inside, k.guard(self.key_slot, 1)[0])):
                store((*row, position), acc)
        if self.shares > 1:
            with k.when(k.guard(self.key_slot + self.rank, 1)[0]):
                for at, statistic in enumerate((row_max, row_sum), hint(self.value.shape[-1])):
                    store((*row, at), [statistic])

    def _own_vectors(self, tensor: Loader) -> list[tuple[Condition, Size]]:
        """This thread's vectors of a row. One past the end has a clamped position, and a false condition."""
        k, vectors = self.k, hint(tensor.shape[-1]) // self.count
        wanted = [first + self.rank for first in range(0, vectors, self.threads_per_key)]
        return [
            (k.guard(x, vectors)[0], k.clamp(x, vectors) * self.count + element(self.count)) for x in wanted
        ]

    def _load(self, tensor: Loader, row: Index) -> Vector:
        vectors = [(inside, tensor((*row, at), self.count)) for inside, at in self._own_vectors(tensor)]
        return [x if inside is None else inside.select(x, 0) for inside, vector in vectors for x in vector]
