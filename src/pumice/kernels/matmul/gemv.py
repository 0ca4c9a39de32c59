"""A few rows times a matrix whose columns are contiguous. Reading that matrix once is all of the cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from pumice.ir import Index, Size
from pumice.ir.indexing import unflatten
from pumice.ir.symbolic import ceil_div, content, hint, product
from pumice.kernels.access import Loader, Run, Storer, lane
from pumice.kernels.tensor_kernel import TensorKernel, all_of
from pumice.spirv import F32, Register, all_reduce

MOST_ROWS = 8


@dataclass(frozen=True)
class GemvConfig:
    """A team of threads shares the sums of some columns. Each thread loads several runs of each at a time."""

    team: int
    columns: int
    run: int
    runs_at_once: int
    threads: int


def matvec(
    k: TensorKernel,
    sharing: GemvConfig,
    a: Loader,
    matrices: Sequence[Loader],
    publish: Callable[[Run], None],
    store: Storer,
) -> None:
    """The last matrix's product is stored. If there are two, the storer is first told the other's."""
    inner, all_columns = matrices[0].shape
    rows = [unflatten(row, a.shape[:-1]) for row in range(hint(product(a.shape[:-1])))]
    count = math.gcd(sharing.run, content(inner))
    width = math.gcd(max(sharing.columns // len(matrices), 1), content(all_columns))
    runs, bundles, teams = inner // count, all_columns // width, sharing.threads // sharing.team
    group, thread = k.launch(ceil_div(bundles, teams), sharing.threads, subgroups=sharing.team > 1)
    member, wanted = thread % sharing.team, group * teams + thread // sharing.team
    # Spare teams repeat the last columns, because every thread must reach the barriers.
    first = k.clamp(wanted, bundles) * width
    columns = [(b, first + column) for b in matrices for column in range(width)]
    results: list[Index] = [(*row, first + lane(width)) for row in rows]
    totals = [[k.variable(k.constant(F32, 0)) for _ in columns] for _ in rows]
    for index in results:
        store.prefetch(index)

    def along(position: Size) -> Size:
        return k.clamp(position, runs) * count + lane(count)

    steps = ceil_div(runs, sharing.team)
    at_once = min(sharing.runs_at_once, steps) if isinstance(steps, int) else sharing.runs_at_once
    for turn in k.each(ceil_div(steps, at_once), unroll=1):
        positions = [(turn * at_once + step) * sharing.team + member for step in range(at_once)]
        with k.loads_only():
            for position in positions:
                for b, column in columns:
                    b((along(position), column), count)
        for position in positions:
            inside = k.guard(position, runs)[0]
            for row, sums in zip(rows, totals, strict=True):
                left = a((*row, along(position)), count)
                for (b, column), total in zip(columns, sums, strict=True):
                    part = reduce(
                        Register.__add__, map(Register.__mul__, left, b((along(position), column), count))
                    )
                    total.set(total.get() + (part if inside is None else inside.select(part, 0)))
    sums_by_row = [all_reduce(k, [x.get() for x in sums], Register.__add__, sharing.team) for sums in totals]
    with k.when(all_of(k.guard(wanted, bundles)[0], k.guard(member, 1)[0])):
        for index, run in zip(results, sums_by_row, strict=True):
            publish(run[:width])
            store(index, run[-width:])
