"""Elementwise work: each thread takes a run or a few of the result."""

from collections.abc import Iterator
from contextlib import contextmanager

from pumice.ir import Index
from pumice.ir.indexing import unflatten
from pumice.ir.symbolic import ceil_div, hint
from pumice.kernels.access import Loader, Storer, lane, run_length
from pumice.kernels.tensor_kernel import TensorKernel

_RUNS_WHEN_LARGE, _LARGE_GROUPS = 4, 16


def pointwise(k: TensorKernel, load: Loader, store: Storer) -> None:
    if store.type.numel == 0:
        return
    count = run_length(store.type.numel, store.itemsize)
    runs, threads = store.type.numel // count, min(256, k.device.max_threads)
    # One access a thread would leave too few in flight to keep the memory busy.
    each = (
        _RUNS_WHEN_LARGE
        if hint(runs) >= _LARGE_GROUPS * k.device.cores * threads and not k.device.software
        else 1
    )
    group, thread = k.launch(ceil_div(runs, threads * each), threads)
    loaded = []
    for turn in range(each):
        position = (group * each + turn) * threads + thread
        index = unflatten(k.clamp(position, runs) * count + lane(count), store.shape, store.order)
        loaded.append((k.guard(position, runs)[0], index, load(index, count)))
    for inside, index, run in loaded:
        with k.when(inside):
            store(index, run)


@contextmanager
def own_run(k: TensorKernel, tensor: Loader | Storer, count: int) -> Iterator[Index]:
    """Launch a thread for every `count` elements of `tensor`, in memory order, and give it their index."""
    runs, threads = tensor.type.numel // count, min(256, k.device.max_threads)
    group, thread = k.launch(ceil_div(runs, threads), threads)
    inside, run = k.guard(group * threads + thread, runs)
    with k.when(inside):
        yield unflatten(run * count + lane(count), tensor.shape, tensor.order)
