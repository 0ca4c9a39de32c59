"""Linear resampling, as PyTorch's CPU kernels compute it.

PyTorch's decomposition differs in two ways. It scales an axis whose size stays the same, and it subtracts
neighbours, which turns an infinity into NaN.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true


def interpolate_linearly(
    x: Tensor, sizes: Sequence[Any], align_corners: bool, factors: Sequence[float | None]
) -> Tensor:
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    neighbours = []
    for axis, (old, new, factor) in enumerate(zip(x.shape[2:], sizes, factors, strict=True)):
        at = torch.arange(new, device=x.device).to(dtype).view(-1, *[1] * (len(sizes) - axis - 1))
        neighbours.append(_neighbours(at, old, align_corners, factor))

    def blended(*places: Tensor) -> Any:
        if len(places) == len(neighbours):
            return torch.ops.aten._unsafe_index(x, [None, None, *places]).to(dtype)
        below, above, share = neighbours[len(places)]
        return blended(*places, below) * (1 - share) + blended(*places, above) * share

    result: Tensor = blended().contiguous(memory_format=suggest_memory_format(x))
    return (result if x.is_floating_point() else result.round()).to(x.dtype)


def _neighbours(at: Tensor, old: Any, align_corners: bool, factor: float | None) -> tuple[Tensor, ...]:
    """For each new position: the old ones below and above it, and the share of the upper one."""
    new = at.shape[0]
    if align_corners:
        position = at * ((old - 1.0) / (new - 1.0) if new > 1 else 0)
    else:
        position = ((at + 0.5) * (1 / factor if factor and factor > 0 else old / new) - 0.5).clamp(min=0)
    step: Any = 1
    if not statically_known_true(old != new):  # as a tensor, the comparison adds no guard
        stays = torch.full((), old - new, device=at.device) == 0
        position, step = torch.where(stays, at, position), (~stays).long()
    below = position.long().clamp(max=old - 1)
    return below, (below + step).clamp(max=old - 1), (position - below).clamp(0, 1)
