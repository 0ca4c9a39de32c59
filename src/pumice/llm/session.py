"""A KV cache for one batch size, and the entry points that fill it."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from pumice.archive import Entry
from pumice.errors import PumiceError
from pumice.execution.entry_point import EntryPoint
from pumice.execution.executable import Executable
from pumice.ir import Array, Graph, Value
from pumice.ir.weight import Weight
from pumice.kernels.attention.split_keys import MANY_KEYS
from pumice.llm.cache import Cache, Shapes
from pumice.llm.request import Request
from pumice.llm.state import weight_of
from pumice.llm.steps import COUNT, Sampler, Steps, compile_step
from pumice.runtime.chunked_transfer import Staging
from pumice.runtime.transfer import host_view


class Session:
    def __init__(self, executable: Executable, entry: Entry, batch: int, trusted: bool) -> None:
        self.shapes, self.cache = Shapes.of(entry), Cache(executable, entry, batch)
        self._steps = Steps(entry, batch, self.cache.states)
        self._executable, self.device, self._trusted = executable, executable.device, trusted
        self.chosen()
        self._names: list[Hashable] = []
        self.user: int | None = None
        """The thread that has `taken` it."""
        self.assistants: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        """What was compiled of each model of transformers that has drafted for this one."""

    def prefill(self) -> EntryPoint:
        return self._entry_point("prefill", self._steps.prefill)

    def decoders(self, sampler: Sampler, prompt_length: int = 0) -> tuple[EntryPoint, EntryPoint]:
        """For the token after a prompt, and for each later one. A long prompt has a step of its own."""
        is_long = prompt_length >= MANY_KEYS and not self.device.capabilities.software
        first = self._entry_point(("first", sampler), lambda: self._steps.first_choice(sampler))
        return first, self._entry_point(
            ("decode", sampler, is_long), lambda: self._steps.decode(sampler, is_long)
        )

    def logit_steps(self) -> tuple[EntryPoint, EntryPoint]:
        """The same two, for the host to choose."""
        first = self._entry_point("first logits", self._steps.first_logits)
        return first, self._entry_point("next logits", self._steps.next_logits)

    def verifier(self, sampler: Sampler) -> EntryPoint:
        most = self._steps.most_verified
        return self._entry_point(("verify", sampler), lambda: self._steps.verify(sampler), most)

    def score(self, ids: Array, valid: Array) -> Array:
        chunks, logits = self.chunks(ids.shape[1]), []
        with self.taken():
            # Every position's logits are large, so memory is set aside only for as many as are asked for.
            score = self._entry_point("score", self._steps.score, chunks[0])
            known = np.where(valid, ids, -1)
            self.set_length(self.cache.resume(known, most=0))
            self.set_prompt(ids, valid)
            self.cache.note(known[:, :0], ids.shape[1])
            for count in chunks:
                logits.append(score.run([], {COUNT: count}, on_device=False)[0])
            self.cache.note(known, ids.shape[1])
        return np.asarray(logits[0]) if len(logits) == 1 else np.concatenate(logits, 1)

    @contextmanager
    def taken(self) -> Iterator[None]:
        """The model's lock keeps other threads out, but not a callback in this one."""
        if self.user is not None:
            raise PumiceError("a streamer, processor or criterion cannot call the model that runs it")
        self.user = threading.get_ident()
        try:
            yield
        finally:
            self.user = None

    def close(self) -> None:
        """Free the cache and the other states."""
        with self.taken():
            self._executable.remove(self._names)

    def chosen(self) -> Staging:
        """The host reads each token where the GPU writes it, so a step is one submit."""
        state = self._steps.chosen
        span = self._executable.on_host(weight_of(state), state.type)
        return Staging(span, host_view(span, state.type))

    def chunks(self, count: int) -> list[int]:
        most = self._steps.most_at_once
        return [min(most, count - done) for done in range(0, count, most)]

    def set_prompt(self, ids: Array, valid: Array) -> None:
        """Like the other setters, it reaches only the states of steps that are compiled already."""
        steps, room = self._steps, self.shapes.capacity - ids.shape[1]
        # As in transformers, padding has position 0, and new tokens count on from the prompt's last place.
        positions = np.where(valid, valid.cumsum(1) - 1, 0)
        self.set_text(ids)
        self._set(steps.valid, np.pad(valid, ((0, 0), (0, room)), constant_values=True))
        self._set(steps.positions, np.concatenate([positions, positions[:, -1:] + 1 + np.arange(room)], 1))

    def set_text(self, ids: Array) -> None:
        self._set(self._steps.tokens, np.pad(ids, ((0, 0), (0, self.shapes.capacity - ids.shape[1]))))

    def set_length(self, length: int) -> None:
        self._set(self._steps.length, length)

    def set_sampling(self, request: Request) -> None:
        steps, settings, vocabulary = self._steps, request.settings, self.shapes.vocabulary
        numbers = settings.temperature, settings.top_p, settings.min_p, settings.repetition_penalty
        self._set(steps.numbers, numbers)
        self._set(steps.left_padding, request.valid.argmax(1)[:, None])
        if request.sampler.bans:
            self._set(steps.banned_until, request.banned_until(vocabulary)[None])
        if settings.do_sample:
            uniforms = np.pad(request.uniforms, ((0, 0), (request.ids.shape[1], self.shapes.capacity)))
            self._set(steps.uniforms, uniforms[:, : self.shapes.capacity])
            self._set(steps.top_k, min(settings.top_k or vocabulary, vocabulary))

    def _entry_point(self, step: Hashable, make: Callable[[], Graph], count: int | None = None) -> EntryPoint:
        """The entry point for a kind of step, compiled at its first use."""
        name = self._steps.batch, step
        if name not in self._names:
            sizes = {COUNT: count or self._steps.most_at_once}
            compile_step(self._executable, name, make(), sizes, self._trusted)
            self._names.append(name)
        return self._executable.entry_points[name]

    def _set(self, state: Value, contents: object) -> None:
        self._executable.restore({weight_of(state): Weight("", np.asarray(contents, state.dtype.numpy))})
