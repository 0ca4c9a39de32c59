"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call for inference."""

from pumice.ir import DType, Value, build, ops
from pumice.pytorch.translate.operators.activations import gelu, relu
from pumice.pytorch.translate.operators.normalization import layer_norm, softmax
from pumice.pytorch.translate.registry import aten, translates

_KEY_PADDING = 1


def _linear(x: Value, weight: Value, bias: Value) -> Value:
    product = build.matmul(x.to(weight.dtype), build.transpose(weight))
    return product + bias.to(product.dtype)


@translates(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    in_weight: Value,
    in_bias: Value,
    out_weight: Value,
    out_bias: Value,
    hidden: Value | None = None,
    _need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> list[Value]:
    def split_heads(x: Value, part: int) -> Value:
        weight, bias = (build.narrow(y, 0, part * width, width) for y in (in_weight, in_bias))
        projected = _linear(x, weight, bias).to(x.dtype)
        return build.permute(build.reshape(projected, (*x.shape[:2], heads, width // heads)), [0, 2, 1, 3])

    q, k, v = map(split_heads, (query, key, value), range(3))
    visible = None if hidden is None else ~hidden.to(DType.BOOL)
    if visible is not None and mask_type == _KEY_PADDING and visible.rank == 2:
        visible = build.reshape(visible, (visible.shape[0], 1, 1, visible.shape[1]))
    op = ops.Attention((width // heads) ** -0.5, causal=False, zero_fully_masked_rows=False)
    attended = build.reshape(build.permute(build.attention(q, k, v, visible, op), [0, 2, 1, 3]), query.shape)
    weights = softmax(build.attention_scores(q, k, visible, op), -1, False)
    return [
        _linear(attended, out_weight, out_bias),
        build.squeeze(build.mean(weights, [1]), [1]) if average_weights else weights,
    ]


@translates(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Value,
    width: int,
    heads: int,
    in_weight: Value,
    in_bias: Value,
    out_weight: Value,
    out_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Value,
    first_shift: Value,
    second_scale: Value,
    second_shift: Value,
    up_weight: Value,
    up_bias: Value,
    down_weight: Value,
    down_bias: Value,
    hidden: Value | None = None,
    mask_type: int | None = None,
) -> Value:
    def attend(h: Value) -> Value:
        h, weights = h.to(x.dtype), (in_weight, in_bias, out_weight, out_bias)
        return multi_head_attention(h, h, h, width, heads, *weights, hidden, mask_type=mask_type)[0]

    def feed_forward(h: Value) -> Value:
        return _linear((gelu if use_gelu else relu)(_linear(h, up_weight, up_bias)), down_weight, down_bias)

    stream = x.to(x.dtype.arithmetic)
    for block, scale, shift in (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift):
        if norm_first:
            stream = stream + block(layer_norm(stream, [width], scale, shift, eps)[0])
        else:
            stream = layer_norm(stream + block(stream), [width], scale, shift, eps)[0]
    return stream
