"""Choosing the next token, as graphs, so that it happens on the GPU. Logits are `[batch, vocabulary]`."""

import math

from pumice.ir import DType, Scalar, Value, build, elementwise, fill, where

NO_TOKEN = -1
"""What is chosen from logits that hold NaN or have overflowed."""


def penalized(logits: Value, tokens: Value, start: Value, end: Value, penalty: Value) -> Value:
    """Each row's `tokens[start:end]` become less likely."""
    places = build.iota(tokens.shape, 1)
    marks = build.broadcast(((places >= start) & (places < end)).to(DType.INT32), tokens.shape)
    seen = build.scatter(fill(0, DType.INT32, logits.shape), [0, tokens], marks, Scalar.MAX)
    return where(seen > 0, where(logits < 0, logits * penalty, logits / penalty), logits)


def greedy(logits: Value) -> Value:
    row_max = build.reduce(Scalar.MAX, logits, [1])
    places = where(logits.eq(row_max), build.iota(logits.shape, 1), logits.shape[1])
    return where(abs(row_max) < math.inf, build.reduce(Scalar.MIN, places, [1]), NO_TOKEN)


def sampled(logits: Value, temperature: Value, top_k: Value, top_p: Value, uniform: Value) -> Value:
    """As in transformers: the `top_k` and their equals, then the fewest whose probabilities reach `top_p`."""
    order = build.sort(logits, 1, descending=True)
    ranked = build.gather(logits, [0, order], logits.shape)
    row_max = build.narrow(ranked, 1, 0, 1)
    least = build.gather(ranked, [0, top_k - 1], row_max.shape)
    weights = where(ranked >= least, elementwise(Scalar.EXP, (ranked - row_max) / temperature), 0)
    running = build.scan(Scalar.ADD, weights, 1)
    total = build.narrow(running, 1, logits.shape[1] - 1, 1)
    is_kept = (weights > 0) & ((running - weights < total * top_p) | build.iota(logits.shape, 1).eq(0))
    target = build.reduce(Scalar.MAX, where(is_kept, running, 0), [1]) * uniform
    rank = build.reduce(Scalar.ADD, (is_kept & (running < target)).to(DType.INT32), [1])
    return where(abs(row_max) < math.inf, build.gather(order, [0, rank], row_max.shape), NO_TOKEN)
