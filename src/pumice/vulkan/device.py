"""An open device: its memory, pipelines, commands and queue."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy.typing as npt

from pumice.errors import OutOfMemoryError
from pumice.spirv import Capabilities
from pumice.vulkan.binding import chain, ref, vk
from pumice.vulkan.block import memory_type
from pumice.vulkan.buffer_limits import largest_allocation
from pumice.vulkan.clock import Clock
from pumice.vulkan.commands import Command, Recorder
from pumice.vulkan.context import Context
from pumice.vulkan.host_pages import HostPages
from pumice.vulkan.memory import Allocation, Heap
from pumice.vulkan.physical import DeviceInfo, PhysicalDevice
from pumice.vulkan.pipeline import Pipelines
from pumice.vulkan.queue import Queue
from pumice.vulkan.stream import Stream

S = TypeVar("S")
T = TypeVar("T")


class Device:
    def __init__(self, info: DeviceInfo, physical: PhysicalDevice) -> None:
        self.info, self.capabilities = info, physical.capabilities
        self.untimed: Capabilities | None = None
        """Once timings have changed its capabilities: what those would be without them."""
        self.identity, self.reports_cores = physical.identity, bool(physical.reported_cores)
        self.shares_host_memory = info.kind in ("integrated", "software")
        self._context = context = Context(physical)
        self.require = context.require
        self.queue, self.recorder, self.pipelines = Queue(context), Recorder(context), Pipelines(context)
        self.local_heap = Heap(
            context, False, spare_bytes=info.memory_bytes // 8, bind=self.queue.bind_sparse
        )
        self.host_heap = Heap(context, on_host=True, spare_bytes=256 << 20)
        self.stream = Stream(context, self.recorder, self.queue)
        self.clock = Clock(context, self.recorder, self.queue)
        self.host_pages, self.pinned_pages = HostPages(context), HostPages(context, is_limited=False)

    @property
    def has_failed(self) -> bool:
        return self._context.failure is not None

    @property
    def largest_allocation(self) -> int:
        return largest_allocation(self._context.physical)

    def is_idle(self) -> bool:
        return self.queue.has_finished(self.stream.flush())

    def free_bytes(self) -> int:
        """Free device memory. Other processes' use counts only where the driver reports it."""
        self.require()
        physical, used = self._context.physical, self.local_heap.used_bytes
        heap = physical.memory.memoryTypes[memory_type(self._context, -1, on_host=False)].heapIndex
        if "VK_EXT_memory_budget" not in physical.extensions:
            return max(int(physical.memory.memoryHeaps[heap].size) - used, 0)
        head, budget = vk.VkPhysicalDeviceMemoryProperties2(), vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        chain(head, budget)
        vk.lib.vkGetPhysicalDeviceMemoryProperties2(physical.handle, ref(head))
        spare = self.local_heap.reserved_bytes - used
        return max(int(budget.heapBudget[heap] - budget.heapUsage[heap]), 0) + spare

    def allocate(self, size: int, on_host: bool = False) -> Allocation:
        return self._with_room((self.host_heap if on_host else self.local_heap).allocate, size)

    def allocate_together(self, sizes: Sequence[int], on_host: bool = False) -> list[Allocation]:
        return self._with_room((self.host_heap if on_host else self.local_heap).allocate_together, sizes)

    def find_pinned(self, array: npt.NDArray[Any]) -> Allocation | None:
        """The memory of an array that lies in a pinned tensor, or in an earlier call's result."""
        return self.pinned_pages.find(array) or self.host_pages.find(array) or self.host_pages.adopt(array)

    def release_spare_memory(self) -> None:
        self.queue.drain()
        self.host_pages.start_afresh()
        self.pinned_pages.start_afresh()
        self.trim()

    def trim(self, waits: bool = True) -> None:
        """Give the driver back the blocks that nothing uses. It is safe in a finalizer unless it `waits`."""
        for heap in self.local_heap, self.host_heap:
            heap.trim(spare=0, waits=waits)

    def refuse(self, reason: str) -> None:
        """Take no more work."""
        self._context.failure = reason

    def let_go(self) -> bool:
        """Once it takes no more work: free what nobody holds. False while queued work still runs."""
        if self._context.is_closed:
            return True
        if not self.queue.has_stopped():
            return False
        self.stream.discard()
        self.host_pages.start_afresh()
        self.pinned_pages.start_afresh()
        self.trim()
        return True

    def close(self, destroys: bool) -> None:
        self._context.close(destroys)

    def _with_room(self, allocate: Callable[[S], T], wanted: S) -> T:
        try:
            return allocate(wanted)
        except OutOfMemoryError:
            pass  # a second error should not be chained to it
        self.release_spare_memory()
        return allocate(wanted)

    def run(self, commands: Sequence[Command], keep: object = None) -> int:
        """Record and queue commands that are needed only once. Returns their ticket."""
        return self.queue.submit([self.recorder.record(commands)], keep)
