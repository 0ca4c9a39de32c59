"""Recognises attention that is written out as a matmul, a softmax and another matmul.

What the model does to the scores in between becomes the primitive's `score_mods`, step for step. Turning a
`masked_fill` into an added mask would be right for ordinary scores only.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

from pumice.ir import DType, Graph, Scalar, Value, build, ops
from pumice.ir.build import number_in

_MOST_STEPS = 12
"""Between the first matmul and the softmax. It bounds the search, and the kernel's work for each score."""
_SCALES = 2.0**-64, 2.0**64
"""Divisors in this range have a reciprocal that float32 holds with all its digits."""


def find_attention(graph: Graph, has_kernel: Callable[[Value], bool]) -> Graph:
    """Fuses written-out attention, but only where the device has a kernel for the result."""

    def rule(old: Value, value: Value) -> Value:
        if not isinstance(value.op, ops.Matmul) or (found := _attention(value)) is None:
            return value
        weights = old.operands[0]
        are_weights_private = all(graph.only_user(x) is not None for x in (weights, _uncast(weights)))
        return found if are_weights_private and has_kernel(found) else value

    return graph.rewrite(rule)


def _attention(matmul: Value) -> Value | None:
    weights, values = matmul.operands
    scores = _softmax_input(_uncast(weights))
    if scores is None or (path := _path_from_matmul(scores)) is None:
        return None
    query, keys = path[0].operands
    same_batch = query.shape[:-2] == keys.shape[:-2] == values.shape[:-2]
    if not (same_batch and query.dtype == values.dtype and query.dtype.arithmetic is DType.FLOAT32):
        return None
    scale, mods, operands = _steps(path)
    op = ops.Attention(scale, causal=False, zero_fully_masked_rows=False, score_mods=tuple(mods))
    return Value(op, [query, build.transpose(keys), values, *operands], matmul.dtype, matmul.shape)


def _path_from_matmul(scores: Value) -> list[Value] | None:
    """A matmul, and then each elementwise step that leads from it to `scores`."""
    paths, seen = [[scores]], {scores}
    for path in paths:  # breadth first, so the nearest matmul is found
        step = path[0]
        if isinstance(step.op, ops.Matmul):
            return path
        steps = sum(isinstance(x.op, ops.Elementwise) for x in path)
        if isinstance(step.op, ops.Elementwise | ops.Cast) and steps <= _MOST_STEPS:
            for x in step.operands:
                fits = x.shape == scores.shape and x.dtype.arithmetic is DType.FLOAT32
                if fits and x not in seen and step.operands.count(x) == 1:
                    seen.add(x)
                    paths.append([x, *path])
    return None


def _steps(path: Sequence[Value]) -> tuple[float, list[ops.ScoreMod], list[Value]]:
    """The scale, the steps that follow it, and their other operands."""
    scale, mods, operands = None, list[ops.ScoreMod](), list[Value]()
    for before, step in pairwise(path):
        if not isinstance(step.op, ops.Elementwise):
            # Scores stay in float32, but for a sum with a mask: there, half's rounding swallows the score.
            if step.dtype is not DType.FLOAT32 and _is(before, Scalar.ADD):
                mods.append(ops.ScoreMod(step.dtype))
        elif scale is None and not mods and (factor := _factor(step, before)) is not None:
            scale = factor
        else:
            mods.append(ops.ScoreMod(step.op.function, step.operands.index(before)))
            operands += [x for x in step.operands if x is not before]
    return 1.0 if scale is None else scale, mods, operands


def _factor(step: Value, scores: Value) -> float | None:
    """The number by which `step` multiplies the scores, if it does nothing else."""
    number = number_in(step.operands[-1]) if step.operands[0] is scores else None
    if number is None or not _SCALES[0] < abs(number) < _SCALES[1]:
        return None
    return number if _is(step, Scalar.MUL) else 1 / number if _is(step, Scalar.DIV) else None


def _softmax_input(weights: Value) -> Value | None:
    if not _is(weights, Scalar.MUL):
        return None
    powers, inverse = weights.operands
    if not (_is(powers, Scalar.EXP) and _is(inverse, Scalar.DIV) and _is(powers.operands[0], Scalar.SUB)):
        return None
    (one, row_sum), (scores, row_max) = inverse.operands, powers.operands[0].operands
    last = (weights.rank - 1,)
    found = [(x.op, x.operands) for x in (row_sum, row_max)]
    wanted = [(ops.Reduce(Scalar.ADD, last), (powers,)), (ops.Reduce(Scalar.MAX, last), (scores,))]
    is_softmax = number_in(one) == 1 and found == wanted and scores.shape == weights.shape
    return scores if is_softmax and scores.dtype.arithmetic is DType.FLOAT32 else None


def _is(value: Value, function: Scalar) -> bool:
    return value.op == ops.Elementwise(function)


def _uncast(value: Value) -> Value:
    while isinstance(value.op, ops.Cast) and value.dtype.is_float and value.operands[0].dtype.is_float:
        value = value.operands[0]
    return value
