"""Chooses each row's token by settings of its own, on the GPU."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pumice.execution.entry_point import EntryPoint
from pumice.ir import Array, DType, Graph, Scalar, Size, Value, build, elementwise, ops, where
from pumice.ir.selection import first_in_order
from pumice.ir.symbolic import Sizes, hint, symbol
from pumice.llm import sampling
from pumice.llm.engine.params import SamplingParams
from pumice.llm.steps import finished

MOST_LOGPROBS = 20
_ROWS, _EDITS, _MASKS = "s0", "s1", "s2"
_EDITS_PER_ROW = 1024
"""Memory is set aside for so many. More make it grow."""

Compile: TypeAlias = Callable[[Hashable, Graph, Sizes], EntryPoint]


class Choice(NamedTuple):
    """What one row's token is chosen by."""

    params: SamplingParams
    uniform: float = 0
    edits: tuple[Array, Array] | None = None
    allowed: Array | None = None


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any setting has changed it."""

    chosen: float
    top: list[tuple[int, float]]


class RowSampler:
    """Its sizes are dynamic, and rounded up, so that no request compiles anything and few record anew."""

    def __init__(self, logits: Value, compile: Compile) -> None:
        most, self._vocabulary = map(hint, logits.shape)
        self._words = math.ceil(self._vocabulary / 32)
        rows = symbol(_ROWS, 1, most, most)
        logits, sizes = (
            build.narrow(logits, 0, 0, rows),
            {_ROWS: most, _EDITS: most * _EDITS_PER_ROW, _MASKS: most},
        )
        self._choose = {x: compile(("choose", x), self._choosing(logits, x), sizes) for x in (False, True)}
        self._logprobs = compile("logprobs", _scoring(logits), {_ROWS: most})

    def choose(self, choices: Sequence[Choice], rows: int) -> list[int]:
        """For the first rows of the logits. `rows` is the step's, with padding."""
        numbers, top_k = np.ones((rows, 4), np.float32), np.ones((rows, 1), np.int32)
        for row, (params, uniform, _, _) in enumerate(choices):
            # A draw of zero gives the best token, so greedy rows can be among the others.
            numbers[row] = (
                params.temperature or 1,
                params.top_p,
                params.min_p,
                uniform * bool(params.temperature),
            )
            top_k[row] = min(params.top_k or self._vocabulary, self._vocabulary)
        places, changes = _packed_edits(choices)
        masked = [(row, x.allowed) for row, x in enumerate(choices) if x.allowed is not None]
        masks = np.full((rows if masked else 1, self._words), -1, np.int32)
        for row, allowed in masked:
            masks[row] = allowed
        step = self._choose[any(x.params.temperature for x in choices)]
        sizes = {_ROWS: rows, _EDITS: len(places), _MASKS: len(masks)}
        (tokens,) = step.run([numbers, top_k, places, changes, masks], sizes, on_device=False)
        return list(tokens[: len(choices), 0].tolist())

    def logprobs(self, tokens: Sequence[int], rows: int) -> list[Logprobs]:
        chosen = np.zeros((rows, 1), np.int32)
        chosen[: len(tokens), 0] = np.maximum(tokens, 0)
        own, best, theirs = (x.tolist() for x in self._logprobs.run([chosen], {_ROWS: rows}, on_device=False))
        return [
            Logprobs(own[at][0], list(zip(best[at], theirs[at], strict=True))) for at in range(len(tokens))
        ]

    def _choosing(self, logits: Value, is_random: bool) -> Graph:
        rows, edits = logits.shape[0], symbol(_EDITS, 1, math.inf, _EDITS_PER_ROW)
        inputs = numbers, top_k, places, changes, masks = (
            _input("numbers", DType.FLOAT32, rows, 4),
            _input("top_k", DType.INT32, rows, 1),
            _input("places", DType.INT32, edits, 2),
            _input("changes", DType.FLOAT32, edits, 3),
            _input("masks", DType.INT32, symbol(_MASKS, 1, hint(rows), hint(rows)), self._words),
        )
        logits = _masked(edited(logits, places, changes), masks)
        if not is_random:
            return finished([sampling.greedy(logits)], *inputs)
        temperature, top_p, min_p, uniform = _columns(numbers)
        return finished([sampling.sampled(logits, temperature, top_k, top_p, min_p, uniform)], *inputs)


def edited(logits: Value, places: Value, changes: Value) -> Value:
    """Each place is a row and a token. Its logit gets a penalty, then a bias, and is then capped.

    A negative row is padding.
    """
    (row, token), (penalty, bias, ceiling) = _columns(places), _columns(changes)
    lookups: list[int | Value] = [where(row < 0, 0, row), token]
    new = sampling.with_penalty(build.gather(logits, lookups, row.shape), penalty) + bias
    return build.scatter(logits, lookups, where(new > ceiling, ceiling, new), distinct=True, enabled=row >= 0)


def _masked(logits: Value, masks: Value) -> Value:
    """One mask stands for every row's."""
    (rows, vocabulary), (count, words) = logits.shape, masks.shape
    row = elementwise(Scalar.MIN, build.iota((rows, 1), 0), count - 1)
    own = build.unsqueeze(build.gather(masks, [row, 1], (rows, words)), 2)
    bits = build.narrow(
        build.reshape(build.broadcast(own, (rows, words, 32)), (rows, words * 32)), 1, 0, vocabulary
    )
    is_allowed = elementwise(Scalar.SHIFT_RIGHT, bits, build.iota(logits.shape, 1) & 31) & 1
    return sampling.without(logits, is_allowed.eq(0), random=True)


def _scoring(logits: Value) -> Graph:
    rows, vocabulary = logits.shape
    chosen = _input("chosen", DType.INT32, rows, 1)
    shifted = logits - build.reduce(Scalar.MAX, logits, [1])
    total = elementwise(Scalar.LOG, build.reduce(Scalar.ADD, elementwise(Scalar.EXP, shifted), [1]))
    best = first_in_order(logits, 1, min(MOST_LOGPROBS, hint(vocabulary)), descending=True)
    own, theirs = (build.gather(shifted, [0, x], x.shape) - total for x in (chosen, best))
    return finished([own, best, theirs], chosen)


def _packed_edits(choices: Sequence[Choice]) -> tuple[Array, Array]:
    edits = [(row, *x.edits) for row, x in enumerate(choices) if x.edits is not None]
    count, done = sum(len(tokens) for _, tokens, _ in edits), 0
    room = 1 << max(count - 1, 0).bit_length()
    places, changes = np.full((room, 2), (-1, 0), np.int32), np.ones((room, 3), np.float32)
    for row, tokens, numbers in edits:
        part = slice(done, done := done + len(tokens))
        places[part, 0], places[part, 1], changes[part] = row, tokens, numbers
    return places, changes


def _columns(x: Value) -> list[Value]:
    return [build.narrow(x, 1, at, 1) for at in range(hint(x.shape[1]))]


def _input(name: str, dtype: DType, *shape: Size) -> Value:
    return Value(ops.Input(name), [], dtype, shape)
