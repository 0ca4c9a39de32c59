"""Histograms."""

from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.translate.decompositions.registry import decomposes, require


def integer_histc(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    """CUDA has it and the CPU lacks it. Mixtures of experts count their tokens with it."""
    _check(bins, min, max)
    counts, values = x.new_zeros(bins, dtype=torch.int32), x.reshape(-1).long()
    if x.numel():
        low, high = (values.min(), values.max()) if min == max else (int(min), int(max))
        low, high = low - 1 * (low == high), high + 1 * (low == high)
        places = ((values - low) * bins // (high - low)).clamp(0, bins - 1)
        counts = counts.index_add(0, places, ((values >= low) & (values <= high)).int())
    return counts.to(x.dtype)


def _check(bins: int, low: float, high: float) -> None:
    if bins <= 0 or high < low:
        raise RuntimeError("bins must be > 0" if bins <= 0 else "max must be larger than min")


def _range(values: Tensor, ends: Any, margin: float) -> tuple[Tensor, Tensor]:
    """Without `ends` it is the data's. One without a width gets a `margin` on both sides."""
    if ends is None and values.numel():
        low, high = values.min(), values.max()
    else:
        low, high = (values.new_full((), x) for x in ends or (0, 0))
    require(low.isfinite() & high.isfinite(), "the range of a histogram is not finite")
    return low - margin * (low == high), high + margin * (low == high)


@decomposes("aten.histc.default", applies=lambda x, *_: x.is_floating_point())
def histc(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    _check(bins, min, max)
    values = x.reshape(-1)
    low, high = _range(values, None if min == max else (min, max), 1)
    places = ((values - low) * bins / (high - low)).nan_to_num(0).clamp(0, bins).int().clamp_max(bins - 1)
    counts = x.new_zeros(bins, dtype=torch.int32)
    return counts.index_add(0, places, ((values >= low) & (values <= high)).int()).to(x.dtype)


@decomposes("aten.histogram.bins_tensor")
def histogram(x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False) -> Any:
    values, bins = x.reshape(-1), edges.shape[0] - 1
    places = (torch.searchsorted(edges, values, right=True) - 1).clamp(0, bins - 1)
    is_inside = (values >= edges[0]) & (values <= edges[-1])
    weights = is_inside.int() if weight is None else torch.where(is_inside, weight.reshape(-1), 0)
    counts = weights.new_zeros(bins).index_add(0, places, weights).to(x.dtype)
    return counts / counts.sum() / edges.diff() if density else counts, edges.clone()


@decomposes("aten.histogram.bin_ct")
def even_histogram(x: Tensor, bins: int = 100, *, range: Any = None, **settings: Any) -> Any:
    _check(bins, *(range or (0, 0)))
    ends = _range(x, range or (None if x.numel() else (0, 1)), 0.5)
    return histogram(x, torch.linspace(*ends, bins + 1, dtype=x.dtype, device=x.device), **settings)
