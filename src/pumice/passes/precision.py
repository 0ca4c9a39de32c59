"""`precision="fp16"`: weights and activations are stored in half, and all arithmetic stays in float32.

Only what a product feeds counts as an activation. Positions, masks and statistics keep their range, and so
does whatever has met a number that half cannot hold.
"""

import numpy as np

from pumice.ir import Array, DType, Graph, Value, ops
from pumice.ir.graph import behind_views

_PRODUCTS = (ops.Matmul, ops.Conv, ops.Attention)
_BOUNDARIES = (ops.HostCall, ops.Assign)
_NARROWED = (DType.FLOAT32, DType.BFLOAT16)
_HALF_MAX = 65504
_LARGE = 4096
"""Elements from which a constant is worth narrowing even if no product reads it."""


def store_in_half(graph: Graph) -> Graph:
    handed_on = [x for value in graph.values if isinstance(value.op, _BOUNDARIES) for x in value.operands]
    results = set(map(behind_views, [*graph.outputs, *handed_on]))
    factors = {
        behind_views(x)
        for value in graph.values
        if isinstance(value.op, _PRODUCTS)
        for x in value.operands[:3]
    }
    activations: set[Value] = set()
    huge: set[Value] = set()

    def rule(old: Value, value: Value) -> Value:
        op, operands = value.op, list(value.operands)
        if isinstance(op, _BOUNDARIES):
            restored = [new.to(was.dtype) for new, was in zip(operands, old.operands, strict=True)]
            return Value(op, restored, value.dtype, value.shape)
        if value.dtype not in _NARROWED:
            return value
        if isinstance(op, ops.Constant | ops.Fill):
            wanted = old in factors or (isinstance(op, ops.Constant) and op.weight.array.size >= _LARGE)
            if not _fits_half(op.weight.array if isinstance(op, ops.Constant) else np.array(op.number)):
                huge.add(old)
            elif wanted and old not in results:
                return value.to(DType.FLOAT16)
            return value
        if isinstance(op, ops.Dequantize):
            return Value(op, operands, DType.FLOAT16, value.shape)
        if isinstance(op, _PRODUCTS):
            operands[:3] = [x.to(DType.FLOAT16) for x in operands[:3]]
            activations.add(old)
        elif not huge.isdisjoint(old.operands):
            huge.add(old)
        elif not isinstance(op, ops.Reduce | ops.Scan):
            looks_up_half = isinstance(op, ops.Gather) and operands[0].dtype is DType.FLOAT16
            if looks_up_half or not activations.isdisjoint(old.operands):
                activations.add(old)
        if isinstance(op, ops.View | ops.Copy):
            return Value(op, operands, operands[0].dtype, value.shape)
        if isinstance(op, ops.Scatter):  # it works in place, so it keeps the type that it finds
            operands[0] = operands[0].to(value.dtype)
            return Value(op, operands, value.dtype, value.shape)
        only_summed = all(isinstance(user.op, ops.Reduce) for user in graph.users[old])
        is_widening = isinstance(op, ops.Cast) and value.dtype is DType.FLOAT32
        narrows = old in activations and old not in results and not only_summed and not is_widening
        return Value(op, operands, DType.FLOAT16 if narrows else value.dtype, value.shape)

    narrowed = graph.rewrite(rule)
    outputs = zip(narrowed.outputs, graph.outputs, strict=True)
    return Graph(narrowed.inputs, tuple(new.to(old.dtype) for new, old in outputs), narrowed.names)


def _fits_half(array: Array) -> bool:
    if max(abs(float(array.min())), abs(float(array.max()))) <= _HALF_MAX:
        return True
    return not np.any(np.isfinite(array) & (np.abs(array) > _HALF_MAX))
