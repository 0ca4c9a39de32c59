"""Reductions over the same rows, and what follows from them, in one kernel: softmax and every norm."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from pumice.ir import Index, Scalar, Size
from pumice.ir.indexing import unflatten
from pumice.ir.scalar import identity
from pumice.ir.symbolic import ceil_div, hint, product
from pumice.kernels.access import Loader, Run, Storer, lane, run_length
from pumice.kernels.math import scalar
from pumice.kernels.tensor_kernel import Condition, TensorKernel
from pumice.spirv import all_reduce

_UNROLLED_STEPS = 8
"""A row that each thread covers in this many runs stays in registers between the reductions."""
_STEPS_WHEN_BUSY = 4


@dataclass(frozen=True)
class Reduction:
    kind: Scalar
    load: Loader
    publish: Callable[[Run], None]
    """Takes the row's result, which later loaders then see."""


def reduce_rows(
    k: TensorKernel, axes: Sequence[int], reductions: Sequence[Reduction], load: Loader, store: Storer
) -> None:
    """Run `reductions` in turn, then store `load`, which has one element for each row or all of its own."""
    rows = _Rows(k, reductions[0].load, axes, store.itemsize)
    for reduction in reductions:
        reduction.publish(rows.reduce(reduction.kind, reduction.load))
    with k.when(rows.inside):
        if all(store.shape[axis] == 1 for axis in axes):
            with k.when(k.guard(rows.member, 1)[0]):
                store(rows.index, load(rows.index, rows.row_lanes))
        else:
            for inside, index in rows.sweep():
                with k.when(inside):
                    store(index, load(index, rows.count))


class _Rows:
    """Shares rows out to teams of threads.

    A run lies along the axis that is fastest in memory. If that is reduced, a team's threads are neighbours;
    if not, neighbours take neighbouring rows, and a run spans several rows.
    """

    def __init__(self, k: TensorKernel, source: Loader, axes: Sequence[int], itemsize: int) -> None:
        self.k, self.shape = k, source.shape
        moving = [axis for axis in source.order if self.shape[axis] != 1]
        self.reduced = [axis for axis in moving if axis in axes]
        kept = [axis for axis in moving if axis not in axes]
        along_rows = moving[-1] in axes
        self.count = run_length(self.shape[moving[-1]], itemsize)
        self.row_lanes, self.column_lanes = (1, self.count) if along_rows else (self.count, 1)
        rows = product(self.shape[axis] for axis in kept) // self.row_lanes
        self.width = product(self.shape[axis] for axis in self.reduced) // self.column_lanes

        is_wide = along_rows and hint(self.width) > 256 * _UNROLLED_STEPS
        most = k.device.reduction_threads(1024 if is_wide else 256)
        busy = hint(rows) * hint(self.width) >= k.device.cores * most * _STEPS_WHEN_BUSY or along_rows
        wanted = power_of_two(ceil_div(hint(self.width), _STEPS_WHEN_BUSY if busy else 1))
        self.team = min(wanted, most if along_rows else most // min(8, power_of_two(hint(rows))))
        threads = max(self.team, most // 2) if along_rows else most
        teams = threads // self.team
        group, thread = k.launch(ceil_div(rows, teams), threads, subgroups=self.team > 1)
        if along_rows:
            self.spacing, team, self.member = 1, thread // self.team, thread % self.team
        else:
            self.spacing, team, self.member = teams, thread % teams, thread // teams
        # Spare teams repeat the last row, because every thread must reach the barriers.
        self.inside = k.guard(group * teams + team, rows)[0]
        row = k.clamp(group * teams + team, rows)
        self.index = unflatten(row * self.row_lanes + lane(self.row_lanes), self.shape, kept)

    def sweep(self) -> Iterator[tuple[Condition, Index]]:
        """This thread's runs of its row. One that lies outside has a valid index all the same."""
        k = self.k
        for step in k.each(ceil_div(self.width, self.team), _UNROLLED_STEPS):
            position = step * self.team + self.member
            column = k.clamp(position, self.width) * self.column_lanes + lane(self.column_lanes)
            within = unflatten(column, self.shape, self.reduced)
            yield (
                k.guard(position, self.width)[0],
                tuple(a + b for a, b in zip(self.index, within, strict=True)),
            )

    def reduce(self, kind: Scalar, load: Loader) -> Run:
        k, dtype = self.k, load.type.dtype.arithmetic
        combine = partial(scalar.apply, kind, dtype)
        nothing = scalar.literal(k, identity(kind, dtype), dtype)
        totals = [k.variable(nothing) for _ in range(self.row_lanes)]
        for inside, index in self.sweep():
            run = load(index, self.count)
            for total, part in zip(
                totals, run if self.row_lanes > 1 else [reduce(combine, run)], strict=True
            ):
                total.set(combine(total.get(), part if inside is None else inside.select(part, nothing)))
        return all_reduce(k, [total.get() for total in totals], combine, self.team, self.spacing)


def power_of_two(at_least: Size) -> int:
    return 1 << max(hint(at_least) - 1, 0).bit_length()
