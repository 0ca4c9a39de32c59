"""An open device: its memory, pipelines, commands and queue."""

import atexit
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from pumice.errors import OutOfMemoryError
from pumice.vulkan.binding import check, create, vk
from pumice.vulkan.commands import Command, CommandBuffer, Recorder
from pumice.vulkan.context import Context
from pumice.vulkan.host_pages import HostPages
from pumice.vulkan.memory import Allocation, Heap
from pumice.vulkan.physical import DeviceInfo, PhysicalDevice, select
from pumice.vulkan.pipeline import Pipelines
from pumice.vulkan.queue import Queue
from pumice.vulkan.stream import Stream

T = TypeVar("T")
_opened: dict[DeviceInfo, "Device"] = {}
_opening = threading.Lock()


class Device:
    def __init__(self, info: DeviceInfo, physical: PhysicalDevice) -> None:
        self.info, self.capabilities = info, physical.capabilities
        self.identity = physical.identity
        self.shares_host_memory = info.kind in ("integrated", "software")
        self._context = context = Context(physical)
        self.queue, self.recorder, self.pipelines = Queue(context), Recorder(context), Pipelines(context)
        self.local_heap = Heap(context, on_host=False, spare_bytes=info.memory_bytes // 8)
        self.host_heap = Heap(context, on_host=True, spare_bytes=256 << 20)
        self.stream = Stream(context, self.recorder, self.queue)
        self.host_pages = HostPages(context)
        atexit.register(context.close)

    def allocate(self, size: int, on_host: bool = False) -> Allocation:
        heap = self.host_heap if on_host else self.local_heap
        return self._with_room(lambda: heap.allocate(size))

    def allocate_together(self, sizes: Sequence[int]) -> list[Allocation]:
        return self._with_room(lambda: self.local_heap.allocate_together(sizes))

    def release_spare_memory(self) -> None:
        self.queue.drain()
        self.local_heap.trim(spare=0)
        self.host_heap.trim(spare=0)

    def _with_room(self, allocate: Callable[[], T]) -> T:
        try:
            return allocate()
        except OutOfMemoryError:
            self.release_spare_memory()
            return allocate()

    def run(self, commands: Sequence[Command], keep: object = None) -> int:
        """Record and queue commands that are needed only once. Returns their ticket."""
        return self.queue.submit([self.recorder.record(commands)], keep)

    def measure(self, commands: Sequence[Command], before: Sequence[CommandBuffer] = ()) -> list[float]:
        """Run what comes `before`, then `commands`, and return the seconds that each of those took."""
        handle, count = self._context.handle, len(commands) + 1
        info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        pool, ticks = create("QueryPool", handle, info), vk.ffi.new("uint64_t[]", count)
        self.queue.wait(self.queue.submit([*before, self.recorder.record(commands, pool)]))
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        result = vk.lib.vkGetQueryPoolResults(handle, pool, 0, count, 8 * count, ticks, 8, flags)
        self._context.destroyer("QueryPool", pool)()
        check(result, "read timestamps")
        period = self._context.physical.properties.limits.timestampPeriod * 1e-9
        return [(ticks[at + 1] - ticks[at]) * period for at in range(len(commands))]


def open_device(wanted: int | str | DeviceInfo | None = None) -> Device:
    """The device that `wanted` names, or else `PUMICE_DEVICE` does, or else the best. Each opens once."""
    info, physical = select(wanted)
    with _opening:
        if info not in _opened:
            _opened[info] = Device(info, physical)
            if info.kind == "software":
                message = f"{info.name} is a software Vulkan device: it computes on the CPU, and is slow"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        return _opened[info]
