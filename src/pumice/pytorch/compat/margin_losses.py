"""The margin losses, as PyTorch's kernels compute them.

Its decompositions count the padding after a sample's labels as class 0, and keep margins that are NaN.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MEAN, _SUM = 1, 2


def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    if x.dim() > 2 or target.shape != x.shape or 0 in x.shape[-1:]:
        raise RuntimeError(
            "multilabel_margin_loss takes scores of [C] or [N, C], and a target of that shape: "
            f"got {list(x.shape)} and {list(target.shape)}"
        )
    scores, labels = torch.atleast_2d(_widened(x), target)
    is_label = (labels == -1).cumsum(1) == 0
    classes = torch.arange(scores.shape[1], device=x.device)
    is_target = ((labels[..., None] == classes) & is_label[..., None]).any(1)
    margins = 1 - scores.gather(1, torch.where(is_label, labels, 0))[..., None] + scores[:, None]
    counted = torch.where(is_label[..., None] & ~is_target[:, None] & (margins > 0), margins, 0)
    losses = (counted.sum((1, 2)) / scores.shape[1]).reshape(x.shape[:-1])
    return _reduced(losses, reduction).to(x.dtype), is_target.to(x.dtype).reshape(x.shape)


def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: Any = 1,
    margin: Any = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    scores, labels = torch.atleast_2d(_widened(x)), target.reshape(-1, 1)
    if p not in (1, 2) or x.dim() > 2 or target.dim() > 1 or labels.shape[0] != scores.shape[0]:
        raise RuntimeError(
            "multi_margin_loss takes scores of [C] or [N, C], a label for each row, and a p of 1 or 2: "
            f"got {list(x.shape)}, {list(target.shape)} and {p}"
        )
    if weight is not None and weight.numel() != scores.shape[1]:
        raise RuntimeError(f"multi_margin_loss got {weight.numel()} weights for {scores.shape[1]} classes")
    margins = margin - scores.gather(1, labels) + scores
    terms = margins if p == 1 else margins * margins
    terms = terms if weight is None else terms * weight.reshape(-1)[labels]
    is_other = labels != torch.arange(scores.shape[1], device=x.device)
    losses = torch.where(is_other & (margins > 0), terms, 0).mean(1).reshape(target.shape)
    return _reduced(losses, reduction).to(x.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


MARGIN_LOSSES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.multi_margin_loss.default: multi_margin_loss,
    torch.ops.aten.multilabel_margin_loss_forward.default: multilabel_margin_loss,
}
