"""The loop that steps all sequences. Its thread lasts while there are any."""

import threading
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np

from pumice.errors import DeviceError
from pumice.execution.freeing import forget_frames
from pumice.llm.engine.pages import PAGE_TOKENS, PagePool
from pumice.llm.engine.params import SamplingParams
from pumice.llm.engine.runner import Runner
from pumice.llm.engine.sampler import Choice, Logprobs
from pumice.llm.engine.scheduler import Batch, Scheduler, Sequence
from pumice.llm.sampling import NO_TOKEN, no_token_error

_PLAIN = Choice(SamplingParams(np.zeros(0, np.float32)))


class Output(NamedTuple):
    token: int | None = None
    logprobs: Logprobs | None = None
    finish: Literal["stop", "length", "cancelled"] | Exception | None = None
    """Set in a sequence's last output, by when its pages are free."""


class Generation(Sequence):
    def __init__(
        self, prompt: Iterable[int], params: SamplingParams, listener: Callable[[Output], None]
    ) -> None:
        """The prompt and the new tokens must fit in the model's `max_length`.

        The `listener` is called in the engine's thread, and must neither wait nor raise.
        """
        super().__init__(prompt)
        self.params, self.listener = params, listener
        self.is_finished = False

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.shapes, self._runner = runner.shapes, runner
        self.scheduler: Scheduler[Generation] = Scheduler(
            PagePool(runner.size.pages), runner.size.slots, self.shapes.most_at_once, runner.is_all_paged
        )
        """Only the engine's thread changes it."""
        self._lock, self._is_running = threading.Lock(), False
        self._arrived: list[Generation] = []
        self._cancelled: list[Generation] = []
        self._undelivered: list[tuple[Generation, Output]] = []

    def __str__(self) -> str:
        return f"{self.slots} at once in a cache of {self.scheduler.pool.count * PAGE_TOKENS} tokens"

    @property
    def slots(self) -> int:
        return self._runner.size.slots

    @property
    def has_failed(self) -> bool:
        return any(x.has_failed for x in self._runner.executable.lifetime.devices)

    def submit(self, generations: Iterable[Generation]) -> None:
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="pumice-engine", daemon=True).start()
                self._is_running = True
            self._arrived += generations

    def cancel(self, generations: Iterable[Generation]) -> None:
        """Those that have finished are passed over."""
        with self._lock:
            self._cancelled += [x for x in generations if not x.is_finished]

    def _run(self) -> None:
        scheduler = self.scheduler
        while True:
            with self._lock:
                scheduler.waiting += self._arrived
                cancelled, self._arrived, self._cancelled = self._cancelled, [], []
                if not (scheduler.waiting or scheduler.running):
                    self._is_running = False
                    return
            for generation in cancelled:
                if generation.slot >= 0 or generation in scheduler.waiting:  # else it was never submitted
                    self._emit(generation, Output(finish="cancelled"))
            if (batch := scheduler.next_batch()) is not None:
                try:
                    self._step(batch)
                except Exception as error:
                    forget_frames(error, None)
                    self._recover(batch, error)
            if not scheduler.running:
                self._deliver()

    def _step(self, batch: Batch[Generation]) -> None:
        generations, sampler = batch.sequences, self._runner.sampler
        is_last_chunk = generations[0].computed + batch.count == len(generations[0].tokens)
        with self._runner.executable.lifetime.in_use():
            rows = self._runner.forward(batch)
            self._deliver()  # only now, so that the listeners' threads work while the GPU does
            # An earlier chunk's choice only shows whether its logits are finite.
            tokens = sampler.choose(list(map(self._choice, generations)) if is_last_chunk else [_PLAIN], rows)
            is_scored = is_last_chunk and any(x.params.top_logprobs is not None for x in generations)
            scores = sampler.logprobs(tokens, rows) if is_scored else None
        for row, (generation, token) in enumerate(zip(generations, tokens, strict=True)):
            if generation.is_finished:
                continue
            # A NaN may have spread to earlier tokens of its chunk, which other texts would then share.
            generation.may_publish &= token != NO_TOKEN
            self.scheduler.advance(generation, batch.count)
            if is_last_chunk:
                self._emit(generation, self._output(generation, token, scores[row] if scores else None))

    def _choice(self, generation: Generation) -> Choice:
        params, edits = generation.params, None
        try:
            if params.edits_logits:
                edits = params.edits(
                    np.array(generation.tokens), generation.prompt_length, self.shapes.vocabulary
                )
            allowed = params.constraint.allowed() if params.constraint else None
        except Exception as error:
            self._emit(generation, Output(finish=error))
            return _PLAIN
        return Choice(params, params.uniforms.item(generation.new_tokens), edits, allowed)

    def _output(self, generation: Generation, token: int, scores: Logprobs | None) -> Output:
        params = generation.params
        if token == NO_TOKEN:
            return Output(
                finish=no_token_error(bool((params.banned and params.temperature) or params.constraint))
            )
        generation.tokens.append(token)
        if scores is not None:
            most = params.top_logprobs
            scores = None if most is None else Logprobs(scores.chosen, scores.top[:most])
        if token in params.eos:
            return Output(token, scores, "stop")
        try:
            if params.constraint:
                params.constraint.advance(token)
        except Exception as error:
            return Output(finish=error)
        return Output(token, scores, "length" if generation.new_tokens == len(params.uniforms) else None)

    def _recover(self, batch: Batch[Generation], error: Exception) -> None:
        """If one of several may be to blame, each is computed again by itself, and only that one fails."""
        scheduler = self.scheduler
        if isinstance(error, DeviceError) and self.has_failed:
            failed = [*scheduler.running, *scheduler.waiting]
        else:
            failed = batch.sequences if len(batch.sequences) == 1 else []
        for generation in failed:
            self._emit(generation, Output(finish=error))
        while not failed and scheduler.running:
            scheduler.preempt_last()

    def _emit(self, generation: Generation, output: Output) -> None:
        if not generation.is_finished:
            if output.finish is not None:
                self.scheduler.remove(generation)
                generation.is_finished = True
            self._undelivered.append((generation, output))

    def _deliver(self) -> None:
        outputs, self._undelivered = self._undelivered, []
        for generation, output in outputs:
            generation.listener(output)
