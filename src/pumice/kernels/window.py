"""Sliding windows in which each thread sums up its own results: pooling and thin convolutions."""

from collections.abc import Callable, Iterator

from pumice.ir import Index, Scalar, Shape
from pumice.ir.indexing import unflatten
from pumice.ir.ops import Window
from pumice.ir.scalar import identity
from pumice.ir.symbolic import product
from pumice.kernels.access import Loader, Run, Storer, run_length
from pumice.kernels.math import scalar
from pumice.kernels.pointwise import own_run
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of

_UNROLLED_TAPS = 9


def window_reduce(k: TensorKernel, kind: Scalar, window: Window, load: Loader, store: Storer) -> None:
    leading = len(store.shape) - len(window.size)

    def taps(index: Index, count: int) -> Iterator[tuple[Condition, Run]]:
        for tap in k.each(product(window.size), _UNROLLED_TAPS):
            inside, place = tap_place(k, window, index[leading:], unflatten(tap, window.size), load.shape)
            yield inside, load((*index[:leading], *place), count)

    _accumulate(k, kind, leading, taps, store)


def direct_conv(
    k: TensorKernel, window: Window, groups: int, x: Loader, weight: Loader, store: Storer
) -> None:
    """For groups of so few channels that a tile of a matrix product would be mostly empty."""
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]

    def taps(index: Index, count: int) -> Iterator[tuple[Condition, Run]]:
        image, channel = index[:2]
        for step in k.each(inputs * product(window.size), _UNROLLED_TAPS):
            *tap, member = unflatten(step, (*window.size, inputs))
            inside, place = tap_place(k, window, index[2:], tuple(tap), x.shape)
            data = x((image, channel // outputs * inputs + member, *place), count)
            yield inside, [a * b for a, b in zip(data, weight((channel, member, *tap), count), strict=True)]

    _accumulate(k, Scalar.ADD, 2, taps, store)


def tap_place(
    k: TensorKernel, window: Window, place: Index, tap: Index, shape: Shape, clamp: bool = True
) -> tuple[Condition, Index]:
    """Whether `tap` of the window at `place` falls inside the trailing axes of `shape`, and where.

    A clamped place can be read either way: with no branches, all the taps' loads are in flight at once.
    """
    conditions, source = [], []
    for axis, size in enumerate(shape[-len(place) :]):
        position = (
            place[axis] * window.stride[axis] + tap[axis] * window.dilation[axis] - window.padding[axis]
        )
        inside, guarded = k.guard(position, size)
        conditions.append(inside)
        source.append(k.clamp(position, size) if clamp else guarded)
    return all_of(*conditions), tuple(source)


def _accumulate(
    k: TensorKernel,
    kind: Scalar,
    leading: int,
    taps: Callable[[Index, int], Iterator[tuple[Condition, Run]]],
    store: Storer,
) -> None:
    fastest = next((axis for axis in reversed(store.order) if store.shape[axis] != 1), leading)
    count = run_length(store.shape[fastest], store.itemsize) if fastest < leading else 1
    dtype = store.type.dtype.arithmetic
    nothing = scalar.literal(k, identity(kind, dtype), dtype)
    with own_run(k, store, count) as index:
        totals = [k.variable(nothing) for _ in range(count)]
        for inside, run in taps(index, count):
            for total, part in zip(totals, run, strict=True):
                taken = part if inside is None else inside.select(part, nothing)
                total.set(scalar.apply(kind, dtype, total.get(), taken))
        store(index, [total.get() for total in totals])
