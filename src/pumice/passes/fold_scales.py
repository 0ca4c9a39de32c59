"""Moves a constant factor for each output channel into the weights before it. This folds batch norm.

A factor that the weights or the bias could not hold is left to the kernel's epilogue.
"""

import numpy as np

from pumice.ir import Array, DType, Graph, Origin, Scalar, Value, build, ops
from pumice.ir.graph import attribute, is_constant
from pumice.passes.evaluate import evaluate
from pumice.passes.fold_constants import is_private, is_static

_Layer = tuple[Value, Value | None]
"""A matmul or convolution with one user and a constant weight of its own, and the bias added so far."""


def fold_scales(graph: Graph, half: bool) -> Graph:
    """With `half`, the weights will later be stored in half or less."""
    layers: dict[Value, _Layer] = {}

    def rule(old: Value, value: Value) -> Value:
        layer: _Layer | None = None
        if isinstance(value.op, ops.Conv | ops.Matmul):
            weight = value.operands[1]
            if _is_known(weight) and weight.dtype == value.dtype and is_private(graph, old.operands[1]):
                layer = value, None
        elif value.op in (ops.Elementwise(Scalar.ADD), ops.Elementwise(Scalar.MUL)):
            x, term = value.operands if value.operands[0] in layers else value.operands[::-1]
            if x in layers and _is_per_channel(term, layers[x][0]):
                is_sum = value.op == ops.Elementwise(Scalar.ADD)
                layer = _add(layers[x], term) if is_sum else _multiply(layers[x], term, half)
            if layer is not None:
                value = layer[0] if layer[1] is None else layer[0] + layer[1]
        if layer is not None and graph.only_user(old) is not None:
            layers[value] = layer
        return value

    return graph.rewrite(rule)


def _add(layer: _Layer, term: Value) -> _Layer | None:
    linear, bias = layer
    if bias is None:
        return linear, term
    return (linear, bias + term) if _is_finite(bias + term) else None


def _multiply(layer: _Layer, scale: Value, half: bool) -> _Layer | None:
    linear, bias = layer
    x, weight = linear.operands
    spread = (scale.numel, *[1] * (weight.rank - 1)) if isinstance(linear.op, ops.Conv) else (scale.numel,)
    factors = build.reshape(scale, spread)
    stored = DType.FLOAT16 if half and weight.dtype is DType.FLOAT32 else weight.dtype
    if weight.dtype.is_float and not _keeps_range(evaluate(weight), evaluate(factors), stored):
        return None
    if bias is not None and not _is_finite(bias * scale):
        return None
    scaled = Value(linear.op, [x, weight * factors], linear.dtype, linear.shape)
    attribute(scaled, linear.origin or Origin("unknown"))
    return scaled, None if bias is None else bias * scale


def _keeps_range(weight: Array, factors: Array, stored: DType) -> bool:
    """Whether no weight would overflow, or lose digits as a subnormal, and no zero would change its sign."""
    limits, sizes = np.finfo(stored.numpy), np.abs(weight)
    with np.errstate(all="ignore"):
        scaled = sizes * factors
    keeps_digits = (scaled >= limits.smallest_normal) | (scaled >= sizes)
    return bool((factors > 0).all() and (scaled <= limits.max).all() and keeps_digits.all())


def _is_finite(value: Value) -> bool:
    return bool(np.isfinite(evaluate(value)).all())


def _is_known(value: Value) -> bool:
    """Whether it is a constant, or a view of one that no dynamic size moves."""
    return is_constant(value) and is_static(value) and all(map(_is_known, value.operands))


def _is_per_channel(term: Value, linear: Value) -> bool:
    channel = 1 - linear.rank if isinstance(linear.op, ops.Conv) else -1
    if not (-channel <= term.rank <= linear.rank and isinstance(term.numel, int)):
        return False
    is_known = _is_known(term) or isinstance(term.op, ops.Fill)
    return is_known and term.numel == term.shape[channel] == linear.shape[channel]
