"""A KV cache for one batch size, and the programs that fill it."""

from collections.abc import Callable, Generator, Hashable, Sequence
from itertools import product

import numpy as np

from pumice.archive import Entry
from pumice.errors import DeviceError, PumiceError
from pumice.execution.budget import DeviceBudget
from pumice.execution.executor import Executor
from pumice.ir import Array, Graph, Value
from pumice.ir.verify import ShapeConstraints
from pumice.ir.weight import Weight
from pumice.llm.sampling import NO_TOKEN
from pumice.llm.settings import Settings
from pumice.llm.steps import COUNT, Sampler, Shapes, Steps, weight_of
from pumice.lowering import Resident
from pumice.program.progress import show_progress
from pumice.runtime import faults
from pumice.runtime.chunked_transfer import Staging
from pumice.runtime.transfer import host_view, upload_pieces


class Session:
    def __init__(
        self,
        entry: Entry,
        batch: int,
        budgets: Sequence[DeviceBudget],
        tune: bool,
        trusted: bool,
    ) -> None:
        """Sessions with the same `budgets` hold the weights once. A graph from a file is not `trusted`."""
        self._steps, self._shapes = Steps(entry, batch), Shapes.of(entry)
        self._budgets, self._device, self._tune, self._trusted = budgets, budgets[0].device, tune, trusted
        self._programs: dict[Hashable, Executor] = {}
        # The host reads each token where the GPU writes it, so a step is one submit.
        chosen = self._steps.chosen
        memory = self._device.allocate(4 * batch * self._shapes.capacity, on_host=True)
        self._chosen = Staging(memory.span(), host_view(memory.span(), chosen.type))
        budgets[0].residents[weight_of(chosen)] = Resident(memory, (0, 1))
        self._cached = np.empty((batch, 0), np.int64)
        """The tokens whose keys and values are in the cache; -1 for padding."""

    def prefill(self) -> Executor:
        return self._program("prefill", self._steps.prefill)

    def decoders(self, sampler: Sampler) -> tuple[Executor, Executor]:
        """For the token after a prompt, and for each later one."""
        first = self._program(("first", sampler), lambda: self._steps.first_choice(sampler))
        return first, self._program(("decode", sampler), lambda: self._steps.decode(sampler))

    def score(self, ids: Array, valid: Array) -> Array:
        chunks, logits = self._chunks(ids.shape[1]), []
        # Every position's logits are large, so memory is set aside only for as many as are asked for.
        program = self._program("score", self._steps.score, chunks[0])
        self._begin(ids, valid, reused=0)
        for count in chunks:
            logits.append(program.run([], {COUNT: count}, on_device=False)[0])
        self._cached = np.where(valid, ids, -1)
        return np.asarray(logits[0]) if len(logits) == 1 else np.concatenate(logits, 1)

    def generate(
        self, ids: Array, valid: Array, settings: Settings, random: np.random.Generator
    ) -> Generator[Array, None, None]:
        """Each step's tokens. The next step is queued already, so the GPU does not wait for the host."""
        length, queue = ids.shape[1], self._device.queue
        prefill = self.prefill()
        first, decode = self.decoders(Sampler(settings.do_sample, settings.repetition_penalty != 1))
        known = np.where(valid, ids, -1)
        reused = min(_common_length(self._cached, known), length - 1)
        self._begin(ids, valid, reused)
        self._configure(settings, valid, random)
        for count in self._chunks(length - reused):
            prefill.run([], {COUNT: count}, on_device=True)
        first.run([], {}, on_device=True)
        tickets, ahead = [queue.submitted], 0 if self._device.capabilities.software else 1
        try:
            for step in range(settings.new_tokens):
                while len(tickets) < min(step + 1 + ahead, settings.new_tokens):
                    decode.run([], {}, on_device=True)
                    tickets.append(queue.submitted)
                faults.wait(self._device, tickets[step])
                self._chosen.span.invalidate()
                tokens = self._chosen.array[:, length + step].astype(np.int64)
                if NO_TOKEN in tokens:
                    raise PumiceError(
                        "the model's logits are NaN or infinite; in fp16, try its own precision"
                    )
                self._cached = known
                if valid[:, -1].all():  # else new tokens get positions that no later prompt would give them
                    known = np.column_stack([known, tokens])
                yield tokens
        except DeviceError:
            raise
        except PumiceError:
            self._forget()
            raise
        finally:
            if not self._device.has_failed:
                faults.wait(self._device, tickets[-1])

    def close(self) -> None:
        """Free the cache and the other states. The weights stay with the budgets."""
        states = [
            weight_of(self._steps.chosen),
            *(x for step in self._programs.values() for x in step.states),
        ]
        for budget, state in product(self._budgets, states):
            budget.residents.pop(state, None)
        self._programs.clear()

    def _program(self, key: Hashable, make: Callable[[], Graph], count: int | None = None) -> Executor:
        if key not in self._programs:
            graph, sizes = make(), {COUNT: count or self._steps.most_at_once}
            constraints = None if self._trusted else ShapeConstraints(graph)
            with show_progress() as progress:
                self._programs[key] = Executor(graph, self._budgets, sizes, progress, self._tune, constraints)
        return self._programs[key]

    def _begin(self, ids: Array, valid: Array, reused: int) -> None:
        self._cached, steps = self._cached[:, :reused], self._steps
        rest = (0, 0), (0, self._shapes.capacity - ids.shape[1])
        # As in transformers, padding has position 0, and new tokens count on from the prompt's last place.
        positions = np.where(valid, valid.cumsum(1) - 1, 0)
        later = positions[:, -1:] + 1 + np.arange(self._shapes.capacity - ids.shape[1])
        self._set(steps.tokens, np.pad(ids, rest))
        self._set(steps.valid, np.pad(valid, rest, constant_values=True))
        self._set(steps.positions, np.concatenate([positions, later], 1))
        self._set(steps.length, reused)

    def _configure(self, settings: Settings, valid: Array, random: np.random.Generator) -> None:
        steps, vocabulary, length = self._steps, self._shapes.vocabulary, valid.shape[1]
        self._set(steps.numbers, [settings.temperature, settings.top_p, settings.repetition_penalty])
        self._set(steps.left_padding, valid.argmax(1)[:, None])
        if settings.do_sample:
            uniforms = random.random((self._shapes.capacity - length, steps.batch), np.float32).T
            self._set(steps.uniforms, np.pad(uniforms, ((0, 0), (length, 0))))
            self._set(steps.top_k, min(settings.top_k or vocabulary, vocabulary))

    def _set(self, state: Value, contents: object) -> None:
        self._fill(weight_of(state), Weight("", np.asarray(contents, state.dtype.numpy)))

    def _fill(self, state: Weight, contents: Weight) -> None:
        for budget in self._budgets:
            if resident := budget.residents.get(state):  # none has it if no program reads it
                upload_pieces(budget.device, contents.pieces(), resident.memory)

    def _forget(self) -> None:
        """A NaN in the cache would spoil later results, even from a place that is masked."""
        self._cached = self._cached[:, :0]
        for weight in map(weight_of, self._steps.cache):
            self._fill(weight, weight)

    def _chunks(self, count: int) -> list[int]:
        most = self._steps.most_at_once
        return [min(most, count - done) for done in range(0, count, most)]


def _common_length(a: Array, b: Array) -> int:
    length = min(a.shape[1], b.shape[1])
    return int((a[:, :length] == b[:, :length]).all(0).cumprod().sum())
