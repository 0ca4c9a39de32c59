"""Pads an image's channels to a multiple of four, so that the first convolution reads them as vectors.

Staging adds the zeros while it changes the layout, so they cost no dispatch.
"""

from pumice.ir import Graph, Value, build, ops


def pad_channels(graph: Graph) -> Graph:
    def rule(old: Value, value: Value) -> Value:
        if not (isinstance(value.op, ops.Conv) and value.op.groups == 1):
            return value
        x, weight = value.operands
        if not (isinstance(x.op, ops.Input) and isinstance(weight.op, ops.Constant)):
            return value
        missing = -weight.shape[1] % 4
        if missing == 0 or x.shape[1] == 1 or graph.only_user(old.operands[0]) is None:
            return value
        after = (0, missing, *[0] * (x.rank - 2))
        return Value(
            value.op, [build.pad(y, [0] * x.rank, after) for y in (x, weight)], value.dtype, value.shape
        )

    return graph.rewrite(rule)
