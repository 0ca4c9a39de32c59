"""Device memory, handed out from large blocks. An allocation is given back when nothing refers to it."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from pumice.errors import OutOfMemoryError
from pumice.vulkan.binding import chain, check, create, ref, vk
from pumice.vulkan.context import Context
from pumice.vulkan.instance import instance

ALIGNMENT = 256
_BLOCK_BYTES = 2 << 20
_LARGEST_SHARED = 1 << 30
_HOST_ALLOCATION = 0x80


def aligned(size: int) -> int:
    return max(-(-size // ALIGNMENT), 1) * ALIGNMENT


class Block:
    """One buffer over one piece of memory."""

    def __init__(
        self, context: Context, size: int, on_host: bool, imported: tuple[int, object] | None = None
    ) -> None:
        """`imported` is the address of the process's own pages to use, and what keeps them alive."""
        lib, ffi, device = vk.lib, vk.ffi, context.handle
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        self.size, self.free, self.on_host = size, [(0, size)], on_host
        description, pages = vk.VkBufferCreateInfo(size=size, usage=usage), _HOST_ALLOCATION
        if imported:
            chain(description, external := vk.VkExternalMemoryBufferCreateInfo(handleTypes=pages))
        self.buffer = create("Buffer", device, description)
        context.own(self, context.destroyer("Buffer", self.buffer))
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, self.buffer, needs)
        allowed = needs.memoryTypeBits & (_importable_types(context, imported[0]) if imported else -1)
        kind = _memory_type(context, allowed, on_host)
        info = vk.VkMemoryAllocateInfo(allocationSize=size if imported else needs.size, memoryTypeIndex=kind)
        flags = vk.VkMemoryAllocateFlagsInfo(flags=vk.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        chain(info, flags)
        if imported:
            external = vk.VkImportMemoryHostPointerInfoEXT(handleType=pages)
            external.pHostPointer = ffi.cast("void*", imported[0])
            chain(flags, external)
        memory = ffi.new("VkDeviceMemory*")
        check(lib.vkAllocateMemory(device, ref(info), ffi.NULL, memory), f"allocate {size:,} bytes")
        context.own(
            self, lambda: (lib.vkFreeMemory(device, memory[0], ffi.NULL), imported)
        )  # which outlives it
        check(lib.vkBindBufferMemory(device, self.buffer, memory[0], 0), "bind memory")
        query = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
        self.address: int = lib.vkGetBufferDeviceAddress(device, ref(query))
        if on_host and not imported:
            pointer = ffi.new("void**")
            check(lib.vkMapMemory(device, memory[0], 0, size, 0, pointer), "map memory")
            self.mapped = np.frombuffer(ffi.buffer(pointer[0], size), np.uint8)

    @property
    def is_empty(self) -> bool:
        return self.free == [(0, self.size)]

    def take(self, size: int) -> int | None:
        for position, (start, end) in enumerate(self.free):
            if end - start >= size:
                self.free[position : position + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        position = bisect.bisect(self.free, (start, end))
        if position < len(self.free) and self.free[position][0] == end:
            end = self.free.pop(position)[1]
        if position > 0 and self.free[position - 1][1] == start:
            position -= 1
            start = self.free.pop(position)[0]
        self.free.insert(position, (start, end))


class Allocation:
    def __init__(self, block: Block, offset: int, size: int, heap: Heap | None = None) -> None:
        self.block, self.offset, self.size = block, offset, size
        self.address = block.address + offset
        self._heap = heap

    def span(self, start: int = 0, size: int | None = None) -> Span:
        return Span(self, start, self.size - start if size is None else size)

    @cached_property
    def mapped(self) -> npt.NDArray[np.uint8]:
        return self.block.mapped[self.offset : self.offset + self.size]

    def __del__(self) -> None:
        # The collector may run inside `Heap.allocate`, so only leave a note.
        if self._heap is not None:
            self._heap.returned.append((self.block, self.offset, self.offset + aligned(self.size)))


class Span(NamedTuple):
    """Part of an allocation, which it keeps alive."""

    allocation: Allocation
    start: int
    size: int

    @property
    def address(self) -> int:
        return self.allocation.address + self.start

    @property
    def mapped(self) -> npt.NDArray[np.uint8]:
        return self.allocation.mapped[self.start : self.start + self.size]


class Heap:
    """Memory of one kind: the device's own, or coherent host memory that the device can reach."""

    def __init__(self, context: Context, on_host: bool, spare_bytes: int) -> None:
        """Empty blocks are kept up to `spare_bytes`, because the driver is slow to make them."""
        self._context, self._on_host, self._spare_bytes = context, on_host, spare_bytes
        self._blocks: list[Block] = []
        self.returned: deque[tuple[Block, int, int]] = deque()

    @property
    def used_bytes(self) -> int:
        self.trim(self._spare_bytes)
        return sum(block.size - sum(end - start for start, end in block.free) for block in self._blocks)

    @property
    def reserved_bytes(self) -> int:
        """What the driver has given, used or not."""
        return sum(block.size for block in self._blocks)

    def allocate(self, size: int) -> Allocation:
        padded, limit = aligned(size), self._context.physical.properties11.maxMemoryAllocationSize
        if padded > limit:
            name = self._context.physical.name
            raise OutOfMemoryError(f"{size:,} bytes are needed in one piece; {name} allows {limit:,}")
        with self._context.lock:
            if self.returned:
                self.trim(self._spare_bytes)
            for block in self._blocks:
                # A small tenant would keep a large block from being freed.
                if (
                    block.free
                    and padded <= block.size <= max(_BLOCK_BYTES, 2 * padded)
                    and (offset := block.take(padded)) is not None
                ):
                    return Allocation(block, offset, size, self)
            block = Block(self._context, max(padded, _BLOCK_BYTES), self._on_host)
            self._blocks.append(block)
            return Allocation(block, block.take(padded) or 0, size, self)

    def allocate_together(self, sizes: Sequence[int]) -> list[Allocation]:
        """For many that live equally long: they get blocks that they fill exactly."""
        batches: list[list[int]] = []
        for size in sizes:
            if not batches or sum(batches[-1]) + size > _LARGEST_SHARED:
                batches.append([])
            batches[-1].append(size)
        allocations = []
        for batch in batches:
            total = sum(map(aligned, batch))
            if len(batch) == 1 or total < _BLOCK_BYTES:
                allocations += [self.allocate(size) for size in batch]
                continue
            with self._context.lock:
                self._blocks.append(block := Block(self._context, total, self._on_host))
                allocations += [
                    Allocation(block, block.take(aligned(size)) or 0, size, self) for size in batch
                ]
        return allocations

    def find(self, address: int, size: int) -> Allocation | None:
        """Part of what is allocated already. It does not keep that from being given back."""
        holders = (x for x in self._blocks if x.address <= address <= x.address + x.size - size)
        return next((Allocation(block, address - block.address, size) for block in holders), None)

    def trim(self, spare: int) -> None:
        """Take back what was returned, and free the empty blocks beyond `spare` bytes."""
        with self._context.lock:
            emptied = False
            while self.returned:
                block, start, end = self.returned.popleft()
                block.give_back(start, end)
                emptied |= block.is_empty
            if emptied or not spare:
                for block in [block for block in self._blocks if block.is_empty]:
                    spare -= block.size
                    if spare < 0:
                        self._blocks.remove(block)


def _importable_types(context: Context, address: int) -> int:
    found, query = (
        vk.VkMemoryHostPointerPropertiesEXT(),
        instance().function("vkGetMemoryHostPointerPropertiesEXT"),
    )
    check(query(context.handle, _HOST_ALLOCATION, vk.ffi.cast("void*", address), ref(found)), "import memory")
    return int(found.memoryTypeBits)


def _memory_type(context: Context, allowed: int, on_host: bool) -> int:
    local, visible = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
    coherent = visible | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
    memory = context.physical.memory
    # The host reads uncached memory very slowly. Vulkan guarantees the last choice of each list.
    for wanted in (coherent | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, coherent) if on_host else (local, 0):
        for index in range(memory.memoryTypeCount):
            if allowed >> index & 1 and memory.memoryTypes[index].propertyFlags & wanted == wanted:
                return index
    raise OutOfMemoryError(f"{context.physical.name} has no memory that suits a buffer")
