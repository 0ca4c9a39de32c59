"""`torch.autocast("vk")`, with CUDA's rules for which operators run in which type."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.compat import hooks
from pumice.pytorch.compat.dispatcher import is_autocast_on_cuda, schema_of, tree_leaves
from pumice.pytorch.device import autocast_linear
from pumice.pytorch.translate.registry import aten

_LOWER_PRECISION = """
    _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input prelu addmm addmv addr addbmm baddbmm bmm mm mv matmul
    einsum linear linalg_vecdot linalg_multi_dot chain_matmul scaled_dot_product_attention
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""
_FLOAT32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt softplus logsumexp
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim norm.Scalar norm.ScalarOpt_dim renorm
    cosine_similarity dist pdist cdist poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
"""
_FLOAT32_UNLESS_TOLD = """
    prod prod.dim_int sum sum.dim_IntList cumprod cumsum softmax.int log_softmax.int
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"


def register() -> None:
    whole: dict[Any, Callable[..., Any]] = {aten.linear.default: _linear, aten.addmm.default: _addmm}
    for names, rule in (
        (_LOWER_PRECISION, _in_lower_precision),
        (_FLOAT32, partial(_in_type, torch.float32)),
        (_FLOAT32_UNLESS_TOLD, _in_float32_unless_told),
        (_WIDEST, _in_widest),
        ("binary_cross_entropy", _refuse),
    ):
        for operator in _operators(names):
            hooks.implement_autocast(operator, whole.get(operator, rule))


def _operators(names: str) -> Iterator[Any]:
    for packet, _, overload in (name.partition(".") for name in names.split()):
        if is_autocast_on_cuda(
            f"aten::{packet}.{overload}".rstrip(".")
        ):  # versions of PyTorch differ a little
            yield getattr(getattr(aten, packet), overload or "default")


def _is_eligible(item: Any) -> bool:
    is_float = isinstance(item, Tensor) and item.is_floating_point() and item.dtype is not torch.float64
    return is_float and item.device.type == hooks.NAME


def _cast(item: Any, dtype: torch.dtype) -> Any:
    if isinstance(item, list):
        return [_cast(part, dtype) for part in item]
    return item.to(dtype) if _is_eligible(item) else item


def _in_type(dtype: torch.dtype, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*[_cast(x, dtype) for x in args], **{name: _cast(x, dtype) for name, x in kwargs.items()})


def _in_lower_precision(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return _in_type(torch.get_autocast_dtype(hooks.NAME), operator, *args, **kwargs)


def _linear(operator: Any, *args: Any) -> Any:
    if autocast_linear.is_usual(*args):
        return autocast_linear.linear(*args)
    return _in_lower_precision(operator, *args)


def _addmm(operator: Any, bias: Tensor, x: Tensor, weight: Tensor, **factors: Any) -> Any:
    """GPT-2's layers are written so."""
    if not factors and x.dim() == 2 and autocast_linear.is_usual(x, weight, bias, transposed=True):
        return autocast_linear.linear(x, weight, bias, transposed=True)
    return _in_lower_precision(operator, bias, x, weight, **factors)


def _in_widest(operator: Any, *args: Any, **kwargs: Any) -> Any:
    lower = torch.get_autocast_dtype(hooks.NAME)
    is_lower = all(x.dtype is lower for x in tree_leaves((args, kwargs)) if _is_eligible(x))
    return _in_type(lower if is_lower else torch.float32, operator, *args, **kwargs)


def _in_float32_unless_told(operator: Any, *args: Any, **kwargs: Any) -> Any:
    place = [formal.name for formal in schema_of(operator).arguments].index("dtype")
    if _is_eligible(args[0]) and len(args) <= place and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    return operator(*args, **kwargs)


def _refuse(*_: Any, **__: Any) -> Any:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, as their gradients may not fit in half: "
        "use binary_cross_entropy_with_logits or BCEWithLogitsLoss"
    )
