"""An open command buffer, so that many small dispatches share one submit."""

from pumice.vulkan.barriers import Hazards
from pumice.vulkan.commands import CommandBuffer, Dispatch, Recorder, Transfer, Update, encode
from pumice.vulkan.context import Context
from pumice.vulkan.queue import Queue

ENOUGH_WORK = 32
"""In small dispatches. Until there is this much, or anything else is queued, the device is not told."""


class Stream:
    """Commands wait only for those that they conflict with. Hold `lock` while adding some."""

    def __init__(self, context: Context, recorder: Recorder, queue: Queue) -> None:
        self.lock, self._recorder, self._queue = context.lock, recorder, queue
        self.require = context.require
        self._open: CommandBuffer | None = None
        self._kept: list[object] = []
        self._hazards, self._work = Hazards(), 0.0
        queue.before_submit = self.flush

    def add(self, command: Dispatch | Transfer | Update) -> None:
        """The caller keeps what it uses alive, through `added`."""
        if self._open is None:
            self._open = self._recorder.begin(())
            self._hazards.restart_with(command)
        elif not self._hazards.admit(command):
            self._recorder.barrier(self._open)  # before the hazards are forgotten, so Ctrl-C cannot lose it
            self._hazards.restart_with(command)
        encode(self._open.handle, command)

    def added(self, work: float, keep: object) -> int:
        """`keep` lives until the commands so far have run. Returns their ticket."""
        if self._open is None:
            return self._queue.submitted
        self._kept.append(keep)
        self._work += work
        ticket = self._queue.submitted + 1
        if self._work >= ENOUGH_WORK:
            self.flush()
        return ticket

    def flush(self) -> None:
        if self._open is None:
            return
        with self.lock:
            self._queue.make_room()  # first, so that Ctrl-C during that wait loses nothing
            buffer, kept = self._open, self._kept
            self._open, self._kept, self._work = None, [], 0.0
            if buffer is not None:
                self._recorder.end(buffer, for_host=True)
                self._queue.submit([buffer], kept)

    def discard(self) -> None:
        self._open, self._kept = None, []
