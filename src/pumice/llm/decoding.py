"""The loops that make one text's tokens: plainly, by verifying drafts, or with the host choosing."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from pumice.errors import DeviceError, OutOfMemoryError, PumiceError
from pumice.execution.entry_point import EntryPoint
from pumice.ir import Array
from pumice.llm.request import Request
from pumice.llm.sampling import NO_TOKEN, no_token_error
from pumice.llm.session import Session
from pumice.llm.steps import COUNT
from pumice.runtime import faults

Drafter: TypeAlias = Callable[[Array, int], Array | None]
"""Guesses at most so many tokens to follow one sequence's text. None says that it will guess no more."""


class Decoding:
    """Between steps, the GPU's length leaves out the text's last token, which is the next input."""

    def __init__(self, session: Session, request: Request) -> None:
        self._session, self._request, self._sampler = session, request, request.sampler
        self._length, self._chosen = request.ids.shape[1], session.chosen()
        self._end = min(request.end, session.shapes.capacity)
        room = (0, 0), (0, request.settings.new_tokens)
        self._text = np.pad(request.ids, room)
        self._known = np.pad(np.where(request.valid, request.ids, -1), room)
        """The text as the cache knows it."""
        # After a prompt that ends in padding, new tokens get positions that no later prompt would give them.
        self._reusable = self._end if request.valid[:, -1].all() else self._length
        self._taken = self._written = 0
        self._tickets: deque[int] = deque()
        self._is_started = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """The loops run within this."""
        device = self._session.device
        with self._session.taken():
            try:
                yield
            finally:
                if self._tickets and not device.has_failed:
                    faults.wait(device, self._tickets[-1])

    def on_gpu(self, drafter: Drafter | None = None) -> Generator[Array, None, None]:
        """Each place's tokens. Without drafts, the next step is queued already, so the GPU does not wait."""
        first, decode = self._session.decoders(self._sampler, self._length)
        if drafter is not None:
            try:
                self._session.verifier(self._sampler)  # now, and not in the middle of the reply
            except OutOfMemoryError:  # plain decoding gives the same tokens
                drafter = None
        self._start()
        self._prefill(self._length)
        self._queue(first)
        if drafter is not None:
            yield self._receive()
            yield from self._speculate(drafter, decode)
        ahead = 0 if self._session.device.capabilities.software else 1
        while self._length < self._end:
            while len(self._tickets) < min(1 + ahead, self._end - self._length):
                self._queue(decode)
            yield self._receive()

    def on_host(self, choose: Callable[[Array], Array]) -> Generator[Array, None, None]:
        """Each place's tokens, as `choose` makes them of the logits."""
        step, later = self._session.logit_steps()
        self._start()
        self._prefill(self._length)
        while self._length < self._end:
            self._note(self._taken, self._length)
            logits = step.run([], {}, on_device=False)[0]
            if not np.isfinite(logits.max(1)).all():
                self._session.cache.clear()
                raise no_token_error()
            self._note(self._length, self._length)
            tokens = choose(logits)
            # A row that has ended goes on with padding, which need not be a token.
            self._append(tokens.clip(0, logits.shape[1] - 1))
            yield tokens
            self._session.set_text(self._text[:, : self._length])
            step = later

    def draft(self, text: Array, count: int) -> Array | None:
        """A `Drafter`, for a model that assists another with the same request."""
        if (count := min(count, self._end - len(text))) < 1:
            return None
        _, decode = self._session.decoders(self._sampler)
        if not self._is_started:
            self._start()
        prompt, self._length = self._request.ids.shape[1], len(text)
        self._known = self._known.copy()  # the cache holds on to the last draft, to compare it with this text
        self._known[0, prompt : len(text)] = self._text[0, prompt : len(text)] = text[prompt:]
        self._session.set_text(text[None])
        self._prefill(len(text) - 1)
        for _ in range(count):
            self._queue(decode)
        try:
            return np.concatenate([self._receive() for _ in range(count)])
        except DeviceError:
            raise
        except PumiceError:  # it has overflowed, which is no reason for the other model to stop
            return None

    def _speculate(self, drafter: Drafter, decode: EntryPoint) -> Iterator[Array]:
        verify = self._session.verifier(self._sampler)
        while (room := self._end - self._length - 1) > 0:
            if (draft := drafter(self._text[0, : self._length], room)) is None:
                return
            if not len(draft):
                self._queue(decode)
                yield self._receive()
                continue
            given = np.append(self._text[0, self._length - 1], draft).astype(np.int32)
            self._note(self._taken, self._length + len(draft))
            chosen, kept = verify.run([given[None]], {COUNT: len(given)}, on_device=False)[:2]
            if NO_TOKEN in chosen:  # perhaps only because of the draft, so plain decoding must find out
                self._session.cache.clear()
                self._session.set_text(self._text[:, : self._length])
                self._prefill(self._length - 1)
                return
            for tokens in chosen.T[: int(kept)].astype(np.int64):
                self._note(self._length, self._length)
                self._append(tokens)
                yield tokens

    def _start(self) -> None:
        self._session.prefill()
        self._session.set_prompt(self._request.ids, self._request.valid)
        self._session.set_sampling(self._request)
        self._is_started = True

    def _prefill(self, end: int) -> None:
        """Queues what the cache lacks of the text up to `end`."""
        reused = self._session.cache.resume(self._known[:, : self._length], most=self._length - 1)
        self._session.set_length(reused)
        if not reused:
            self._written = 0
        self._note(reused, end)
        for count in self._session.cache.chunks(reused, end):
            self._session.prefill().run([], {COUNT: count}, on_device=True)

    def _queue(self, step: EntryPoint) -> None:
        self._note(self._taken, self._length + len(self._tickets))
        step.run([], {}, on_device=True)
        self._tickets.append(self._session.device.queue.submitted)

    def _receive(self) -> Array:
        """The tokens of the oldest step in the queue."""
        faults.wait(self._session.device, self._tickets.popleft())
        self._chosen.span.invalidate()
        tokens = self._chosen.array[:, self._length].astype(np.int64)
        if NO_TOKEN in tokens:
            self._session.cache.clear()
            may_ban_all = self._sampler.random and (self._sampler.bans or self._sampler.no_repeat_ngram_size)
            raise no_token_error(bool(may_ban_all))
        self._append(tokens)
        # A step that is queued already takes these tokens in, which a recurrent state cannot undo.
        taken = self._length if self._tickets else self._length - 1
        self._note(taken, taken)
        return tokens

    def _append(self, tokens: Array) -> None:
        self._text[:, self._length] = self._known[:, self._length] = tokens
        self._length += 1

    def _note(self, taken: int, written: int) -> None:
        """Called before a step is queued, and after it, so that the cache is right wherever a call ends."""
        self._taken, self._written = taken, max(self._written, written)
        self._session.cache.note(self._known[:, : min(taken, self._reusable)], self._written)
