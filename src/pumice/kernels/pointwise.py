"""Elementwise work: each thread computes one vector of each result, or a few."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pumice.ir import Index, Size
from pumice.ir.indexing import unflatten
from pumice.ir.size_classes import likely_at_most
from pumice.ir.symbolic import ceil_div, content
from pumice.kernels.operands import Loader, Result, Storer
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.kernels.vectors import element, widest_vector
from pumice.spirv import Capabilities

_THREADS = 256
_VECTORS_WHEN_LARGE, _LARGE_GROUPS = 4, 16


def pointwise(k: TensorKernel, sections: Sequence[Sequence[Result]]) -> None:
    """Each section has workgroups of its own. The results of one have the same shape and order."""
    parts = [_SectionEmitter(results, k.device) for results in sections if results[0].store.type.numel != 0]
    if not parts:
        return
    group, thread = k.launch(sum(part.groups for part in parts), parts[0].threads)
    first: Size = 0
    for part in parts:
        inside, own_group = k.guard(group - first, part.groups)
        with k.when(inside):
            part.emit(k, own_group, thread)
        first = first + part.groups


class _SectionEmitter:
    def __init__(self, results: Sequence[Result], device: Capabilities) -> None:
        self.results, self.layout = results, results[0].store
        self.width = widest_vector(self.layout.type.numel, min(x.store.itemsize for x in results))
        self.vectors, self.threads = self.layout.type.numel // self.width, min(_THREADS, device.max_threads)
        # One access a thread would leave too few in flight to keep the memory busy.
        is_large = not device.software and likely_at_most(
            _LARGE_GROUPS * device.cores * self.threads, self.vectors
        )
        self.per_thread = max(_VECTORS_WHEN_LARGE // len(results), 1) if is_large else 1
        self.groups = ceil_div(self.vectors, self.threads * self.per_thread)

    def emit(self, k: TensorKernel, group: Size, thread: Size) -> None:
        """A thread loads all before it stores, and only at its own indices: results may replace sources."""
        first, *later = (
            (group * self.per_thread + n) * self.threads + thread for n in range(self.per_thread)
        )
        has_work, first = k.guard(first, self.vectors)
        with k.when(has_work):
            loaded = []
            for position in first, *later:
                inside, position = k.guard(position, self.vectors)
                if inside is not None:  # cheaper than a branch around the loads
                    position = k.bind(inside.select(k.integer(position), k.integer(first)), self.vectors)
                index = self._index(position)
                loaded.append((inside, index, [x.load(index, self.width) for x in self.results]))
            for inside, index, vectors in loaded:
                with k.when(inside):
                    for result, vector in zip(self.results, vectors, strict=True):
                        result.store(index, vector)

    def _index(self, position: Size) -> Index:
        """Vectors lie along the result's fastest axis. In a transpose, threads follow the source's order.

        Each element of a vector is then a load of its own, and those of neighbouring threads coalesce. Two
        neighbours write side by side where they can: memory is written in sectors of 32 bytes.
        """
        shape, width = self.layout.shape, self.width
        written, read = (
            [axis for axis in order if shape[axis] != 1]
            for order in (self.layout.order, self.results[0].load.order)
        )
        if written[-1:] == read[-1:] or width == 1 or content(shape[written[-1]]) % width:
            return unflatten(position * width + element(width), shape, written)
        fastest = written[-1]
        pair = 2 if content(shape[fastest]) % (2 * width) == 0 else 1
        in_pairs = tuple(size // (pair * width) if at == fastest else size for at, size in enumerate(shape))
        index = list(unflatten(position // pair, in_pairs, read))
        index[fastest] = (index[fastest] * pair + position % pair) * width + element(width)
        return tuple(index)


@contextmanager
def own_vector(k: TensorKernel, tensor: Loader | Storer, count: int) -> Iterator[Index]:
    """Launch a thread for every `count` elements of `tensor`, in memory order, and give it their index."""
    vectors, threads = tensor.type.numel // count, min(_THREADS, k.device.max_threads)
    group, thread = k.launch(ceil_div(vectors, threads), threads)
    inside, vector = k.guard(group * threads + thread, vectors)
    with k.when(inside):
        yield unflatten(vector * count + element(count), tensor.shape, tensor.order)
