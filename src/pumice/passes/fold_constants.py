"""Computes, once, what depends on no input."""

from pumice.ir import Array, Graph, Value, build, fill, ops
from pumice.ir.graph import behind_views
from pumice.ir.symbolic import Symbol, hint, leaves
from pumice.passes.deferred import can_defer, defer
from pumice.passes.evaluate import NotEvaluableError, evaluate

_NEVER_KNOWN = (ops.Argument, ops.Copy, ops.State, ops.Assign, ops.HostStep, ops.Dequantize)
_SMALL_BYTES = 1 << 16
"""A larger result is kept only if it replaces as much: otherwise it is cheaper to compute than to hold."""


def fold_constants(graph: Graph) -> Graph:
    known: set[Value] = set()

    def rule(old: Value, value: Value) -> Value:
        if isinstance(value.op, _NEVER_KNOWN) or not (is_static(value) and known.issuperset(value.operands)):
            return value
        if isinstance(value.op, ops.Constant) and value.numel == 1:
            value = _holding(value, evaluate(value))
        elif value.operands and not isinstance(value.op, ops.View):
            operands = zip(old.operands, value.operands, strict=True)
            freed = sum(_bytes_behind(new) for was, new in operands if is_private(graph, was))
            if hint(value.type.nbytes) > max(
                _SMALL_BYTES, 2 * freed if isinstance(value.op, ops.Pad) else freed
            ):
                return value
            try:
                value = defer(_name(value), value) if can_defer(value) else _holding(value, evaluate(value))
            except NotEvaluableError:
                return value
        known.add(value)
        return value

    return graph.rewrite(rule)


def is_private(graph: Graph, value: Value) -> bool:
    """Whether `value`, and what it is a view of, has a single use."""
    while graph.only_user(value) is not None:
        if not isinstance(value.op, ops.View):
            return True
        value = value.operands[0]
    return False


def is_static(value: Value) -> bool:
    sizes = list(value.shape)
    match value.op:
        case ops.View(positions) | ops.Pad(positions):
            sizes += positions
        case ops.Iota(expression):
            sizes.append(expression)
    return not any(isinstance(leaf, Symbol) for size in sizes for leaf in leaves(size))


def _bytes_behind(value: Value) -> int:
    source = behind_views(value)
    return hint(source.type.nbytes) if isinstance(source.op, ops.Constant) else 0


def _holding(value: Value, array: Array) -> Value:
    if array.nbytes <= _SMALL_BYTES and array.tobytes() == array.flat[:1].tobytes() * array.size:
        return fill(array.flat[:1].astype(value.dtype.arithmetic.numpy).item(), value.dtype, value.shape)
    return build.constant(_name(value), array)


def _name(value: Value) -> str:
    sources = (x.op for x in map(behind_views, value.operands))
    return next((op.weight.name for op in sources if isinstance(op, ops.Constant)), "folded")
