"""Brings CTC's labels and lengths into the form that its kernels take."""

from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.translate.decompositions.registry import decomposes
from pumice.pytorch.translate.operators.ctc import own


def _operands(log_probs: Tensor, targets: Tensor, *both_lengths: Any) -> tuple[Tensor, ...]:
    times, lengths = (x.reshape(-1).tolist() if isinstance(x, Tensor) else x for x in both_lengths)
    (most, count, _), longest = log_probs.shape, max(lengths, default=0)
    if not len(times) == len(lengths) == count:
        raise RuntimeError("input_lengths and target_lengths must be of size batch_size")
    if min([0, *times, *lengths]) < 0 or max(times, default=0) > most:
        raise RuntimeError(f"Expected lengths that are not negative, and input_lengths of at most {most}")
    if (sum(lengths) != targets.shape[0]) if targets.dim() == 1 else (longest > targets.shape[1]):
        raise RuntimeError(f"target_lengths do not fit targets of size {list(targets.shape)}")
    times, lengths = torch.tensor([times, lengths], device=log_probs.device).unbind()
    targets = targets.to(log_probs.device)
    if targets.dim() == 2:
        return log_probs, targets[:, :longest], times, lengths
    places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(longest, device=targets.device)
    return log_probs, targets[places.clamp_max(targets.shape[0] - 1)], times, lengths


@decomposes("aten._ctc_loss.default", "aten._ctc_loss.Tensor", eager=True)
def ctc_loss(log_probs: Tensor, targets: Tensor, times: Any, lengths: Any, blank: int = 0, *_: bool) -> Any:
    if not 0 <= blank < log_probs.shape[2]:
        raise RuntimeError("blank must be in label range")
    return own.ctc_loss(*_operands(log_probs, targets, times, lengths), blank)


@decomposes("aten._ctc_loss_backward.default", "aten._ctc_loss_backward.Tensor", eager=True)
def ctc_loss_backward(
    gradient: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    times: Any,
    lengths: Any,
    loss: Tensor,
    alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Any:
    return own.ctc_loss_backward(
        *_operands(log_probs, targets, times, lengths), blank, gradient, loss, alpha, zero_infinity
    )
