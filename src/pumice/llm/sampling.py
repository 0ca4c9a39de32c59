"""Choosing the next token, as graphs, so that it happens on the GPU. Logits are `[rows, vocabulary]`."""

import math

import numpy as np

from pumice.errors import PumiceError
from pumice.ir import DType, Scalar, Shape, Value, build, elementwise, fill, ops, where
from pumice.ir.indexing import axes
from pumice.ir.symbolic import ceil_div, minimum

NO_TOKEN = -1
"""What is chosen from logits that hold NaN, have overflowed, or leave no token to draw."""
_CHUNK = 2048
_OVERFLOW = "the model's logits are NaN or infinite; in fp16, try its own precision"


def no_token_error(may_ban_all: bool = False) -> PumiceError:
    return PumiceError(f"every token is ruled out, or {_OVERFLOW}" if may_ban_all else _OVERFLOW)


def penalized(logits: Value, tokens: Value, start: Value, end: Value, penalty: Value) -> Value:
    """Each row's `tokens[start:end]` become less likely."""
    places = build.iota(tokens.shape, 1)
    is_seen = _among(tokens, (places >= start) & (places < end), logits.shape)
    return where(is_seen, with_penalty(logits, penalty), logits)


def with_penalty(logits: Value, penalty: Value) -> Value:
    return where(logits < 0, logits * penalty, logits / penalty)


def repeating(tokens: Value, end: Value, size: int, shape: Shape) -> Value:
    """Which tokens would, after each row's `tokens[:end]`, complete an n-gram of `size` that is there."""
    places = build.iota(tokens.shape, 1)
    is_match = (places >= size - 1) & (places < end)
    if size > 1:
        windows = (*tokens.shape, size - 1)
        back = build.iota(windows, 2) + 1
        before_each, before_end = (
            build.gather(tokens, [0, where(at < back, 0, at - back)], windows)
            for at in (build.iota(windows, 1), build.reshape(end, (end.numel, 1, 1)))
        )
        differs = build.reduce(Scalar.MAX, before_each.ne(before_end).to(DType.INT32), [2])
        is_match &= build.squeeze(differs, [2]).eq(0)
    return _among(tokens, is_match, shape)


def without(logits: Value, is_banned: Value, random: bool) -> Value:
    lowest = banned_logit(random)
    return where(is_banned & (logits > lowest), lowest, logits)


def banned_logit(random: bool) -> float:
    """If all are banned, transformers' greedy choice is the first token, and drawing one is an error."""
    return -math.inf if random else float(np.finfo(np.float32).min)


def _among(tokens: Value, counts: Value, shape: Shape) -> Value:
    marks = build.broadcast(counts.to(DType.INT32), tokens.shape)
    return build.scatter(fill(0, DType.INT32, shape), [0, tokens], marks, Scalar.MAX) > 0


def greedy(logits: Value) -> Value:
    """The best of each chunk, and then of those: two dispatches, each of which reads its rows once."""
    rows, vocabulary = logits.shape
    shape = rows, ceil_div(vocabulary, length := minimum(vocabulary, _CHUNK)), length
    row, chunk, place = axes(shape)
    position = minimum(chunk * length + place, vocabulary - 1)
    chunked, tokens = (
        build.view(logits, shape, (row, position)),
        Value(ops.Iota(position), [], DType.INT32, shape),
    )
    row_max, token = _first_greatest(*(build.squeeze(x, [2]) for x in _first_greatest(chunked, tokens)))
    return where(abs(row_max) < math.inf, token, NO_TOKEN)


def _first_greatest(logits: Value, tokens: Value) -> tuple[Value, Value]:
    greatest = build.reduce(Scalar.MAX, logits, last := [logits.rank - 1])
    return greatest, build.reduce(Scalar.MIN, where(logits.eq(greatest), tokens, 2**31 - 1), last)


def sampled(
    logits: Value, temperature: Value, top_k: Value, top_p: Value, min_p: Value, uniform: Value
) -> Value:
    """As in transformers: the `top_k` and their equals, then the fewest whose probabilities reach `top_p`.

    Of those it keeps the ones that are at least `min_p` times as likely as the best.
    """
    order = build.sort(logits, 1, descending=True)
    ranked = build.gather(logits, [0, order], logits.shape)
    row_max = build.narrow(ranked, 1, 0, 1)
    least = build.gather(ranked, [0, top_k - 1], row_max.shape)
    weights = where(ranked >= least, elementwise(Scalar.EXP, (ranked - row_max) / temperature), 0)
    running = build.scan(Scalar.ADD, weights, 1)
    total = build.narrow(running, 1, logits.shape[1] - 1, 1)
    is_likely = (running - weights < total * top_p) & (weights >= min_p)
    is_kept = (weights > 0) & (is_likely | build.iota(logits.shape, 1).eq(0))
    target = build.reduce(Scalar.MAX, where(is_kept, running, 0), [1]) * uniform
    rank = build.reduce(Scalar.ADD, (is_kept & (running < target)).to(DType.INT32), [1])
    return where(abs(row_max) < math.inf, build.gather(order, [0, rank], row_max.shape), NO_TOKEN)
