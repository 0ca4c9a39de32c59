"""Calls of `generate` that overlap, and so share the engine's steps."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import numpy as np

from pumice.ir import Array
from pumice.llm.engine.engine import Engine, Generation, Output
from pumice.llm.engine.params import SamplingParams
from pumice.llm.reply import Reply
from pumice.llm.request import Request


class Calls:
    """The calls in progress that the engine could take."""

    def __init__(self) -> None:
        self._threads: dict[threading.Event, int] = {}

    @contextmanager
    def joined(self) -> Iterator[None]:
        self._threads[ended := threading.Event()] = threading.get_ident()
        try:
            yield
        finally:
            del self._threads[ended]
            ended.set()

    def others(self) -> list[threading.Event]:
        """For each of other threads' calls, what is set when it ends."""
        return [ended for ended, thread in self._threads.copy().items() if thread != threading.get_ident()]


def suits_engine(request: Request) -> bool:
    """The engine knows no padding but on the left, and gives no logits to the host."""
    valid = request.valid
    return not request.settings.processors and bool(
        valid[:, -1].all() and (valid[:, 1:] >= valid[:, :-1]).all()
    )


def continued(engine: Engine, request: Request, reply: Reply) -> Generator[Array, None, None]:
    """Each later place's tokens, as the dense steps would choose them. Each row is a sequence of its own."""
    text, vocabulary = reply.text, engine.shapes.vocabulary
    if text.shape[1] == request.end:
        return
    queues: dict[int, SimpleQueue[Output]] = {
        row: SimpleQueue() for row in np.flatnonzero(reply.wants_tokens).tolist()
    }
    generations = {row: _generation(request, text, row, queue, vocabulary) for row, queue in queues.items()}
    try:
        engine.submit(generations.values())
        for _ in range(text.shape[1], request.end):
            tokens, is_wanted = np.zeros(len(text), np.int64), reply.wants_tokens
            engine.cancel(x for row, x in generations.items() if not is_wanted[row])
            for row in np.flatnonzero(is_wanted).tolist():
                tokens[row] = _next_token(queues[row])
            yield tokens
    finally:
        engine.cancel(generations.values())
        # The process may end next, and the engine must have left the driver by then.
        for row, generation in generations.items():
            while not generation.is_finished:
                queues[row].get()


def _next_token(queue: SimpleQueue[Output]) -> int:
    token, _, finish = queue.get()
    if isinstance(finish, Exception):
        raise finish
    assert token is not None
    return token


def _generation(
    request: Request, text: Array, row: int, queue: SimpleQueue[Output], vocabulary: int
) -> Generation:
    settings, sampler, padding = request.settings, request.sampler, int(request.valid[row].argmax())
    until = request.banned_until(vocabulary) if sampler.bans else np.zeros(0)
    banned = partial(_banned, text[row, :padding], until, sampler.no_repeat_ngram_size)
    params = SamplingParams(
        request.uniforms[row, text.shape[1] - request.ids.shape[1] :],
        temperature=settings.temperature if settings.do_sample else 0,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        repetition_penalty=settings.repetition_penalty,
        banned=banned if sampler.bans or sampler.no_repeat_ngram_size else None,
    )
    return Generation(text[row, padding:].tolist(), params, queue.put)


def _banned(padding: Array, until: Array, ngram_size: int, tokens: Array) -> Array:
    """As in transformers, both rules count the padding."""
    text = np.concatenate([padding, tokens])
    banned = np.flatnonzero(until > len(text))
    if not 0 < ngram_size <= len(text):
        return banned
    ngrams = np.lib.stride_tricks.sliding_window_view(text, ngram_size)
    repeats = (ngrams[:, :-1] == text[len(text) - ngram_size + 1 :]).all(1)
    return np.concatenate([banned, ngrams[repeats, -1]])
