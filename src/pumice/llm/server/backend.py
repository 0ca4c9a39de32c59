"""The engine as the event loop sees it: a bounded queue, and a new engine after a lost device."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pumice.llm.engine.engine import Engine
from pumice.llm.server.errors import ApiError, invalid

log = logging.getLogger("pumice.serve")


class Backend:
    def __init__(self, engine: Engine, restart: Callable[[], Engine], max_waiting: int) -> None:
        self.engine, self._restart, self._max_waiting = engine, restart, max_waiting
        self.admitted = 0
        """The choices of all requests that have not finished."""
        self._restarting: asyncio.Future[None] | None = None
        self._posted: deque[Callable[[], None]] = deque()
        self._is_woken = False

    def admit(self, choices: int) -> None:
        if choices > (most := self.engine.slots + self._max_waiting):
            raise invalid("n", f"the request has {choices} choices, and this server takes {most} at most")
        if self.admitted + choices > most:
            raise ApiError(429, "the server's queue is full; try again", code="rate_limit_exceeded")
        self.admitted += choices

    def recover(self) -> asyncio.Future[None] | None:
        """If the device has failed, the loading of the model anew, which it starts."""
        if self.engine.has_failed and (self._restarting is None or self._restarting.done()):
            self._restarting = asyncio.ensure_future(self._load_again())
        return self._restarting if self.engine.has_failed else None

    async def ready(self) -> Engine:
        if (restarting := self.recover()) is not None:
            await asyncio.shield(restarting)
        if self.engine.has_failed:
            raise ApiError(503, "the device failed, and the model could not be loaded again")
        return self.engine

    def post(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        """From the engine's thread. A step's outputs wake the loop once, as each waking is a system call."""
        self._posted.append(callback)
        if not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_woken = False
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    async def _load_again(self) -> None:
        log.warning("the device failed; loading the model again")
        try:
            self.engine = await asyncio.to_thread(self._restart)
        except Exception as error:
            log.error("the model could not be loaded again: %s", error)
