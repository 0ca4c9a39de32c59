"""Work of a realistic size, for timing and for compiling. Its weights take no host memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pumice.ir import Array, DType, Graph, Scalar, TensorType, Value, build, elementwise, ops
from pumice.ir.attention_passes import AttentionPasses
from pumice.ir.dilation import dilated
from pumice.ir.flops import flops
from pumice.ir.indexing import axes
from pumice.ir.symbolic import hint
from pumice.ir.weight import PIECE_BYTES, LazyWeight
from pumice.lowering.bench import random_array
from pumice.passes.least_squares import GROUP

_HALF, _SINGLE = DType.FLOAT16, DType.FLOAT32


@dataclass(frozen=True)
class Workload:
    sizes: str
    graph: Graph
    bound_by: Literal["arithmetic", "memory"]

    @property
    def amount(self) -> int:
        """Its operations, or the bytes that it must move."""
        if self.bound_by == "arithmetic":
            return sum(hint(flops(x)) for x in self.graph.values)
        weights = [x for x in self.graph.values if isinstance(x.op, ops.Constant)]
        return sum(hint(x.type.nbytes) for x in (*self.graph.inputs, *weights, *self.graph.outputs))


def _input(name: str, dtype: DType, *shape: int) -> Value:
    return Value(ops.Input(name), [], dtype, shape)


def _weight(dtype: DType, *shape: int) -> Value:
    """Small random numbers, since a GPU may run faster on zeros."""

    def pieces() -> Iterator[Array]:
        length, total = PIECE_BYTES // dtype.itemsize, math.prod(shape) * dtype.itemsize
        numbers = random_array(TensorType(dtype if dtype.is_float else _SINGLE, (length,)))
        piece = (numbers / 32).astype(numbers.dtype).view("uint8")
        return (piece[: total - done] for done in range(0, total, PIECE_BYTES))

    return Value(ops.Constant(ops.Weight("weight", LazyWeight(dtype.numpy, shape, pieces))), [], dtype, shape)


def _linear(x: Value, outputs: int, bits: int | None = None) -> Value:
    inputs = hint(x.shape[-1])
    if bits is None:
        return build.matmul(x, build.transpose(_weight(x.dtype, outputs, inputs)))
    parts = _weight(DType.INT32, outputs, inputs * bits // 32), _weight(_HALF, outputs, inputs // GROUP)
    weight = Value(ops.Dequantize(f"int{bits}", 2.0**-bits), parts, x.dtype, (outputs, inputs))
    return build.matmul(x, build.transpose(weight))


def bandwidth(shrink: int) -> Workload:
    x = _input("x", _SINGLE, (64 << 20) // shrink)
    return Workload(f"{256 // shrink} MiB each way", Graph((x,), (-x,)), "memory")


def matmul(dtype: DType, shrink: int) -> Workload:
    x = _input("x", dtype, side := 4096 // shrink, side)
    return Workload(f"{side} x {side} x {side}", Graph((x,), (_linear(x, side),)), "arithmetic")


def conv(dtype: DType, shrink: int) -> Workload:
    """As in Stable Diffusion's UNet, with the channels last."""
    x = _input("x", dtype, 8, side := 64 // shrink, side, 320)
    weight = _weight(dtype, 320, 320, 3, 3)
    window = ops.Window(size=(3, 3), stride=(1, 1), dilation=(1, 1), padding=(1, 1))
    result = build.conv(build.permute(x, (0, 3, 1, 2)), weight, window, 1, (side, side))
    graph = Graph((x,), (build.permute(result, (0, 2, 3, 1)),))
    return Workload(f"3 x 3, 8 images of {side} x {side} x 320", graph, "arithmetic")


def _layer(kind: str, dtype: DType, shape: tuple[int, int, int], taps: int, shrink: int) -> Workload:
    """A convolution of square images, with the channels last, that keeps their number."""
    images, side, channels = shape
    given = _input("x", dtype, images, side := side // shrink, side, channels)
    x, groups = build.permute(given, (0, 3, 1, 2)), channels if kind == "depthwise" else 1
    if kind == "transposed":
        x = dilated(x, (2, 2))
    elif kind == "upsampled":
        lines = (2 * side, 1), (1, 2 * side)
        places = [Value(ops.Iota(sum(axes(line)) // 2), [], DType.INT32, line) for line in lines]
        x = build.gather(x, [0, 1, *places], (images, channels, 2 * side, 2 * side))
    window = ops.Window((taps, taps), (1, 1), (1, 1), (taps // 2, taps // 2))
    result = build.conv(
        x, _weight(dtype, channels, channels // groups, taps, taps), window, groups, x.shape[2:]
    )
    graph = Graph((given,), (build.permute(result.to(dtype), (0, 2, 3, 1)),))
    return Workload(f"{taps} x {taps}, {images} images of {side} x {side} x {channels}", graph, "arithmetic")


def attention(dtype: DType, width: int, shrink: int) -> Workload:
    tokens, heads = 4096 // shrink, max(1024 // width // shrink, 1)
    inputs = [_input(name, dtype, 1, tokens, heads, width) for name in "qkv"]
    query, key, value = (build.permute(x, (0, 2, 1, 3)) for x in inputs)
    result = build.attention(query, key, value, None, ops.Attention(width**-0.5, causal=False))
    graph = Graph(tuple(inputs), (build.permute(result, (0, 2, 1, 3)),))
    return Workload(f"{tokens} tokens, {heads} heads of {width}", graph, "arithmetic")


def attention_training(shrink: int) -> Workload:
    """Causal, with dropout: the result and all three gradients."""
    inputs = [_input(name, _HALF, 8, 1024 // shrink, 12, 64) for name in ("q", "k", "v", "gradient")]
    *operands, gradient = (build.permute(x, (0, 2, 1, 3)) for x in inputs)
    passes = AttentionPasses(operands, None, 0.125, True, 0.1, seed := _input("seed", DType.INT32, 2))
    result = passes.result(statistics := passes.statistics())
    outputs = (
        build.permute(x.to(_HALF), (0, 2, 1, 3)) for x in (result, *passes.gradients(gradient, statistics))
    )
    return Workload(
        f"8 x {1024 // shrink} tokens, 12 heads of 64", Graph((*inputs, seed), tuple(outputs)), "arithmetic"
    )


def decoding(bits: int | None, shrink: int) -> Workload:
    """A step through half of Llama 3.2 1B's layers, without its rotary embedding and its head."""
    layers, width, heads, shared, depth, keys = max(8 // shrink, 1), 2048, 32, 8, 64, 1024

    def normalized(x: Value) -> Value:
        wide = x.to(_SINGLE)
        mean = build.reduce(Scalar.ADD, wide * wide, [1]) / width
        return (wide / elementwise(Scalar.SQRT, mean + 1e-5)).to(_HALF)

    x = given = _input("x", _HALF, 1, width)
    for _ in range(layers):
        projected = _linear(normalized(x), (heads + 2 * shared) * depth, bits)
        query = build.reshape(build.narrow(projected, 1, 0, width), (1, heads, 1, depth))
        key, value = (_weight(_HALF, 1, shared, keys, depth) for _ in range(2))
        attended = build.attention(query, key, value, None, ops.Attention(depth**-0.5, causal=False))
        x = x + _linear(build.reshape(attended, (1, width)), width, bits)
        inner = normalized(x)
        gate, up = (_linear(inner, 4 * width, bits) for _ in range(2))
        x = x + _linear(gate * up / (1 + elementwise(Scalar.EXP, -gate)), width, bits)
    return Workload(f"{layers} x Llama 1B's layer, {keys} keys", Graph((given,), (x,)), "memory")


def long_context(shrink: int) -> Workload:
    """One query, and so few heads that even a small GPU shares their keys among workgroups."""
    query, key, value = (
        _input(name, _HALF, 1, 1, 1 if name == "q" else 8192 // shrink, 128) for name in "qkv"
    )
    result = build.attention(query, key, value, None, ops.Attention(128**-0.5, causal=False))
    return Workload(f"{8192 // shrink} keys", Graph((query, key, value), (result,)), "memory")


def few_rows(_shrink: int) -> Workload:
    x = _input("x", _HALF, 8, 4096)
    return Workload("8 x 4096 x 4096", Graph((x,), (_linear(x, 4096, 4),)), "memory")


def experts(tokens: int, _shrink: int) -> Workload:
    """One projection of a mixture, as in Qwen3-30B-A3B."""
    x, chosen = _input("x", _HALF, tokens, 1, 2048), _input("chosen", DType.INT32, tokens, 8)
    result = build.indexed_matmul(x, build.transpose(_weight(_HALF, 128, 768, 2048)), chosen)
    return Workload(f"{tokens} x 8 of 128 experts", Graph((x, chosen), (result,)), "memory")


def delta_rule(shrink: int) -> Workload:
    """As in Qwen3.5."""
    tokens, state = 512 // shrink, _input("state", _SINGLE, 1, 32, 128, 128)
    query, key, value = (_input(name, _SINGLE, 1, 32, tokens, 128) for name in "qkv")
    log_decay, rate = _input("decay", _SINGLE, 1, 32, tokens, 1, 1), _input("rate", _SINGLE, 1, 32, tokens, 1)
    inputs = state, query, key, value, log_decay, rate
    return Workload(f"{tokens} tokens, 32 heads of 128", Graph(inputs, build.recurrence(*inputs)), "memory")


WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "bandwidth": bandwidth,
    "matmul, float32": partial(matmul, _SINGLE),
    "matmul, float16": partial(matmul, _HALF),
    "conv, float32": partial(conv, _SINGLE),
    "conv, float16": partial(conv, _HALF),
    "attention, float32": partial(attention, _SINGLE, 64),
    "attention, float16": partial(attention, _HALF, 64),
    "decoding, float16": partial(decoding, None),
    "decoding, int8": partial(decoding, 8),
    "decoding, int4": partial(decoding, 4),
}
"""Each takes the power of two by which to shrink it."""
BFLOAT16 = {
    "matmul, bfloat16": partial(matmul, DType.BFLOAT16),
    "attention, bfloat16": partial(attention, DType.BFLOAT16, 64),
}
TRAINING = {"attention with gradients": attention_training}
WIDE_HEADS = {f"attention, heads of {width}": partial(attention, _HALF, width) for width in (128, 256, 512)}
LAYER_KINDS: dict[str, Callable[[int], Workload]] = {
    "experts, decoding": partial(experts, 1),
    "experts, prefill": partial(experts, 512),
    "delta rule": delta_rule,
    "attention, a long context": long_context,
    "int4, a few rows": few_rows,
}
OTHER_CONVS = {
    "conv, deep": partial(_layer, "dense", _HALF, (2, 8, 1280), 3),
    "conv, transposed": partial(_layer, "transposed", _HALF, (8, 32, 256), 3),
    "conv, upsampled": partial(_layer, "upsampled", _HALF, (1, 128, 512), 3),
    "conv, depthwise in float16": partial(_layer, "depthwise", _HALF, (32, 56, 96), 7),
    "conv, depthwise in float32": partial(_layer, "depthwise", _SINGLE, (32, 56, 144), 3),
}
"""Compiled, but not timed."""
