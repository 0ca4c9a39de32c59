"""Matmuls, convolutions and attention. These stay whole, for the tiled kernels."""

from collections.abc import Sequence

from pumice.errors import UnsupportedError
from pumice.ir import DType, Operand, Scalar, Size, TensorType, Value, as_value, build, elementwise, ops
from pumice.ir.dilation import dilated
from pumice.ir.symbolic import hint
from pumice.pytorch.translate.operators.views import flip
from pumice.pytorch.translate.registry import aten, translates

_ROUNDS_TO_ZERO = 2.0**-150
"""Half of the smallest float32."""


@translates(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(a: Value, b: Value, *, out: TensorType) -> Value:
    left = a if a.rank > 1 else build.unsqueeze(a, 0)
    right = b if b.rank > 1 else build.unsqueeze(b, 1)
    return build.reshape(build.matmul(left, right), out.shape)


@translates(aten.linear.default)
def linear(x: Value, weight: Value, bias: Value | None = None, *, out: TensorType) -> Value:
    product = matmul(x, build.transpose(weight) if weight.rank > 1 else weight, out=out)
    return product if bias is None else product + bias.to(product.dtype)


@translates(aten.addmm.default, aten.baddbmm.default)
def add_product(bias: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Value:
    product = build.matmul(a, b) * alpha
    if drops_bias(beta, product.dtype is DType.FLOAT64):
        return product
    return product + bias.to(product.dtype) * beta


def drops_bias(beta: object, is_double: bool) -> bool:
    """Even one that is not finite. PyTorch rounds `beta` before it compares it with zero."""
    if isinstance(beta, float | complex) and not is_double:
        return abs(beta.real) <= _ROUNDS_TO_ZERO and abs(beta.imag) <= _ROUNDS_TO_ZERO
    return bool(beta == 0)


@translates(aten.addbmm.default)
def add_products(bias: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Value:
    inner = a.shape[0] * a.shape[2]
    left = build.reshape(build.permute(a, [1, 0, 2]), (a.shape[1], inner))
    return add_product(bias, left, build.reshape(b, (inner, b.shape[2])), beta=beta, alpha=alpha)


@translates(aten.bilinear.default)
def bilinear(a: Value, b: Value, weight: Value, bias: Value | None = None, *, out: TensorType) -> Value:
    pairs = (build.unsqueeze(a, a.rank) * build.unsqueeze(b, b.rank - 1)).to(a.dtype)
    inner = a.shape[-1] * b.shape[-1]
    flat = build.reshape(weight, (weight.shape[0], inner))
    return linear(build.reshape(pairs, (*a.shape[:-1], inner)), flat, bias, out=out)


@translates(aten.convolution.default)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    *,
    out: TensorType,
) -> Value:
    window = window_of(weight.shape[2:], stride, padding, dilation)
    result = convolve(x, weight, window, groups, out.shape[2:], transposed)
    if bias is None:
        return result
    return result + build.reshape(bias.to(result.dtype), (*bias.shape, *[1] * len(window.size)))


def convolve(
    x: Value, weight: Value, window: ops.Window, groups: int, space: Sequence[Size], transposed: bool
) -> Value:
    if transposed:
        x, weight, window = _as_ordinary(x, weight, window, groups)
    return build.conv(x, weight, window, groups, space)


def window_of(
    size: Sequence[Size], stride: Sequence[Size], padding: Sequence[Size], dilation: Sequence[Size]
) -> ops.Window:
    """A setting with one number applies to every axis."""

    def static(numbers: Sequence[Size]) -> tuple[int, ...]:
        fixed = tuple(number for number in numbers if isinstance(number, int))
        if len(fixed) < len(numbers):
            raise UnsupportedError("its window depends on a dynamic size")
        return fixed * (len(size) // len(fixed))

    return ops.Window(static(size), static(stride), static(dilation), static(padding))


def _as_ordinary(x: Value, weight: Value, window: ops.Window, groups: int) -> tuple[Value, Value, ops.Window]:
    """A transposed convolution is an ordinary one, with a flipped weight, on an input spread out by zeros."""
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    grouped = build.reshape(flip(weight, range(2, weight.rank)), (groups, inputs, outputs, *window.size))
    swapped = build.permute(grouped, [0, 2, 1, *range(3, grouped.rank)])
    spans = zip(window.size, window.dilation, window.padding, strict=True)
    padding = tuple((size - 1) * dilation - padding for size, dilation, padding in spans)
    ordinary = ops.Window(window.size, (1,) * len(window.size), window.dilation, padding)
    # As a view, the weight could not be laid out for the kernel.
    weight = build.computed(build.reshape(swapped, (groups * outputs, inputs, *window.size)))
    return dilated(x, window.stride), weight, ordinary


@translates(aten.scaled_dot_product_attention.default)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: TensorType,
) -> Value:
    if dropout:
        raise UnsupportedError("dropout is random; is the model in training mode?")
    width = query.shape[-1]
    if scale is None and not isinstance(width, int):
        wide = query.dtype.arithmetic
        query, scale = (
            (query.to(wide) * elementwise(Scalar.RSQRT, as_value(width, wide))).to(query.dtype),
            1.0,
        )
    batch = out.shape[:-2]
    query = build.broadcast(query, batch + query.shape[-2:])
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        raise UnsupportedError("its key and value have different numbers of heads")
    shared = (*batch[:-1], key.shape[-3]) if enable_gqa else batch
    key, value = (build.broadcast(x, shared + x.shape[-2:]) for x in (key, value))
    op = ops.Attention(max(hint(width), 1) ** -0.5 if scale is None else scale, is_causal)
    return build.attention(query, key, value, mask, op)
