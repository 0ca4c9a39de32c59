"""One thread for each run of the result."""

from collections.abc import Iterator
from contextlib import contextmanager

from pumice.ir import Index
from pumice.ir.indexing import unflatten
from pumice.ir.symbolic import ceil_div
from pumice.kernels.access import Loader, Storer, lane, run_length
from pumice.kernels.tensor_kernel import TensorKernel


def pointwise(k: TensorKernel, load: Loader, store: Storer) -> None:
    if store.type.numel == 0:
        return
    count = run_length(store.type.numel, store.itemsize)
    with own_run(k, store, count) as index:
        store(index, load(index, count))


@contextmanager
def own_run(k: TensorKernel, tensor: Loader | Storer, count: int) -> Iterator[Index]:
    """Launch a thread for every `count` elements of `tensor`, in memory order, and give it their index."""
    runs, threads = tensor.type.numel // count, min(256, k.device.max_threads)
    group, thread = k.launch(ceil_div(runs, threads), threads)
    inside, run = k.guard(group * threads + thread, runs)
    with k.when(inside):
        yield unflatten(run * count + lane(count), tensor.shape, tensor.order)
