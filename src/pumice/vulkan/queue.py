"""The device's queue. Each submit gets a ticket: the value that a timeline semaphore reaches when it ends."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from pumice.vulkan.binding import chain, check, create, ref, vk
from pumice.vulkan.commands import CommandBuffer
from pumice.vulkan.context import Context

_MOST_IN_FLIGHT = 16
"""Bounds the memory that a loop of calls can tie up by running ahead of the device."""
_POLL_SECONDS = 0.01
"""A short wait polls, because waking from sleep can take as long as a small model does."""
_WAIT_NANOSECONDS = 100_000_000
"""Python handles Ctrl-C between waits."""


class Queue:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._queue = vk.ffi.new("VkQueue*")
        vk.lib.vkGetDeviceQueue(context.handle, context.physical.queue_family, 0, self._queue)
        info = vk.VkSemaphoreCreateInfo()
        timeline = vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        chain(info, timeline)
        self._semaphore = vk.ffi.new("VkSemaphore*", create("Semaphore", context.handle, info))
        context.own(self, context.destroyer("Semaphore", self._semaphore[0]))
        self._signal = vk.ffi.new("uint64_t*")
        self._values = vk.VkTimelineSemaphoreSubmitInfo(signalSemaphoreValueCount=1)
        self._values.pSignalSemaphoreValues = self._signal
        self._submit = vk.VkSubmitInfo(signalSemaphoreCount=1)
        self._submit.pSignalSemaphores = self._semaphore
        chain(self._submit, self._values)
        self._polls = not context.physical.capabilities.software  # which needs the core for its own work
        self._in_flight: deque[tuple[int, object]] = deque()
        self.submitted = self._finished = 0
        self.before_submit: Callable[[], None] = lambda: None

    def submit(self, buffers: Sequence[CommandBuffer], keep: object = None) -> int:
        """Queue `buffers`. They and `keep`, which holds the memory they use, live until they have run."""
        handles = vk.ffi.new("VkCommandBuffer[]", [buffer.handle for buffer in buffers])
        with self._context.lock:
            self.before_submit()
            if len(self._in_flight) >= _MOST_IN_FLIGHT:
                self.wait(self._in_flight[0][0])
            self._signal[0] = ticket = self.submitted + 1
            self._submit.commandBufferCount, self._submit.pCommandBuffers = len(buffers), handles
            check(vk.lib.vkQueueSubmit(self._queue[0], 1, ref(self._submit), vk.ffi.NULL), "queue commands")
            self.submitted = ticket
            self._in_flight.append((ticket, (buffers, keep)))
        return ticket

    def wait(self, ticket: int) -> None:
        if ticket <= self._finished:
            return
        lib, device, value = vk.lib, self._context.handle, vk.ffi.new("uint64_t*")
        deadline, result = time.perf_counter() + _POLL_SECONDS, 0
        while value[0] < ticket and result == 0 and time.perf_counter() < deadline and self._polls:
            result = lib.vkGetSemaphoreCounterValue(device, self._semaphore[0], value)
        if value[0] < ticket and result == 0:
            value[0], result = ticket, lib.VK_TIMEOUT
            fields = (vk.VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, vk.ffi.NULL, 0, 1, self._semaphore, value)
            while result == lib.VK_TIMEOUT:
                result = lib.vkWaitSemaphores(
                    device, vk.ffi.new("VkSemaphoreWaitInfo*", fields), _WAIT_NANOSECONDS
                )
        check(result, "finish its work")
        with self._context.lock:
            self._finished = max(self._finished, ticket)
            while self._in_flight and self._in_flight[0][0] <= ticket:
                self._in_flight.popleft()

    def drain(self) -> None:
        self.before_submit()
        self.wait(self.submitted)
