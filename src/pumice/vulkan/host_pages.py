"""The process's own memory, imported so that the device reaches it without a copy."""

import mmap
import weakref
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from pumice.errors import DeviceError
from pumice.vulkan.binding import vk
from pumice.vulkan.block import Block
from pumice.vulkan.context import Context
from pumice.vulkan.memory import Allocation

_KERNEL_ALIGNMENT = 16
_MOST_BYTES = 512 << 20
"""Imported pages cannot be swapped out, so results that the caller keeps may tie up only this much."""


class _Pages(NamedTuple):
    mapping: mmap.mmap
    memory: Allocation


class HostPages:
    """Each method gives None where the driver cannot import memory, and the caller then copies."""

    def __init__(self, context: Context, is_limited: bool = True) -> None:
        """Unless it `is_limited`, the limit only bounds the free pages that are kept."""
        self._context, self._alignment, self._is_limited = (
            context,
            context.physical.import_alignment,
            is_limited,
        )
        self._imported: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()
        """The pages made for lending, by the host's address. An allocation keeps its pages mapped."""
        self.start_afresh()

    def find(self, array: npt.NDArray[Any]) -> Allocation | None:
        """The memory of `array`, if it lies in pages that were lent, and so needs no import."""
        if not _is_plain(array):
            return None
        with self._context.lock:
            address, imported = array.ctypes.data, list(self._imported.items())
        for start, memory in imported:
            if start <= address <= start + memory.size - array.nbytes:
                return Allocation(memory.block, memory.offset + address - start, array.nbytes)
        return None

    def adopt(self, array: npt.NDArray[Any]) -> Allocation | None:
        """The memory of `array`, if it lies in a PyTorch storage that another back end has pinned.

        An import takes longer than a copy. So it is made only for a storage that comes again, and is kept
        until that dies.
        """
        if (storage := _pinned_storage(array)) is None:
            return None
        start = storage.data_ptr()
        with self._context.lock:
            seen, kept = self._adopted.get(storage, (None, None))
            if seen == start and kept is None:  # through a view that does not keep the storage alive
                pages = vk.ffi.buffer(vk.ffi.cast("void*", start), storage.nbytes())
                kept = self.borrow(np.frombuffer(pages, np.uint8))
            self._adopted[storage] = start, (kept := kept if seen == start else None)
        return kept and Allocation(kept.block, kept.offset + array.ctypes.data - start, array.nbytes)

    def borrow(self, array: npt.NDArray[Any]) -> Allocation | None:
        """The memory of `array`, which must stay as it is until the device is done with it."""
        address = array.ctypes.data
        if not (_is_plain(array) and 0 < self._alignment <= mmap.PAGESIZE):
            return None
        offset = address % self._alignment
        size = -(-(offset + array.nbytes) // self._alignment) * self._alignment
        try:
            block = Block(self._context, size, on_host=True, imported=(address - offset, array))
        except DeviceError:  # drivers refuse some kinds of page, such as a file's
            return None
        return Allocation(block, offset, array.nbytes)

    def lend(self, size: int) -> tuple[Allocation, npt.NDArray[np.uint8]] | None:
        """Memory for a result, and its bytes. It is used again once no array refers to it."""
        self._context.require()
        with self._context.lock:
            fitting = [pages for pages in list(self._free) if size <= len(pages.mapping) <= 2 * size]
            if fitting:
                self._free.remove(fitting[-1])
            pages = fitting[-1] if fitting else self._new_pages(size)
        if pages is None:
            return None
        contents = np.frombuffer(pages.mapping, np.uint8, size)
        weakref.finalize(contents, self._free.append, pages).atexit = False
        return pages.memory, contents

    def start_afresh(self) -> None:
        """Pages that are free, or lent until now, are not used again."""
        self._free: list[_Pages] = []
        self._adopted: weakref.WeakKeyDictionary[Any, tuple[int, Allocation | None]] = (
            weakref.WeakKeyDictionary()
        )
        self._bytes = 0

    def _new_pages(self, size: int) -> _Pages | None:
        while self._free and self._bytes + size > _MOST_BYTES:
            self._bytes -= len(self._free.pop(0).mapping)
        if not self._alignment or (self._is_limited and self._bytes + size > _MOST_BYTES):
            return None
        try:
            mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except OSError:
            return None
        memory = self.borrow(contents := np.frombuffer(mapping, np.uint8))
        if memory is None:
            return None
        self._bytes += size
        self._imported[contents.ctypes.data] = memory
        return _Pages(mapping, memory)


def _pinned_storage(array: npt.NDArray[Any]) -> Any:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_pinned = hasattr(owner, "untyped_storage") and _is_plain(array) and owner.is_pinned()
    return owner.untyped_storage() if is_pinned else None


def _is_plain(array: npt.NDArray[Any]) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative and array.ctypes.data % _KERNEL_ALIGNMENT == 0
