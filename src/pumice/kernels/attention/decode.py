"""Attention with a workgroup for each query: for decoding, and for a cache on devices without tensor cores.

Teams of threads take keys in turn. A team's members each hold a stretch of the query and of the result, and
the team keeps its own running maximum and sum. The teams meet once, at the end.
"""

import math
from collections.abc import Sequence
from functools import reduce

from pumice.ir import Index, Size
from pumice.ir.indexing import broadcast_index, unflatten
from pumice.ir.ops import Attention
from pumice.ir.symbolic import ceil_div, hint, product
from pumice.kernels.access import Loader, Run, Storer, lane
from pumice.kernels.attention.scores import finished, first_query, greater, score_operands
from pumice.kernels.reduce import power_of_two
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.spirv import F32, Glsl, Register, all_reduce

MOST_WIDTH = 512
_LARGEST_TEAM = 16
_RUNS_IN_FLIGHT = 4


def row_attention(k: TensorKernel, op: Attention, operands: Sequence[Loader], store: Storer) -> None:
    workgroup = _Workgroup(k, op, operands)
    workgroup.attend()
    workgroup.store_results(store)


class _Workgroup:
    def __init__(self, k: TensorKernel, op: Attention, operands: Sequence[Loader]) -> None:
        self.k, self.op = k, op
        self.query, self.key, self.value, _, self.start = op.split(operands)
        self.score_operands = score_operands(op, operands)
        rows, width = self.query.shape[:-1], max(hint(self.query.shape[-1]), hint(self.value.shape[-1]))
        self.count = math.gcd(8, hint(self.query.shape[-1]), hint(self.value.shape[-1]))
        self.team = 1 if k.device.software else min(power_of_two(width // self.count), _LARGEST_TEAM)
        is_busy = hint(product(rows)) >= 4 * k.device.cores
        threads = 8 if k.device.software else k.device.reduction_threads(128 if is_busy else 512)
        self.teams = threads // self.team
        group, thread = k.launch(product(rows), threads, subgroups=True)
        self.own_team, self.member = thread // self.team, thread % self.team
        self.row = unflatten(group, rows)
        self.batch = list(self.row[:-1])
        if self.batch:  # a group of the query's heads shares each of the others'
            self.batch[-1] = self.batch[-1] // (self.query.shape[-3] // self.key.shape[-3])
        self.peak, self.total = k.variable(k.constant(F32, -math.inf)), k.variable(k.constant(F32, 0))
        self.sums = [
            k.variable(k.constant(F32, 0)) for _ in range(len(self._stretch(self.value)) * self.count)
        ]

    def attend(self) -> None:
        k, keys = self.k, self.key.shape[-2]
        visible = k.integer(keys)
        if self.op.causal:
            visible = visible.call(Glsl.UMin, first_query(k, self.start, keys) + k.integer(self.row[-1] + 1))
        query = self._load(self.query, self.row)
        at_once = max(_RUNS_IN_FLIGHT // len(self._stretch(self.key)), 1)
        step = at_once * self.teams
        with k.loop(0, visible, step, turns=ceil_div(keys, step)) as first:
            wanted = [first + k.integer(turn * self.teams + self.own_team) for turn in range(at_once)]
            places = [k.bind(x.call(Glsl.UMin, visible - 1), keys) for x in wanted]
            with k.loads_only():
                for place in places:
                    self._load(self.key, (*self.batch, place))
                    self._load(self.value, (*self.batch, place))
            scores = self._scores(query, places)
            self._add(
                [(x < visible).select(score, -math.inf) for x, score in zip(wanted, scores, strict=True)],
                places,
            )

    def _scores(self, query: Run, places: Sequence[Size]) -> Run:
        keys = [self._load(self.key, (*self.batch, place)) for place in places]
        parts = [reduce(Register.__add__, map(Register.__mul__, query, key)) for key in keys]
        dots = all_reduce(self.k, parts, Register.__add__, self.team)
        entries = [
            [load(broadcast_index((*self.row, place), load.shape), 1)[0] for load in self.score_operands]
            for place in places
        ]
        return [finished(self.op, dot, others) for dot, others in zip(dots, entries, strict=True)]

    def _add(self, scores: Run, places: Sequence[Size]) -> None:
        earlier = self.peak.get()
        peak = reduce(greater, scores, earlier)
        base = peak.eq(-math.inf).select(0, peak)
        weights, factor = [(score - base).call(Glsl.Exp) for score in scores], (earlier - base).call(Glsl.Exp)
        self.peak.set(peak)
        self.total.set(reduce(Register.__add__, weights, self.total.get() * factor))
        values = [self._load(self.value, (*self.batch, place)) for place in places]
        for total, *column in zip(self.sums, *values, strict=True):
            total.set(reduce(Register.__add__, map(Register.__mul__, weights, column), total.get() * factor))

    def store_results(self, store: Storer) -> None:
        k, own = self.k, self.peak.get()
        (peak,) = all_reduce(k, [own], greater, self.teams, self.team)
        factor = (own - peak.eq(-math.inf).select(0, peak)).call(Glsl.Exp)
        for number, (inside, position) in enumerate(self._stretch(self.value)):
            parts = [self.total, *self.sums[number * self.count : (number + 1) * self.count]]
            total, *sums = all_reduce(
                k, [x.get() * factor for x in parts], Register.__add__, self.teams, self.team
            )
            scale = total.eq(0).select(0 if self.op.zero_fully_masked_rows else math.nan, 1 / total)
            with k.when(all_of(inside, k.guard(self.own_team, 1)[0])):
                store((*self.row, position), [x * scale for x in sums])

    def _stretch(self, tensor: Loader) -> list[tuple[Condition, Size]]:
        """This thread's runs of a row. One that lies outside has a valid position all the same."""
        k, runs = self.k, hint(tensor.shape[-1]) // self.count
        wanted = [first + self.member for first in range(0, runs, self.team)]
        return [(k.guard(x, runs)[0], k.clamp(x, runs) * self.count + lane(self.count)) for x in wanted]

    def _load(self, tensor: Loader, row: Index) -> Run:
        runs = [(inside, tensor((*row, at), self.count)) for inside, at in self._stretch(tensor)]
        return [x if inside is None else inside.select(x, 0) for inside, run in runs for x in run]
