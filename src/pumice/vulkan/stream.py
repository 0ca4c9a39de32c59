"""Commands that wait to share a submit."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from pumice.vulkan.barriers import Hazards
from pumice.vulkan.commands import CommandBuffer, Dispatch, Recorder, Transfer, Update, encode
from pumice.vulkan.context import Context
from pumice.vulkan.queue import Queue

_ENOUGH_COMMANDS = 64
_FIRST_COST, _MOST_COST = 1 / 64, 1 / 8
"""Shares of the time that one submit may take. After a wait the device is idle, so it gets work soon.
Submits cost the host time, so each later one holds more."""
_REMEMBERED = 128
"""Batches, which is several steps of a large model."""
_Entry: TypeAlias = tuple[Callable[[Any], Dispatch | Transfer | Update], Any, object]


class Stream:
    """Commands wait only for those that they conflict with. Hold `lock` while adding some.

    They are built and recorded together, just before their submit. One loop keeps that code and the
    driver's in the CPU's caches, from which PyTorch would evict it between two operators.
    A batch of dispatches that keeps coming with the same arguments, as in a loop, is not recorded again.
    """

    def __init__(self, context: Context, recorder: Recorder, queue: Queue) -> None:
        self.lock, self._recorder, self._queue = context.lock, recorder, queue
        self.require = context.require
        self._pending: list[_Entry] = []
        self._cost, self._enough_cost = 0.0, _FIRST_COST
        self._seen: OrderedDict[int, tuple[Hashable, CommandBuffer] | None] = OrderedDict()
        """By their hashes. Most batches never return, so one is kept only at its second coming."""
        queue.before_submit = self.flush

    def add(self, command: Transfer | Update) -> None:
        self.defer(_as_it_is, command, 0.0, None)

    def defer(self, build: Callable[[Any], Any], source: Sequence[Any], cost: float, keep: object) -> int:
        """Adds the command `build(source)`, and returns its ticket. `keep` lives until it has run.

        Equal sources must give equal commands.
        """
        self._pending.append((build, source, keep))
        self._cost += cost
        ticket = self._queue.submitted + 1
        if self._cost >= self._enough_cost or len(self._pending) >= _ENOUGH_COMMANDS:
            later = min(self._enough_cost + _FIRST_COST, _MOST_COST)
            self.flush()
            self._enough_cost = later
        return ticket

    def flush(self) -> int:
        """Returns the ticket of all the work so far. After Ctrl-C, the next flush records it afresh."""
        self._enough_cost = _FIRST_COST
        if not self._pending:
            return self._queue.submitted
        self.require()
        with self.lock:
            self._queue.retire_finished()  # while it is still in the CPU's caches
            while batch := self._pending.copy():
                self._queue.make_room()
                buffer = self._buffer_for(batch)
                if self._pending == batch:  # unless a finalizer has used the stream meanwhile
                    self._pending, self._cost = [], 0.0
                    self._queue.submit([buffer], batch)
            return self._queue.submitted

    def discard(self) -> None:
        self._pending = []

    def _buffer_for(self, batch: Sequence[_Entry]) -> CommandBuffer:
        key = tuple([(build, *source) for build, source, _ in batch if build is not _as_it_is])
        if len(key) < len(batch):  # a copy names a buffer, which may be destroyed
            return self._recorded(batch)
        seen, digest = self._seen, hash(key)
        is_repeat, kept = digest in seen, seen.pop(digest, None)
        if kept is None or kept[0] != key:
            kept = key, self._recorded(batch)
        seen[digest] = kept if is_repeat else None
        if len(seen) > _REMEMBERED:
            seen.popitem(last=False)
        return kept[1]

    def _recorded(self, batch: Sequence[_Entry]) -> CommandBuffer:
        recorder, hazards = self._recorder, Hazards()
        buffer = recorder.begin(())
        for build, source, _ in batch:
            if not hazards.admit(command := build(source)):
                recorder.barrier(buffer)
                hazards.restart_with(command)
            encode(buffer.handle, command)
        recorder.end(buffer, for_host=True)
        return buffer


def _as_it_is(command: Transfer | Update) -> Transfer | Update:
    return command
