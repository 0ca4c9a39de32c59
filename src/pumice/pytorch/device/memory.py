"""The memory behind "vk" tensors. What is freed is reused at once, which the queue's order makes safe."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from heapq import heappop, heappush
from typing import Any, TypeVar

import torch
from torch import Tensor

from pumice import errors
from pumice.lowering import calibrated
from pumice.pytorch.compat import hooks
from pumice.pytorch.device import indices
from pumice.pytorch.tensors import extent
from pumice.runtime.taint import TaintLog, log_of
from pumice.units import readable_bytes
from pumice.vulkan import Allocation, Device, open_device

T = TypeVar("T")
_LEAST_BYTES = 512
_SURELY_ALLOWED = 1 << 30
"""Every driver allows an allocation of this size. Rounding a larger one up could take it past the limit."""
_free: defaultdict[int, list[tuple[int, Allocation]]] = defaultdict(list)
"""A heap by address for each size class. Each turn of a loop gets the same memory, and can be replayed."""


class OutOfMemoryError(errors.OutOfMemoryError, torch.OutOfMemoryError):
    """Code that was written for CUDA catches PyTorch's class, and looks for "out of memory." in the text."""


@dataclass(slots=True)
class Usage:
    """In bytes."""

    allocated: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0
    cached: int = 0
    most_cached: int = 0
    """So much is always kept."""
    most_held: int = 0
    """More is kept while the cache and the tensors together stay within this. A training step frees most."""
    limit: int | None = None


usage = Usage()


@cache
def device() -> Device:
    opened = calibrated(open_device(indices.settle()))
    usage.most_cached = opened.info.memory_bytes // 8
    if opened.info.kind == "discrete":  # any other takes its memory from the rest of the machine
        usage.most_held = opened.info.memory_bytes * 3 // 4
    return opened


def is_open() -> bool:
    """Whether anything has used the device. Work on the CPU that only asks about memory must not open it."""
    return device.cache_info().currsize > 0


@cache
def taint_log() -> TaintLog:
    return log_of(device())


class StorageOwner:
    """Ties device memory to a PyTorch storage, and returns it to the free list when that dies."""

    __slots__ = ("memory",)

    def __init__(self, memory: Allocation) -> None:
        self.memory = memory
        usage.allocated = allocated = usage.allocated + memory.size
        if allocated > usage.peak_allocated:
            usage.peak_allocated = allocated

    def __del__(self, usage: Usage = usage, free: Any = _free, push: Any = heappush) -> None:
        """Its defaults are globals, which may be gone at exit."""
        size = self.memory.size
        usage.allocated -= size
        cached = usage.cached + size
        if size in free and (cached <= usage.most_cached or cached + usage.allocated <= usage.most_held):
            usage.cached = cached
            push(free[size], (self.memory.address, self.memory))


def size_class(nbytes: int) -> int:
    """Rounds up, by at most an eighth, so that freed memory fits other tensors."""
    step = (
        _LEAST_BYTES if nbytes > _SURELY_ALLOWED else max(_LEAST_BYTES, 1 << max(nbytes.bit_length() - 4, 0))
    )
    return max(-(-nbytes // step), 1) * step


def take(size: int) -> StorageOwner:
    return StorageOwner(reuse_or_allocate(size))


def reuse_or_allocate(size: int) -> Allocation:
    """Memory from the free list, or else from the device. `size` is a size class."""
    try:
        memory = heappop(_free[size])[1]
    except IndexError:
        return _allocate(size)
    usage.cached -= size
    return memory


def _allocate(size: int) -> Allocation:
    if usage.cached > usage.most_cached and usage.allocated + usage.cached + size > usage.most_held:
        empty_cache()  # some drivers would rather move memory to the host than refuse
    if usage.limit is not None and usage.allocated + usage.cached + size > usage.limit:
        empty_cache()
        if usage.allocated + size > usage.limit:
            raise _out_of_memory(f"{size:,} more bytes would pass this process's limit of {usage.limit:,}")
    memory = making_room(lambda: device().allocate(size))
    usage.peak_reserved = max(usage.peak_reserved, device().local_heap.reserved_bytes)
    return memory


def making_room(work: Callable[[], T]) -> T:
    """If `work` runs out of memory, it is tried once more with the cache emptied."""
    with suppress(errors.OutOfMemoryError):
        return work()
    empty_cache()
    try:
        return work()
    except errors.OutOfMemoryError as error:
        raise (error if isinstance(error, OutOfMemoryError) else _out_of_memory(str(error))) from None


def _out_of_memory(cause: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f'"vk" is out of memory. {cause}. Tensors hold {readable_bytes(usage.allocated)}.'
    )


def empty_cache() -> None:
    _free.clear()
    usage.cached = 0
    device().release_spare_memory()


def _untainted(nbytes: int) -> StorageOwner:
    buffer = take(size_class(nbytes))
    taint_log().overwritten(buffer.memory)  # it may have held a faulty result
    return buffer


def new_storage(nbytes: int) -> torch.UntypedStorage:
    return hooks.storage_over(_untainted(nbytes), nbytes)


def empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    nbytes = _checked_extent(tuple(shape), tuple(strides)) * dtype.itemsize
    return hooks.tensor_over(_untainted(nbytes), nbytes, shape, strides, dtype)


@lru_cache(maxsize=1024)
def _checked_extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    torch.empty_strided(shape, strides, device="meta")  # which raises PyTorch's own errors
    return extent(shape, strides)


def memory_of(tensor: Tensor) -> Allocation:
    """The allocation behind the tensor's whole storage."""
    storage: Any = tensor.untyped_storage()
    try:
        return storage._buffer.memory  # type: ignore[no-any-return]
    except AttributeError:
        pass  # PyTorch makes storages of its own over parts of others, to slice and to pickle them
    if (found := device().local_heap.find(storage.data_ptr(), storage.nbytes())) is None:
        raise RuntimeError('this "vk" tensor has a storage that Pumice did not allocate')
    return found


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The axes from the slowest to the fastest, if the elements have neither gaps nor overlaps."""
    order, step = sorted(range(len(shape)), key=lambda axis: -strides[axis]), 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != step and 0 not in shape:
            return None
        step *= shape[axis]
    return order
