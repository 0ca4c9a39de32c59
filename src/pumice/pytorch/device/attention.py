"""`scaled_dot_product_attention` on "vk", which stays whole with gradients and dropout too."""

import math
from typing import Any

import torch
from torch import Tensor

from pumice.ir.attention_passes import RANDOM_BITS, dropout_threshold
from pumice.ir.hashing import ROUNDS
from pumice.ir.indexing import inverse_order, row_major
from pumice.pytorch.compat import hooks
from pumice.pytorch.device.layouts import order_of
from pumice.pytorch.device.operators import Operator
from pumice.pytorch.translate.operators.attention_training import own
from pumice.pytorch.translate.registry import aten
from pumice.pytorch.translate.sizes import hint_of

_SIDE_BY_SIDE = (0, 2, 1, 3)
"""The order of the fused operator's result, and of most models' queries."""
_attention = Operator(aten.scaled_dot_product_attention.default)


def without_autograd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **settings: Any,
) -> Any:
    if dropout_p:
        return with_autograd(query, key, value, attn_mask, dropout_p, is_causal, **settings)
    return _attention(query, key, value, attn_mask, 0.0, is_causal, **settings)


def with_autograd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch would hand an outside device the parts one by one, as it still does for unusual calls."""
    if _is_usual(query, key, value, attn_mask, enable_gqa) and 0 <= dropout_p < 1 and _may_fuse():
        seed = (
            torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=query.device)
            if dropout_p
            else None
        )
        order = order_of(list(map(hint_of, query.shape)), list(map(hint_of, query.stride())))
        if any(x.stride(3) != 1 for x in (query, key, value)):
            # PyTorch's own would run in parts, which save copies, and so allow a later write to these.
            query, key, value, order = query.clone(), key.clone(), value.clone(), row_major(4)
        scale = int(query.shape[3]) ** -0.5 if scale is None else scale
        result = _Fused.apply(query, key, value, attn_mask, seed, scale, is_causal, dropout_p)  # type: ignore[no-untyped-call]
        # PyTorch's result lies as the query does, and a later `view` may count on that.
        return (
            result
            if order == _SIDE_BY_SIDE
            else result.permute(order).contiguous().permute(inverse_order(order))
        )
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    in_parts = aten._scaled_dot_product_attention_math
    return in_parts(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _is_usual(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, has_groups: bool) -> bool:
    if not (query.dim() == key.dim() == value.dim() == 4 and query.dtype == key.dtype == value.dtype):
        return False
    if not (query.is_floating_point() and all(x.numel() for x in (query, key, value))):
        return False
    (batch, heads, queries, width), (_, shared, keys, _) = query.shape, key.shape
    if (
        key.shape != (batch, shared if has_groups else heads, keys, width)
        or heads % shared
        or value.shape[:3] != key.shape[:3]
    ):
        return False
    if mask is None:
        return True
    sizes = zip(mask.shape[::-1], (keys, queries, heads, batch), strict=False)
    fits = 2 <= mask.dim() <= 4 and all(size == whole or size == 1 for size, whole in sizes)
    return fits and not mask.requires_grad and mask.dtype in (torch.bool, torch.float32, query.dtype)


def _may_fuse() -> bool:
    """Code that needs forward derivatives may ask for the parts, with `sdpa_kernel(MATH)`."""
    switches: Any = torch.backends.cuda
    is_on = (
        switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled()
    )
    return bool(is_on) and not hooks.transforms_are_active()


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *args: Any) -> Any:
        result, statistics = own.attention.default(*args)
        context.save_for_backward(statistics, *args[:5])
        context.settings = args[5:]
        return result

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        # For second derivatives, autograd must see the parts.
        function = _backward_in_parts if torch.is_grad_enabled() else own.attention_backward.default
        return *function(*gradients, *context.saved_tensors, *context.settings), *[None] * 5


def _forward_in_parts(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    """With the very same dropout, for what is too large for a kernel or of a type that the device lacks."""
    probabilities, factors, statistics = _probabilities(query, key, *rest)
    return _side_by_side((probabilities * factors) @ _widened(value, query), query.dtype), statistics


def _backward_in_parts(
    gradient: Tensor,
    _statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rest: Any,
) -> Any:
    (probabilities, factors, _), scale = _probabilities(query, key, *rest), rest[2]
    wide_gradient, wide_query, wide_key, wide_value = (
        _widened(x, query) for x in (gradient, query, key, value)
    )
    weighted = probabilities * factors * (wide_gradient @ wide_value.mT)
    of_scores = (weighted - probabilities * weighted.sum(3, keepdim=True)) * scale
    by_key = of_scores.mT @ wide_query, (probabilities * factors).mT @ wide_gradient
    found = of_scores @ wide_key, *(x.unflatten(1, (key.shape[1], -1)).sum(2) for x in by_key)
    return tuple(_side_by_side(x, query.dtype) for x in found)


torch.library.impl("pumice::attention", "CPU")(_forward_in_parts)
torch.library.impl("pumice::attention_backward", "CPU")(_backward_in_parts)


def _probabilities(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    dropout: float,
) -> tuple[Tensor, Tensor | float, Tensor]:
    """Also dropout's factors, and the statistics."""
    scores = _widened(query, query) @ _widened(key, query).mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -math.inf)
    row_max = scores.detach().amax(3, keepdim=True)
    powers = (scores - row_max.masked_fill(row_max == -math.inf, 0)).exp()
    row_sum = powers.sum(3, keepdim=True)
    factors = 1.0 if seed is None else _kept(scores.shape, seed, dropout).to(scores.dtype) / (1 - dropout)
    return powers / row_sum.masked_fill(row_sum == 0, 1), factors, torch.cat([row_max, row_sum], 3)


def _kept(shape: torch.Size, seed: Tensor, dropout: float) -> Tensor:
    def mixed(x: Tensor) -> Tensor:
        for shift, factor in ROUNDS:
            x = (x ^ (x & 0xFFFFFFFF) >> shift) * factor & 0xFFFFFFFF
        return x

    rows, columns = (torch.arange(count, device=seed.device) for count in (shape[:3].numel(), shape[3]))
    bits = mixed(mixed(rows + seed[0]) + seed[1]).view(*shape[:3], 1) ^ mixed(
        mixed(columns + seed[1]) + seed[0]
    )
    return mixed(bits) >> 32 - RANDOM_BITS >= dropout_threshold(dropout)


def _widened(x: Tensor, query: Tensor) -> Tensor:
    """In the type of the sums, with a head for each of the query's."""
    grouped = x[:, :, None].expand(-1, -1, query.shape[1] // x.shape[1], -1, -1)
    return grouped.flatten(1, 2).to(torch.promote_types(x.dtype, torch.float32))


def _side_by_side(heads: Tensor, dtype: torch.dtype) -> Tensor:
    return heads.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)
