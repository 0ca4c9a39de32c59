"""The fused operators of `GradScaler` and Adam, in terms of others, so that they stay on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def unscale_(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1.0)
        gradient.mul_(inverse_scale.reshape(()))


def update_scale_(
    scale: Tensor, successes: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    failed = found_inf.reshape(()) != 0
    is_due, grown = (successes + 1 == interval) & ~failed, scale * growth
    scale.copy_(torch.where(failed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))
    successes.add_(1).masked_fill_(failed | is_due, 0)
    return scale


def adam_(
    decouples_decay: bool,
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    largest_squares: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    def store(target: Tensor, value: Tensor) -> None:
        target.copy_(value if found_inf is None else torch.where(found_inf.reshape(()) == 1, target, value))

    for at, (stored, step) in enumerate(zip(weights, steps, strict=True)):
        wide = torch.promote_types(stored.dtype, torch.float32)
        weight, gradient, mean, square = (x[at].to(wide) for x in (weights, gradients, means, squares))
        if grad_scale is not None:
            store(gradients[at], gradient := gradient / grad_scale.reshape(()))
        gradient = -gradient if maximize else gradient
        if weight_decay and decouples_decay:
            weight = weight * (1 - lr * weight_decay)
        elif weight_decay:
            gradient = gradient.add(weight, alpha=weight_decay)
        store(means[at], mean := mean.lerp(gradient, 1 - beta1))
        store(squares[at], square := torch.addcmul(square * beta2, gradient, gradient, value=1 - beta2))
        if amsgrad:
            store(largest_squares[at], square := torch.maximum(largest_squares[at], square))
        first, second = (_one_minus_power(beta, step.to(wide)) for beta in (beta1, beta2))
        store(stored, weight - mean * (lr / first) / ((square / second).sqrt() + eps))


def _one_minus_power(base: float, exponent: Tensor) -> Tensor:
    """A plain power of 0.999 would lose three of float32's digits."""
    return -(exponent * math.log(base)).expm1() if base else torch.ones_like(exponent)
