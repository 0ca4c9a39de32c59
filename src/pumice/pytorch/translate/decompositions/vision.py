"""torchvision's `nms` and `roi_align`."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.translate.decompositions.registry import decomposes, fused, iterate, read_size
from pumice.pytorch.translate.decompositions.selecting import nonzero


@fused
def _unsuppressed(boxes: Tensor, is_kept: Tensor, threshold: float) -> Tensor:
    """Which boxes no earlier kept one overlaps. All pairs are compared, but none is stored."""
    own, other = boxes[:, None].unbind(2), boxes[None].unbind(2)
    width, height = (
        (torch.minimum(own[at + 2], other[at + 2]) - torch.maximum(own[at], other[at])).clamp_min(0)
        for at in (0, 1)
    )
    areas = [(right - left) * (bottom - top) for left, top, right, bottom in (other, own)]
    overlaps = width * height / (areas[0] + areas[1] - width * height) > threshold
    places = torch.arange(boxes.shape[0], device=boxes.device)
    return ~(overlaps & (places < places[:, None]) & is_kept).any(1)


@decomposes("torchvision.nms.default", eager=True)
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Greedy suppression is the fixed point of suppressing all at once. It takes as many steps as the longest
    chain of overlaps has boxes.
    """
    if boxes.dim() != 2 or boxes.shape[1] != 4 or scores.dim() != 1:
        raise RuntimeError("nms takes boxes of [N, 4] and scores of [N]")
    order = scores.sort(descending=True, stable=True).indices

    def step(is_kept: Tensor, _before: Tensor, ranked: Tensor) -> tuple[Tensor, Tensor]:
        return _unsuppressed(ranked, is_kept, threshold), is_kept.clone()

    start = torch.ones_like(order, dtype=torch.bool), torch.zeros_like(order, dtype=torch.bool)
    ranked = boxes.index_select(0, order).to(torch.promote_types(boxes.dtype, torch.float32))
    is_kept, _ = iterate(lambda now, before, _: (now != before).any(), step, start, ranked)
    return order.index_select(0, nonzero(is_kept)[:, 0])


def _extent(
    rois: Tensor, axis: int, scale: float, bins: int, ratio: int, aligned: bool
) -> tuple[Tensor, ...]:
    """Along the height (0) or the width: each region's start, the size of its bins, and their samples."""
    start, end = (
        rois[:, at - axis].to(torch.promote_types(rois.dtype, torch.float32)) * scale - 0.5 * aligned
        for at in (2, 4)
    )
    size = (end - start if aligned else (end - start).clamp_min(1)) / bins
    return start, size, torch.full_like(size, ratio) if ratio > 0 else size.ceil()


def _sample_places(
    rois: Tensor, scale: float, bins: tuple[int, int], ratio: int, aligned: bool
) -> list[Tensor]:
    """For each axis, a count up to the most samples that any bin has."""
    counts = (
        torch.nn.functional.pad(_extent(rois, at, scale, bins[at], ratio, aligned)[2], (0, 1), value=1)
        for at in (0, 1)
    )
    return [
        torch.arange(ratio if ratio > 0 else read_size(x.max().long()), device=rois.device) for x in counts
    ]


def _corners(rois: Tensor, lengths: Any, samples: Any, scale: float, bins: Any, *how: Any) -> Iterator[Any]:
    """Places and weights that broadcast to `[regions, 1, height, width, samples down, samples across]`."""
    taps = []
    for axis, (length, sample) in enumerate(zip(lengths, samples, strict=True)):
        start, size, count = (x[:, None, None] for x in _extent(rois, axis, scale, bins[axis], *how))
        at = (
            start
            + torch.arange(bins[axis], device=rois.device)[:, None] * size
            + (sample + 0.5) * size / count
        )
        counts = (sample < count) & (at >= -1) & (at <= length)
        at = torch.where(counts, at.clamp_min(0), 0).clamp_max(length - 1)
        low = at.floor()
        pairs = (low, 1 - (at - low)), ((low + 1).clamp_max(length - 1), at - low)
        spread = (slice(None), None, *[None] * axis, slice(None), None, slice(None), *[None] * (1 - axis))
        taps.append(
            [(x.long()[spread], torch.where(counts, y / count, 0)[spread], counts[spread]) for x, y in pairs]
        )
    image = rois[:, 0].long()[:, None, None, None, None, None]
    for (y, down, is_down), (x, across, is_across) in product(*taps):
        yield image, y, x, down * across, is_down & is_across


def _channels(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)[:, None, None, None, None]


@fused
def _pooled_regions(
    x: Tensor,
    rois: Tensor,
    down: Tensor,
    across: Tensor,
    scale: float,
    bins: list[int],
    ratio: int,
    aligned: bool,
) -> Tensor:
    corners = _corners(rois, x.shape[2:], (down, across), scale, bins, ratio, aligned)
    terms = [
        torch.where(counts, x[n, _channels(x.shape[1], x), y, at] * w, 0) for n, y, at, w, counts in corners
    ]
    return sum(terms[1:], terms[0]).sum((4, 5)).to(x.dtype)


@fused
def _spread_regions(
    like: Tensor,
    gradient: Tensor,
    rois: Tensor,
    down: Tensor,
    across: Tensor,
    scale: float,
    bins: list[int],
    ratio: int,
    aligned: bool,
) -> Tensor:
    total = torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))
    for n, y, x, w, counts in _corners(rois, like.shape[2:], (down, across), scale, bins, ratio, aligned):
        shares = torch.where(counts, gradient[..., None, None] * w, 0)
        total = total.index_put((n, _channels(like.shape[1], like), y, x), shares, accumulate=True)
    return total.to(like.dtype)


@decomposes("torchvision.roi_align.default", eager=True)
def roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, *how: Any) -> Any:
    samples = _sample_places(rois, scale, (height, width), *how)
    return _pooled_regions(x, rois, *samples, scale, [height, width], *how)


@decomposes("torchvision._roi_align_backward.default", eager=True)
def roi_align_backward(
    gradient: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any
) -> Any:
    like, samples = gradient.new_empty(rest[:4]), _sample_places(rois, scale, (height, width), *rest[4:])
    return _spread_regions(like, gradient, rois, *samples, scale, [height, width], *rest[4:])
