"""Times commands by the device's timestamps, or by the host's clock where the queue has none."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise

from pumice.vulkan.binding import vk
from pumice.vulkan.commands import Command, CommandBuffer, Recorder
from pumice.vulkan.context import Context
from pumice.vulkan.queue import Queue


class Clock:
    def __init__(self, context: Context, recorder: Recorder, queue: Queue) -> None:
        self._context, self._recorder, self._queue = context, recorder, queue
        self.bits = context.physical.timestamp_bits

    def measure(
        self, commands: Sequence[Command], before: Sequence[CommandBuffer] = (), keep: object = None
    ) -> list[float]:
        """Run what comes `before`, then `commands`, and return the seconds that each of those took."""
        return [self.seconds(*ticks) for ticks in pairwise(self.timed(commands, before, keep)[1]())]

    def total(self, buffer: CommandBuffer, keep: object = None) -> float:
        """Run it, and return its seconds. Those in which it waits behind other processes do not count."""
        if not self.bits:
            start = time.perf_counter()
            self._queue.wait(self._queue.submit([buffer], keep))
            return time.perf_counter() - start
        (first, read_first), (last, read_last) = self._stamped([]), self._stamped([])
        self._queue.wait(self._queue.submit([first, buffer, last], (read_first, read_last, keep)))
        return self.seconds(*read_first(), *read_last())

    def seconds(self, earlier: int, later: int) -> float:
        """Negative if `later` came first. The counter wraps: Intel's 36 bits do about once an hour."""
        if not self.bits:
            return (later - earlier) * 1e-9
        half = 1 << self.bits - 1
        period = float(self._context.physical.properties.limits.timestampPeriod)
        return ((later - earlier + half) % (2 * half) - half) * period * 1e-9

    def timed(
        self, commands: Sequence[Command], before: Sequence[CommandBuffer] = (), keep: object = None
    ) -> tuple[int, Callable[[], list[int]]]:
        """Queue them. Returns the ticket, and what reads the clock's ticks before them and after each."""
        if not self.bits:
            return self._timed_by_host(commands, before, keep)
        buffer, read_ticks = self._stamped(commands)
        ticket = self._queue.submit([*before, buffer], (read_ticks, keep))

        def read() -> list[int]:
            self._queue.wait(ticket)
            return read_ticks()

        return ticket, read

    def _stamped(self, commands: Sequence[Command]) -> tuple[CommandBuffer, Callable[[], list[int]]]:
        """Also what reads the ticks once they have run. It owns their pool, so the queue must keep it."""
        context, count = self._context, len(commands) + 1
        info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        context.require()
        ticks = vk.ffi.new("uint64_t[]", count)
        pool = context.create(ticks, "QueryPool", info)

        def read() -> list[int]:
            flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
            result = vk.lib.vkGetQueryPoolResults(context.handle, pool, 0, count, 8 * count, ticks, 8, flags)
            context.check(result, "read timestamps")
            return list(ticks)

        return self._recorder.record(commands, pool), read

    def _timed_by_host(
        self, commands: Sequence[Command], before: Sequence[CommandBuffer], keep: object
    ) -> tuple[int, Callable[[], list[int]]]:
        """Each command is waited for, so its time includes a submit's."""
        ticks = []
        for buffers in [before, *([self._recorder.record([command])] for command in commands)]:
            self._queue.wait(ticket := self._queue.submit(buffers, keep))
            ticks.append(time.perf_counter_ns())
        return ticket, lambda: ticks
