"""Elementwise work: each thread computes one vector of the result, or a few."""

from collections.abc import Iterator
from contextlib import contextmanager

from pumice.ir import Index
from pumice.ir.indexing import unflatten
from pumice.ir.symbolic import ceil_div, hint
from pumice.kernels.operands import Loader, Storer
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.kernels.vectors import element, widest_vector

_VECTORS_WHEN_LARGE, _LARGE_GROUPS = 4, 16


def pointwise(k: TensorKernel, load: Loader, store: Storer) -> None:
    if store.type.numel == 0:
        return
    count = widest_vector(store.type.numel, store.itemsize)
    vectors, threads = store.type.numel // count, min(256, k.device.max_threads)
    # One access a thread would leave too few in flight to keep the memory busy.
    each = (
        _VECTORS_WHEN_LARGE
        if hint(vectors) >= _LARGE_GROUPS * k.device.cores * threads and not k.device.software
        else 1
    )
    group, thread = k.launch(ceil_div(vectors, threads * each), threads)
    loaded = []
    for iteration in range(each):
        position = (group * each + iteration) * threads + thread
        index = unflatten(k.clamp(position, vectors) * count + element(count), store.shape, store.order)
        loaded.append((k.guard(position, vectors)[0], index, load(index, count)))
    for inside, index, vector in loaded:
        with k.when(inside):
            store(index, vector)


@contextmanager
def own_vector(k: TensorKernel, tensor: Loader | Storer, count: int) -> Iterator[Index]:
    """Launch a thread for every `count` elements of `tensor`, in memory order, and give it their index."""
    vectors, threads = tensor.type.numel // count, min(256, k.device.max_threads)
    group, thread = k.launch(ceil_div(vectors, threads), threads)
    inside, vector = k.guard(group * threads + thread, vectors)
    with k.when(inside):
        yield unflatten(vector * count + element(count), tensor.shape, tensor.order)
