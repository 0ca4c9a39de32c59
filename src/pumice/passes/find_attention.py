"""Recognises attention that is written out as a product, a softmax and another product."""

from pumice.ir import DType, Graph, Scalar, Value, build, ops, where
from pumice.ir.build import number_in

_HIDES = -1e30
"""A score that is replaced by less than this might as well have it added."""


def find_attention(graph: Graph) -> Graph:
    def rule(old: Value, value: Value) -> Value:
        if isinstance(value.op, ops.Matmul) and (found := _attention(value)) is not None:
            is_all_inside = graph.only_user(_uncast(old.operands[0])) is not None
            if (
                is_all_inside and graph.only_user(old.operands[0]) is not None
            ):  # else the weights are wanted too
                return found
        return value

    return graph.rewrite(rule)


def _attention(product: Value) -> Value | None:
    weights, values = product.operands
    scores = _softmax_input(_uncast(weights))
    if scores is None:
        return None
    scale, terms = 1.0, []
    while not isinstance((scores := _uncast(scores)).op, ops.Matmul):
        numbers = [number_in(x) for x in scores.operands]
        if _is(scores, Scalar.MUL) or _is(scores, Scalar.DIV):
            if not numbers[1]:
                return None
            scale *= numbers[1] if _is(scores, Scalar.MUL) else 1 / numbers[1]
            scores = scores.operands[0]
        elif _is(scores, Scalar.ADD) and scale == 1:
            scores, term = scores.operands
            terms.append(term)
        elif (
            _is(scores, Scalar.WHERE)
            and scale == 1
            and any(x is not None and x < _HIDES for x in numbers[1:])
        ):
            condition, *branches = scores.operands
            scores = branches[numbers[1] is not None]
            terms.append(where(condition, *(0 if x is scores else x.to(DType.FLOAT32) for x in branches)))
        else:
            return None
    query, keys = scores.operands
    same_batch = query.shape[:-2] == keys.shape[:-2] == values.shape[:-2] and scores.shape == weights.shape
    if not (same_batch and query.dtype == values.dtype and query.dtype.arithmetic is DType.FLOAT32):
        return None
    mask = sum(terms[1:], start=terms[0]) if terms else None
    return build.attention(
        query, build.transpose(keys), values, mask, ops.Attention(scale, False, zeros_when_blind=False)
    )


def _softmax_input(weights: Value) -> Value | None:
    if not _is(weights, Scalar.MUL):
        return None
    powers, inverse = weights.operands
    if not (_is(powers, Scalar.EXP) and _is(inverse, Scalar.DIV) and _is(powers.operands[0], Scalar.SUB)):
        return None
    (one, total), (scores, peak) = inverse.operands, powers.operands[0].operands
    last = (weights.rank - 1,)
    found = [(x.op, x.operands) for x in (total, peak)]
    wanted = [(ops.Reduce(Scalar.ADD, last), (powers,)), (ops.Reduce(Scalar.MAX, last), (scores,))]
    return scores if number_in(one) == 1 and found == wanted else None


def _is(value: Value, function: Scalar) -> bool:
    return value.op == ops.Elementwise(function)


def _uncast(value: Value) -> Value:
    while isinstance(value.op, ops.Cast) and value.dtype.is_float and value.operands[0].dtype.is_float:
        value = value.operands[0]
    return value
