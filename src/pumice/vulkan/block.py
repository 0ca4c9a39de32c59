"""A piece of memory from the driver, the buffer over it, and which of its ranges are free."""

import bisect
from typing import Any

import numpy as np

from pumice.errors import OutOfMemoryError
from pumice.vulkan.binding import chain, check, ref, vk
from pumice.vulkan.context import Context
from pumice.vulkan.instance import instance

ALIGNMENT = 256
"""Also the largest unit in which memory that is not coherent may have to be flushed."""
_HOST_ALLOCATION = 0x80
_MEMORY = ("VkDeviceMemory", "vkAllocateMemory", "vkFreeMemory")


def aligned(size: int) -> int:
    return max(-(-size // ALIGNMENT), 1) * ALIGNMENT


class Block:
    """One buffer over one piece of memory."""

    def __init__(
        self, context: Context, size: int, on_host: bool, imported: tuple[int, object] | None = None
    ) -> None:
        """`imported` is the address of the process's own pages to use, and what keeps them alive."""
        lib, ffi, device = vk.lib, vk.ffi, context.handle
        _check_limits(context, size)
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        self.size, self.free, self.on_host = size, [(0, size)], on_host
        self.taints: dict[int, dict[Any, bool]] = {}
        """Each allocation's, by its offset."""
        description, pages = vk.VkBufferCreateInfo(size=size, usage=usage), _HOST_ALLOCATION
        if imported:
            chain(description, external := vk.VkExternalMemoryBufferCreateInfo(handleTypes=pages))
        self.buffer = context.create(self, "Buffer", description)
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, self.buffer, needs)
        allowed = needs.memoryTypeBits & (_importable_types(context, imported[0]) if imported else -1)
        kind = memory_type(context, allowed, on_host, must_cohere=bool(imported))
        properties = context.physical.memory.memoryTypes[kind].propertyFlags
        self.is_coherent = bool(properties & vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT)
        info = vk.VkMemoryAllocateInfo(allocationSize=size if imported else needs.size, memoryTypeIndex=kind)
        flags = vk.VkMemoryAllocateFlagsInfo(flags=vk.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        chain(info, flags)
        if imported:
            external = vk.VkImportMemoryHostPointerInfoEXT(handleType=pages)
            external.pHostPointer = ffi.cast("void*", imported[0])
            chain(flags, external)
        action = (
            f"allocate {size:,} bytes {'of host memory for' if on_host else 'on'} {context.physical.name}"
        )
        self._context, self._memory = context, context.make(self, _MEMORY, info, action, keep=imported)
        context.blocks.add(self)
        check(lib.vkBindBufferMemory(device, self.buffer, self._memory, 0), "bind memory")
        query = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
        self.address: int = lib.vkGetBufferDeviceAddress(device, ref(query))
        if on_host and not imported:
            pointer = ffi.new("void**")
            check(lib.vkMapMemory(device, self._memory, 0, size, 0, pointer), "map memory")
            self.mapped = np.frombuffer(ffi.buffer(pointer[0], size), np.uint8)

    def synchronize(self, function: Any, start: int, size: int) -> None:
        """Flush or invalidate the host's cache of a range."""
        first = start - start % ALIGNMENT
        part = vk.VkMappedMemoryRange(memory=self._memory, offset=first, size=aligned(start + size - first))
        check(function(self._context.handle, 1, ref(part)), "synchronise mapped memory")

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


def _check_limits(context: Context, size: int) -> None:
    physical = context.physical
    if size > (limit := physical.properties11.maxMemoryAllocationSize):
        raise OutOfMemoryError(f"{size:,} bytes are needed in one piece; {physical.name} allows {limit:,}")
    if len(context.blocks) >= (limit := physical.properties.limits.maxMemoryAllocationCount):
        raise OutOfMemoryError(f"{physical.name} allows only {limit:,} pieces of memory, and all are in use")


def _importable_types(context: Context, address: int) -> int:
    found, query = (
        vk.VkMemoryHostPointerPropertiesEXT(),
        instance().function("vkGetMemoryHostPointerPropertiesEXT"),
    )
    check(query(context.handle, _HOST_ALLOCATION, vk.ffi.cast("void*", address), ref(found)), "import memory")
    return int(found.memoryTypeBits)


def memory_type(context: Context, allowed: int, on_host: bool, must_cohere: bool = False) -> int:
    local, visible = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
    coherent = visible | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
    cached = (coherent if must_cohere else visible) | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
    memory = context.physical.memory
    # The host reads uncached memory very slowly. Vulkan guarantees the last choice of each list.
    for wanted in (coherent | cached, cached, coherent) if on_host else (local, 0):
        for index in range(memory.memoryTypeCount):
            if allowed >> index & 1 and memory.memoryTypes[index].propertyFlags & wanted == wanted:
                return index
    raise OutOfMemoryError(f"{context.physical.name} has no memory that suits a buffer")
