"""Taint tracking: which thread queued the work that faulted, and which memory holds its consequences.

Nobody knows whether queued work faults until it has run. So what it reads and writes is logged, and the log
is replayed afterwards. Nothing is logged unless work that may fault is in flight, or a fault is unresolved.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

from pumice.vulkan import Allocation, Device
from pumice.vulkan.queue import Queue

Collect: TypeAlias = Callable[[], Exception | None]
"""Asked once, after the work has run, for the error that its kernels found."""


class _Report:
    """One fault, the thread that queued its work, and the threads that have been told of it."""

    def __init__(self, error: Exception, owner: threading.Thread) -> None:
        self._kind, self._message, self.owner = type(error), str(error), owner
        self.told: set[threading.Thread] = set()

    def is_news_to(self, thread: threading.Thread) -> bool:
        """Whether to raise it in `thread`. Once its owner has been told, it counts as a caught error."""
        return thread not in self.told and self.owner not in self.told

    def error_for(self, thread: threading.Thread) -> Exception:
        origin = "" if thread is self.owner else f", in work that the thread {self.owner.name} queued"
        return self._kind(self._message + origin)


_Taint: TypeAlias = dict[_Report, bool]
"""The faults behind an allocation's contents. True marks a result that eager PyTorch would never have given,
which stays unreadable. False marks memory that was changed in place, which is usable once the fault is known.
"""
_Entry: TypeAlias = tuple[int, threading.Thread, Collect | None, list[_Taint], int, Sequence[int]]


class TaintLog:
    """One device's queued work, oldest first."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._lock = queue, threading.RLock()
        self._entries: deque[_Entry] = deque()
        self._replayed = 0
        self._suspects: deque[None] = deque()
        """An item for each entry that may fault. Unlike a count, it is safe to change without the lock."""
        self._live: set[weakref.ref[_Report]] = set()
        self._untold: dict[threading.Thread, list[_Report]] = {}

    def add(
        self,
        ticket: int,
        memories: Sequence[Allocation],
        made: int = 0,
        changed: Sequence[int] = (),
        collect: Collect | None = None,
    ) -> None:
        """Log work that fills the last `made` of `memories`, and reads the others.

        It also writes those at the positions in `changed`.
        """
        if collect:
            self._suspects.append(None)
        if self._suspects or self._live:
            taints = [memory.taint for memory in memories]
            self._entries.append((ticket, threading.current_thread(), collect, taints, made, changed))
            if self._queue.finished > self._replayed:
                self.replay()

    def overwritten(self, memory: Allocation) -> None:
        """Its contents no longer depend on any queued work."""
        self.add(0, [memory], made=1)

    def replay(self) -> None:
        """Spread the faults of the work that has finished."""
        with self._lock:
            entries, finished = self._entries, self._queue.finished
            while entries and entries[0][0] <= finished:
                _, thread, collect, taints, made, changed = entries.popleft()
                error = collect() if collect else None
                if error is not None or self._live:
                    self._spread(thread, error, taints, len(taints) - made, changed)
                if collect:
                    self._suspects.pop()  # last, so that the log never looks clean to other threads too soon
            self._replayed = finished

    def check(self, read: Sequence[Allocation]) -> None:
        """Raise a fault behind the memory that this thread has `read`, or else one of its own."""
        if not (self._suspects or self._live):
            return
        thread = threading.current_thread()
        with self._lock:
            self.replay()
            behind = [pair for memory in read for pair in memory.taint.items()]
            reports = [report for report, is_result in behind if is_result or report.is_news_to(thread)]
            reports += self._untold.pop(thread, ())
            for report in reports:
                report.told.add(thread)
        if reports:
            raise reports[0].error_for(thread)

    def _spread(
        self,
        thread: threading.Thread,
        error: Exception | None,
        taints: list[_Taint],
        first_made: int,
        changed: Sequence[int],
    ) -> None:
        merged: _Taint = {}
        for report, is_result in (pair for taint in taints[:first_made] for pair in taint.items()):
            if is_result or report.is_news_to(thread):
                merged[report] = is_result or merged.get(report, False)
        if error is not None:
            merged[self._report(error, thread)] = True
        for taint in taints[first_made:]:
            taint.clear()
            taint.update(merged)
        for position in changed:
            taints[position].clear()
            taints[position].update(dict.fromkeys(merged, False))

    def _report(self, error: Exception, owner: threading.Thread) -> _Report:
        report = _Report(error, owner)
        self._live.add(weakref.ref(report, self._live.discard))
        self._untold = {thread: x for thread, x in self._untold.items() if thread.is_alive()}
        self._untold.setdefault(owner, []).append(report)
        return report


_logs: weakref.WeakKeyDictionary[Device, TaintLog] = weakref.WeakKeyDictionary()


def log_of(device: Device) -> TaintLog:
    return _logs.get(device) or _logs.setdefault(device, TaintLog(device.queue))
