"""An open command buffer, so that many small dispatches share one submit."""

from pumice.spirv import PUSH_BYTES
from pumice.vulkan.binding import vk
from pumice.vulkan.commands import CommandBuffer, Recorder, Update, encode
from pumice.vulkan.context import Context
from pumice.vulkan.pipeline import Pipeline
from pumice.vulkan.queue import Queue

ENOUGH_WORK = 32
"""In small dispatches. Until there is this much, or anything else is queued, the device is not told."""


class Stream:
    """Each command waits for the one before. Hold `lock` while adding those that belong together."""

    def __init__(self, context: Context, recorder: Recorder, queue: Queue) -> None:
        self.lock, self._recorder, self._queue = context.lock, recorder, queue
        self.require = context.require
        self._open: CommandBuffer | None = None
        self._kept: list[object] = []
        self._work = 0.0
        queue.before_submit = self.flush

    def update(self, command: Update) -> None:
        encode(self._next(), command)
        self._kept.append(command)

    def dispatch(self, pipeline: Pipeline, pushed: bytes, grid: tuple[int, int]) -> None:
        handle, lib = self._next(), vk.lib
        lib.vkCmdBindPipeline(handle, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.handle)
        lib.vkCmdPushConstants(handle, pipeline.layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_BYTES, pushed)
        lib.vkCmdDispatch(handle, grid[0], grid[1], 1)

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

    def _next(self) -> object:
        if self._open is None:
            self._open = self._recorder.begin(())
        else:
            self._recorder.barrier(self._open)
        return self._open.handle
