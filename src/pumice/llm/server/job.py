"""One request's choices in the engine. What they give waits here, so the engine never waits for a client."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial

from pumice.errors import InputError, PumiceError
from pumice.llm.engine.engine import Engine, Generation, Output
from pumice.llm.server.backend import Backend, log
from pumice.llm.server.choices import Delta
from pumice.llm.server.errors import ApiError
from pumice.llm.server.frontend import Task
from pumice.llm.server.metrics import Metrics

CLIENT_GONE = 499


class Job:
    """It has places in the backend's queue from its making until `close`, or until its choices finish."""

    def __init__(self, backend: Backend, metrics: Metrics, choices: int) -> None:
        backend.admit(choices)
        self._backend, self._metrics, self._unfinished = backend, metrics, choices
        self._times: dict[int, float] = {}
        self._arrival = time.perf_counter()
        self._engine: Engine | None = None
        self.tasks: Sequence[Task] = []
        self.generations: list[Generation] = []
        self._deltas: list[Delta] = []
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    def start(self, engine: Engine, tasks: Sequence[Task]) -> None:
        if self._error is not None:
            raise self._error
        loop, self._engine, self.tasks = asyncio.get_running_loop(), engine, tasks

        def listen(index: int, output: Output) -> None:
            self._backend.post(loop, partial(self._receive, index, output))

        self.generations = [Generation(x.prompt, x.params, partial(listen, at)) for at, x in enumerate(tasks)]
        engine.submit([x for x in self.generations if len(x.params.uniforms)])
        for at in (at for at, x in enumerate(tasks) if not len(x.params.uniforms)):
            self._receive(at, Output(finish="length"))

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Each time, all that has come since the last."""
        while self._unfinished or self._has_news.is_set():
            await self._has_news.wait()
            self._has_news.clear()
            deltas, self._deltas = self._deltas, []
            if deltas:
                yield deltas
            if self._error is not None and not self._deltas:
                raise self._error

    def close(self, error: ApiError | None = None) -> None:
        """Ends the choices that have not finished. `deltas` then raises `error`."""
        if self._unfinished:
            self._error = error or ApiError(CLIENT_GONE, "the client went away")
            self._release(self._unfinished)
            self._has_news.set()
            if self._engine is not None:
                self._engine.cancel(self.generations)

    def _receive(self, index: int, output: Output) -> None:
        choice = self.tasks[index].choice
        if self._error is not None or choice.is_finished:
            return
        try:
            if isinstance(output.finish, Exception):
                raise output.finish
            delta = choice.add(output)
        except Exception as error:
            self._backend.recover()
            self.close(_reported(error))
            return
        if output.token is not None:
            self._measure(index)
        if delta.text or delta.scored or delta.finish_reason:
            self._deltas.append(delta)
            self._has_news.set()
        if choice.is_finished and self._engine is not None:
            self._engine.cancel([self.generations[index]])  # after a stop string, it is still running
            self._release(1)

    def _release(self, choices: int) -> None:
        self._unfinished -= choices
        self._backend.admitted -= choices

    def _measure(self, index: int) -> None:
        metrics, now = self._metrics, time.perf_counter()
        if index in self._times:
            metrics.between_tokens.observe(now - self._times[index])
        else:
            metrics.first_token.observe(now - self._arrival)
            metrics.prompt_tokens.inc(self.generations[index].prompt_length)
            metrics.cached_tokens.inc(self.generations[index].reused)
        metrics.generated_tokens.inc()
        self._times[index] = now


def _reported(error: Exception) -> ApiError:
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    cause = str(error) if isinstance(error, PumiceError | IndexError) else type(error).__name__
    log.error("a request failed: %s", cause)
    return ApiError(500, cause)
