"""Runs a graph of the IR on the host, value by value, so that it can be compared before and after a pass."""

import numpy as np
import torch

from pumice.ir import Value, build, ops
from pumice.passes.evaluate import evaluate


def interpret(graph, *inputs):
    """Every value is rounded to its own type, as if each one reached memory."""
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    for value in graph.values:
        if value not in arrays:
            with np.errstate(all="ignore"):
                arrays[value] = _apply(value, [arrays[x] for x in value.operands]).astype(value.dtype.numpy)
    return [arrays[x] for x in graph.outputs]


def _apply(value, operands):
    match value.op:
        case ops.Conv(window, groups):
            x, weight = (torch.from_numpy(array.astype(np.float32)) for array in operands)
            settings = window.stride, window.padding, window.dilation, False, [0] * len(window.size), groups
            return torch.convolution(x, weight, None, *settings).numpy()
        case ops.Attention(scale, causal) if value.op.split(operands)[3] is None:
            query, key, values, _, start = value.op.split([x.astype(np.float64) for x in operands])
            key, values = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, values))
            last = np.arange(query.shape[-2])[:, None] + (start or 0) if causal else np.inf
            scores = np.where(np.arange(key.shape[-2]) <= last, query @ key.mT * scale, -np.inf)
            return torch.from_numpy(scores).softmax(-1).numpy() @ values
        case ops.Dequantize("int8" | "int4" as format, unit):
            (words, scales), bits, group = operands, int(format[3:]), 32
            fields = (words[..., None] >> np.arange(0, 32, bits) & 2**bits - 1).reshape(len(words), -1)
            steps = scales.astype(np.float64).repeat(group, 1) * unit
            return ((fields - 2 ** (bits - 1)) * steps)[:, : value.shape[1]]
    return evaluate(Value(value.op, [build.constant("", x) for x in operands], value.dtype, value.shape))
