"""`precision="fp16"`: weights and activations are stored in half, and all arithmetic stays in float32.

Activations are what follows from a matmul, a convolution, attention or an embedding. Positions, masks and
statistics keep their type, and so does whatever has met a large number.
"""

from pumice.ir import DType, Graph, Value, ops
from pumice.ir.graph import keeps_precision
from pumice.passes.conditioning import BOUNDARIES, CONTRACTIONS, Conditioning

_NARROWED = (DType.FLOAT32, DType.BFLOAT16)


def store_in_half(graph: Graph) -> Graph:
    conditioning = Conditioning(graph)
    activations: set[Value] = set()
    large: set[Value] = set()

    def rule(old: Value, value: Value) -> Value:
        op, operands = value.op, list(value.operands)
        if isinstance(op, BOUNDARIES) or old in conditioning.wide_contractions or keeps_precision(old):
            restored = [new.to(was.dtype) for new, was in zip(operands, old.operands, strict=True)]
            return Value(op, restored, value.dtype, value.shape)
        if value.dtype not in _NARROWED:
            return value
        if isinstance(op, ops.Constant | ops.Fill):
            return value.to(DType.FLOAT16) if old in conditioning.weights else value
        if isinstance(op, ops.Dequantize):
            return Value(op, operands, DType.FLOAT16, value.shape)
        if isinstance(op, CONTRACTIONS):
            operands[:3] = [x.to(DType.FLOAT16) if x.dtype.is_float else x for x in operands[:3]]
            activations.add(old)
        elif conditioning.meets_large_number(old) or not large.isdisjoint(old.operands):
            large.add(old)
        elif not isinstance(op, ops.Reduce | ops.Scan | ops.Recurrence):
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
        narrows = old in activations and not (old in conditioning.keep_type or only_summed or is_widening)
        return Value(op, operands, DType.FLOAT16 if narrows else value.dtype, value.shape)

    narrowed = graph.rewrite(rule)
    outputs = zip(narrowed.outputs, graph.outputs, strict=True)
    return Graph(narrowed.inputs, tuple(new.to(old.dtype) for new, old in outputs), narrowed.names)
