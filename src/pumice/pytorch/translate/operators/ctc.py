"""Connectionist temporal classification, with padded labels and with lengths that are tensors."""

import math
from typing import Any

import torch

from pumice.ir import DType, Scalar, Value, build, elementwise, fill, ops, where
from pumice.pytorch.translate.operators.arithmetic import clamp, exp
from pumice.pytorch.translate.registry import translates

_OPERANDS = "Tensor log_probs, Tensor labels, Tensor times, Tensor lengths, int blank"
torch.library.define("pumice::ctc_loss", f"({_OPERANDS}) -> (Tensor, Tensor)")
torch.library.define(
    "pumice::ctc_loss_backward",
    f"({_OPERANDS}, Tensor gradient, Tensor loss, Tensor alpha, bool zero_infinity) -> Tensor",
)
torch.library.register_fake(
    "pumice::ctc_loss",
    lambda x, labels, *_: (
        x.new_empty(x.shape[1]),
        x.new_empty(x.shape[1], x.shape[0], 2 * labels.shape[1] + 1),
    ),
)
torch.library.register_fake("pumice::ctc_loss_backward", lambda x, *_: x.new_empty(x.shape))
own: Any = torch.ops.pumice


class _Trellis:
    """Its axes are the batch, the time and the state. Blanks and labels take turns as states."""

    def __init__(self, log_probs: Value, labels: Value, times: Value, lengths: Value, blank: int) -> None:
        count, self._log_probs = labels.shape[0], log_probs
        self.shape = count, log_probs.shape[0], 2 * labels.shape[1] + 1
        self.time, self.state = build.iota(self.shape, 1), build.iota(self.shape, 2)
        times, lengths = (build.reshape(x.to(DType.INT32), (count, 1, 1)) for x in (times, lengths))
        self.last_time, self.last_state = times - 1, lengths * 2
        self._labels, self._blank = build.pad(labels, (0, 0), (0, 1)), blank

    def classes(self, state: Value) -> Value:
        is_label = (state & 1).eq(1) & (state > 0) & (state < self.last_state)
        place = where(is_label, state / 2, 0)
        return where(is_label, build.gather(self._labels, [0, place], place.shape), self._blank)

    def emissions(self, time: Value, state: Value) -> Value:
        return build.gather(self._log_probs, [time, 0, self.classes(state)], self.shape)

    def paths(self, time: Value, state: Value, step: int) -> Value:
        """Visits the times and the states in the given order, in which states change by `step`."""
        skips = build.squeeze(self.classes(state).ne(self.classes(state - 2 * step)), [1])
        emissions = self.emissions(time, state)
        return Value(ops.ForwardAlgorithm(), [emissions, skips], emissions.dtype, self.shape)


@translates(own.ctc_loss.default, keeps_precision=True)
def ctc_loss(log_probs: Value, *targets: Any) -> list[Value]:
    trellis = _Trellis(log_probs, *targets)
    alpha, time, state = trellis.paths(trellis.time, trellis.state, 1), trellis.last_time, trellis.last_state
    blank, label = (
        build.gather(alpha, [0, clamp(time, 0), clamp(x, 0)], time.shape) for x in (state, state - 1)
    )
    total = elementwise(Scalar.LOG_ADD_EXP, blank, where(state > 0, label, -math.inf))
    total = where(time < 0, where(state > 0, fill(-math.inf, total.dtype), 0), total)
    return [build.reshape(-total, alpha.shape[:1]), alpha]


@translates(own.ctc_loss_backward.default, keeps_precision=True)
def ctc_loss_backward(
    log_probs: Value,
    labels: Value,
    times: Value,
    lengths: Value,
    blank: int,
    gradient: Value,
    loss: Value,
    alpha: Value,
    zero_infinity: bool,
) -> Value:
    """As PyTorch's, it is the gradient by the logits of which `log_probs` is the log-softmax."""
    trellis = _Trellis(log_probs, labels, times, lengths, blank)
    time, state = clamp(trellis.last_time - trellis.time, 0), clamp(trellis.last_state - trellis.state, 0)
    beta = build.gather(trellis.paths(time, state, -1), [0, time, state], trellis.shape)
    chances = exp(
        alpha
        + beta
        - trellis.emissions(trellis.time, trellis.state)
        + build.reshape(loss, (loss.numel, 1, 1))
    )
    sources: list[int | Value] = [1, 0, trellis.classes(trellis.state)]
    zeros, exists = fill(0, log_probs.dtype, log_probs.shape), trellis.state <= trellis.last_state
    slopes = exp(log_probs) - build.scatter(zeros, sources, chances, Scalar.ADD, enabled=exists)
    gradient, loss, times = (build.unsqueeze(x, 1) for x in (gradient, loss, times))
    slopes = where(loss.eq(math.inf), 0 if zero_infinity else math.nan, slopes * gradient)
    return where(build.iota(log_probs.shape, 0, times.dtype) < times, slopes, 0)
