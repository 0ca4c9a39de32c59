"""Backward operators that PyTorch does not decompose, and attention as AOTAutograd spells it."""

import math
from collections.abc import Sequence
from functools import partial

from pumice.errors import UnsupportedError
from pumice.ir import Scalar, TensorType, Value, build, fill, ops, where
from pumice.ir.symbolic import hint, product
from pumice.pytorch.translate.operators.arithmetic import exp, log
from pumice.pytorch.translate.operators.matmul import attention, convolve, window_of
from pumice.pytorch.translate.operators.normalization import softmax
from pumice.pytorch.translate.operators.pooling import average_divisors
from pumice.pytorch.translate.registry import aten, translates


@translates(aten.convolution_backward.default)
def convolution_backward(
    gradient: Value,
    x: Value,
    weight: Value,
    _bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Value | None]:
    window = window_of(weight.shape[2:], stride, padding, dilation)
    grad_input = convolve(gradient, weight, window, groups, x.shape[2:], not transposed)
    grad_weight = None
    if wanted[1]:
        # The batch takes the place of the channels, and the smaller of the two slides over the other.
        image, kernel = (gradient, x) if transposed else (x, gradient)
        split = build.reshape(image, (image.shape[0], groups, weight.shape[1], *image.shape[2:]))
        rows = build.permute(split, [2, 1, 0, *range(3, split.rank)])
        merged = build.reshape(rows, (weight.shape[1], groups * image.shape[0], *image.shape[2:]))
        sliding = window_of(kernel.shape[2:], window.dilation, window.padding, window.stride)
        grad_weight = _swap_leading(build.conv(merged, _swap_leading(kernel), sliding, groups, window.size))
    sums = build.reduce(Scalar.ADD, gradient.to(gradient.dtype.arithmetic), [0, *range(2, gradient.rank)])
    return [grad_input, grad_weight, build.reshape(sums, gradient.shape[1:2])]


def _swap_leading(x: Value) -> Value:
    return build.permute(x, [1, 0, *range(2, x.rank)])


def _max_pool_backward(rank: int, gradient: Value, x: Value, *settings: Value) -> Value:
    planes = product(x.shape[:-rank])
    updates, places = (build.reshape(y, (planes, product(y.shape[-rank:]))) for y in (gradient, settings[-1]))
    zeros = fill(0, x.dtype.arithmetic, (planes, product(x.shape[-rank:])))
    return build.reshape(build.scatter(zeros, [0, places], updates, Scalar.ADD), x.shape)


def _average_pool_backward(
    rank: int,
    gradient: Value,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    _ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Value:
    window = window_of([*size] * (rank // len(size)), stride or size, padding, [1])
    shares = gradient / (divisor or average_divisors(x, window, gradient.shape[-rank:], count_padding))
    planes = build.reshape(shares, (product(x.shape[:-rank]), 1, *gradient.shape[-rank:]))
    spread = convolve(
        planes, fill(1, x.dtype, (1, 1, *window.size)), window, 1, x.shape[-rank:], transposed=True
    )
    return build.reshape(spread, x.shape)


for _rank in (2, 3):
    translates(
        getattr(aten, f"max_pool{_rank}d_with_indices_backward").default,
        getattr(aten, f"adaptive_max_pool{_rank}d_backward").default,
    )(partial(_max_pool_backward, _rank))
    translates(getattr(aten, f"avg_pool{_rank}d_backward").default, promote=True)(
        partial(_average_pool_backward, _rank)
    )


@translates(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention_with_log_sum(
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
    out: TensorType,
) -> list[Value]:
    result = attention(
        query, key, value, attn_mask, dropout, is_causal, scale=scale, enable_gqa=True, out=out
    )
    scores = build.attention_scores(query, key, attn_mask, ops.Attention(_scale(query, scale), is_causal))
    row_max = build.reduce(Scalar.MAX, scores, [3])
    log_sum = where(
        row_max.eq(-math.inf), 0, row_max + log(build.reduce(Scalar.ADD, exp(scores - row_max), [3]))
    )
    return [result, build.squeeze(log_sum, [3])]


@translates(aten._scaled_dot_product_flash_attention_for_cpu_backward.default, promote=True)
def attention_backward(
    gradient: Value,
    query: Value,
    key: Value,
    value: Value,
    _result: Value,
    _log_sum: Value,
    _dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    """The softmax is taken anew: the saved results are rounded, and large scores magnify that."""
    op = ops.Attention(_scale(query, scale), is_causal)
    scores = build.attention_scores(query, key, attn_mask, op)
    row_max = build.reduce(Scalar.MAX, scores, [3])
    weights = where(row_max.eq(-math.inf), 0, softmax(scores, 3, False))
    grad_weights = build.matmul(gradient, build.transpose(build.share_heads(value, query)))
    grad_scores = weights * (grad_weights - build.reduce(Scalar.ADD, weights * grad_weights, [3])) * op.scale

    def per_shared_head(left: Value, right: Value) -> Value:
        heads = build.matmul(build.transpose(left), right)
        grouped = build.reshape(heads, (*key.shape[:2], heads.shape[1] // key.shape[1], *heads.shape[2:]))
        return build.squeeze(build.reduce(Scalar.ADD, grouped, [2]), [2])

    grad_query = build.matmul(grad_scores, build.share_heads(key, query))
    return [grad_query, per_shared_head(grad_scores, query), per_shared_head(weights, gradient)]


def _scale(query: Value, scale: float | None) -> float:
    if scale is None and not isinstance(query.shape[-1], int):
        raise UnsupportedError("its heads have a dynamic width")
    return hint(query.shape[-1]) ** -0.5 if scale is None else scale
