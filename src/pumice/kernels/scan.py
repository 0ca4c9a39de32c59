"""Running sums, products and extremes."""

from collections.abc import Iterator
from functools import partial

from pumice.ir import Index, Scalar
from pumice.ir.indexing import unflatten
from pumice.ir.scalar import identity
from pumice.ir.symbolic import ceil_div, hint, product
from pumice.kernels.access import Loader, Storer
from pumice.kernels.math import scalar
from pumice.kernels.reduce import power_of_two
from pumice.kernels.tensor_kernel import TensorKernel, all_of
from pumice.spirv import exclusive_scan

_LEAST_SHARE = 8


def scan(k: TensorKernel, kind: Scalar, axis: int, load: Loader, store: Storer) -> None:
    """A team shares a row. Each thread totals its stretch, learns what precedes it, and runs it again."""
    shape, dtype = load.shape, load.type.dtype.arithmetic
    kept = [other for other in load.order if other != axis]
    rows, width, threads = (
        product(shape[other] for other in kept),
        shape[axis],
        k.device.reduction_threads(256),
    )
    busy = hint(rows) >= k.device.cores * threads
    team = 1 if busy else min(power_of_two(ceil_div(hint(width), _LEAST_SHARE)), threads)
    group, thread = k.launch(ceil_div(rows, threads // team), threads, subgroups=team > 1)
    has_row, row = k.guard(group * (threads // team) + thread // team, rows)
    start, share = unflatten(row, shape, kept), ceil_div(width, team)
    combine, nothing = partial(scalar.apply, kind, dtype), scalar.literal(k, identity(kind, dtype), dtype)
    running = k.variable(nothing)

    def advance() -> Iterator[Index]:
        for step in k.each(share, unroll=0):
            inside, position = k.guard(thread % team * share + step, width)
            with k.when(all_of(has_row, inside)):
                index = (*start[:axis], position, *start[axis + 1 :])
                running.set(combine(running.get(), load(index, 1)[0]))
                yield index

    if team > 1:
        for _ in advance():
            pass
        running.set(exclusive_scan(k, running.get(), nothing, combine, team))
    for index in advance():
        store(index, [running.get()])
