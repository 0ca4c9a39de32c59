"""The memory behind "vk" tensors. What is freed is reused at once, which the queue's order makes safe."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from pumice.errors import OutOfMemoryError
from pumice.pytorch.compat import hooks
from pumice.runtime.taint import TaintLog, log_of
from pumice.vulkan import Allocation, Device, open_device

_LEAST_BYTES = 512
_free: defaultdict[int, list[Allocation]] = defaultdict(list)


class _Usage:
    allocated = 0
    cached = 0
    most_cached = 0


@cache
def device() -> Device:
    opened = open_device()
    _Usage.most_cached = opened.info.memory_bytes // 8
    return opened


@cache
def taint_log() -> TaintLog:
    return log_of(device())


class StorageOwner:
    """Ties device memory to a PyTorch storage, and returns it to the free list when that dies."""

    __slots__ = ("memory",)

    def __init__(self, memory: Allocation) -> None:
        self.memory = memory
        _Usage.allocated += memory.size

    def __del__(self, usage: type[_Usage] = _Usage, free: Any = _free) -> None:  # globals may be gone at exit
        size = self.memory.size
        usage.allocated -= size
        if size in free and usage.cached + size <= usage.most_cached:
            usage.cached += size
            free[size].append(self.memory)


def size_class(nbytes: int) -> int:
    """Rounds up, by at most an eighth, so that freed memory fits other tensors."""
    step = max(_LEAST_BYTES, 1 << max(nbytes.bit_length() - 4, 0))
    return max(-(-nbytes // step), 1) * step


def take(size: int) -> StorageOwner:
    """Memory from the free list, or else from the device. `size` is a size class."""
    try:
        memory = _free[size].pop()
        _Usage.cached -= size
    except IndexError:
        try:
            memory = device().allocate(size)
        except OutOfMemoryError:
            empty_cache()
            memory = device().allocate(size)
    return StorageOwner(memory)


def allocated_bytes() -> int:
    return _Usage.allocated


def empty_cache() -> None:
    _free.clear()
    _Usage.cached = 0
    device().release_spare_memory()


def new_storage(nbytes: int) -> torch.UntypedStorage:
    buffer = take(size_class(nbytes))
    taint_log().overwritten(buffer.memory)  # it may have held a faulty result
    return hooks.storage_over(buffer, nbytes)


def empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    nbytes = _checked_extent(tuple(shape), tuple(strides)) * dtype.itemsize
    return hooks.tensor_over(new_storage(nbytes), 0, shape, strides, dtype)


@lru_cache(maxsize=1024)
def _checked_extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    torch.empty_strided(shape, strides, device="meta")  # which raises PyTorch's own errors
    return extent(shape, strides)


def memory_of(tensor: Tensor) -> Allocation:
    """The allocation behind the tensor's whole storage."""
    storage = tensor.untyped_storage()
    if (buffer := getattr(storage, "_buffer", None)) is not None:
        return buffer.memory  # type: ignore[no-any-return]
    # PyTorch makes storages of its own over parts of others, to slice and to pickle them.
    if (found := device().local_heap.find(storage.data_ptr(), storage.nbytes())) is None:
        raise RuntimeError('this "vk" tensor has a storage that Pumice did not allocate')
    return found


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, gaps included."""
    return (
        0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    )


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The axes from the slowest to the fastest, if the elements have neither gaps nor overlaps."""
    order, step = sorted(range(len(shape)), key=lambda axis: -strides[axis]), 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != step and 0 not in shape:
            return None
        step *= shape[axis]
    return order
