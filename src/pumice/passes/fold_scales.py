"""Moves a constant factor for each output channel into the weights before it. This folds batch norm."""

from pumice.ir import Graph, Origin, Scalar, Value, build, ops
from pumice.ir.graph import attribute, is_constant
from pumice.passes.fold_constants import is_private


def fold_scales(graph: Graph) -> Graph:
    # Products that have one user and a constant weight of their own, each with the bias added to it so far.
    layers: dict[Value, tuple[Value, Value | None]] = {}

    def rule(old: Value, value: Value) -> Value:
        layer: tuple[Value, Value | None] | None = None
        if isinstance(value.op, ops.Conv | ops.Matmul):
            weight = value.operands[1]
            if is_constant(weight) and weight.dtype == value.dtype and is_private(graph, old.operands[1]):
                layer = value, None
        elif value.op in (ops.Elementwise(Scalar.ADD), ops.Elementwise(Scalar.MUL)):
            x, term = value.operands if value.operands[0] in layers else value.operands[::-1]
            if x in layers and _is_per_channel(term, layers[x][0]):
                combine = _add if value.op == ops.Elementwise(Scalar.ADD) else _multiply
                product, bias = layer = combine(*layers[x], term)
                value = product if bias is None else product + bias
        if layer is not None and graph.only_user(old) is not None:
            layers[value] = layer
        return value

    return graph.rewrite(rule)


def _add(product: Value, bias: Value | None, term: Value) -> tuple[Value, Value | None]:
    return product, term if bias is None else bias + term


def _multiply(product: Value, bias: Value | None, scale: Value) -> tuple[Value, Value | None]:
    x, weight = product.operands
    spread = (scale.numel, *[1] * (weight.rank - 1)) if isinstance(product.op, ops.Conv) else (scale.numel,)
    scaled = Value(product.op, [x, weight * build.reshape(scale, spread)], product.dtype, product.shape)
    attribute(scaled, product.origin or Origin("unknown"))
    return scaled, None if bias is None else bias * scale


def _is_per_channel(term: Value, product: Value) -> bool:
    channel = 1 - product.rank if isinstance(product.op, ops.Conv) else -1
    if not (-channel <= term.rank <= product.rank and isinstance(term.numel, int)):
        return False
    is_known = is_constant(term) or isinstance(term.op, ops.Fill)
    return is_known and term.numel == term.shape[channel] == product.shape[channel]
