"""`histc` of integers, which CUDA has and the CPU lacks. Mixtures of experts count their tokens with it."""

from typing import Any

import torch
from torch import Tensor


def integer_histc(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    """Equal ends mean the range of the data."""
    if bins <= 0 or max < min:
        raise RuntimeError("bins must be > 0" if bins <= 0 else "max must be larger than min")
    counts, values = x.new_zeros(bins, dtype=torch.int32), x.reshape(-1).long()
    if x.numel():
        low, high = (values.min(), values.max()) if min == max else (int(min), int(max))
        low, high = low - 1 * (low == high), high + 1 * (low == high)
        places = ((values - low) * bins // (high - low)).clamp(0, bins - 1)
        counts = counts.index_add(0, places, ((values >= low) & (values <= high)).int())
    return counts.to(x.dtype)
