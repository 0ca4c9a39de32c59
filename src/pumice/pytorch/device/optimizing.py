"""Fused optimisers and `GradScaler`'s operators. Each takes a dispatch or a few, for all parameters."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pumice.ir import Scalar, Value, elementwise, where
from pumice.pytorch.compat.dispatcher import schema_of
from pumice.pytorch.device import foreach
from pumice.pytorch.device.multi_tensor import Rows
from pumice.pytorch.device.on_cpu import run_on_cpu
from pumice.pytorch.translate.operators.arithmetic import sqrt
from pumice.pytorch.translate.registry import aten

Rule = Callable[[list[Value], Mapping[str, Value], frozenset[str]], list[Value]]
"""From a weight with its gradient and state, the settings and the switches, to the new weight and state."""


def kernels() -> Iterator[tuple[Any, Callable[..., Any]]]:
    yield aten._amp_foreach_non_finite_check_and_unscale_.default, unscale_
    yield aten._amp_update_scale_.default, update_scale_
    rules = {
        aten._fused_adam_: _adam,
        aten._fused_adamw_: _adamw,
        aten._fused_sgd_: _sgd,
        aten._fused_adagrad_: _adagrad,
    }
    for packet, rule in rules.items():
        for name in {"default", "tensor_lr"}.intersection(packet.overloads()):
            yield getattr(packet, name), partial(_fused_step, getattr(packet, name), rule)


def unscale_(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if not (filled := [x for x in gradients if x.numel()]):
        return
    largest = foreach.norms(filled, math.inf, filled[0].dtype)
    for x in filled if largest is None else [largest]:
        found_inf.masked_fill_(~x.isfinite().all(), 1.0)
    aten._foreach_mul_(filled, inverse_scale.reshape(()))


def update_scale_(
    scale: Tensor, successes: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    failed = found_inf.reshape(()) != 0
    is_due, grown = (successes + 1 == interval) & ~failed, scale * growth
    scale.copy_(torch.where(failed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))
    successes.add_(1).masked_fill_(failed | is_due, 0)
    return scale


def _fused_step(operator: Any, rule: Rule, *args: list[Tensor], **settings: Any) -> None:
    """The weights, gradients and states come first. A last list may count each weight's steps."""
    steps = args[-1:] if schema_of(operator).arguments[len(args) - 1].name == "state_steps" else ()
    lists = [x for x in args[: len(args) - len(steps)] if x]
    if not lists:
        return
    scalars = {
        name: [x] * len(args[0]) for name, x in settings.items() if isinstance(x, Tensor) and not x.is_cpu
    }
    scalars |= dict(zip(["step"], steps, strict=False))
    numbers = {
        name: float(x)
        for name, x in settings.items()
        if name not in scalars and type(x) is not bool and x is not None
    }
    # In float32, 0.999 has lost four digits of these. Their order is part of the kernel.
    for name in sorted({"beta1", "beta2"} & numbers.keys()):
        numbers |= {
            f"1 - {name}": 1 - numbers[name],
            f"log {name}": math.log(numbers[name]) if numbers[name] else -math.inf,
        }
    switches = frozenset(name for name, x in settings.items() if x is True or (name == "weight_decay" and x))
    written = tuple(at for at in range(len(lists)) if at != 1 or "grad_scale" in scalars)
    function = _update, rule, (*scalars, *numbers), switches, written
    rows = Rows(lists, list(scalars.values()), list(numbers.values()))
    if rows.table.is_plain and rows.table.are_apart:
        rows.update(function, written)
        return
    if not all(list(map(Tensor.size, x)) == list(map(Tensor.size, lists[0])) for x in lists):
        raise RuntimeError(f"{operator} needs a gradient and a state of the same shape for each parameter")
    for at, row in enumerate(zip(*lists, strict=True)):  # one by one, through copies
        copies = [[x.clone(memory_format=torch.contiguous_format)] for x in row]
        rows = Rows(copies, [x[at : at + 1] for x in scalars.values()], list(numbers.values()))
        if not rows.table.is_plain:
            own = [x[at : at + 1] for x in args]
            run_on_cpu(
                operator, own, settings, "its tensors are of a type or a size that kernels do not take"
            )
            continue
        rows.update(function, written)
        for place in written:
            row[place].copy_(copies[place][0])


def _update(
    rule: Rule, names: Sequence[str], switches: frozenset[str], written: Sequence[int], *operands: Value
) -> list[Value]:
    old, settings = operands[: -len(names)], dict(zip(names, operands[-len(names) :], strict=True))
    unscaled = old[1] / settings["grad_scale"] if "grad_scale" in settings else old[1]
    weight, *state = rule(
        [old[0], -unscaled if "maximize" in switches else unscaled, *old[2:]], settings, switches
    )
    new = [weight, unscaled, *state]
    return [
        where(settings["found_inf"].eq(1), old[at], new[at]) if "found_inf" in settings else new[at]
        for at in written
    ]


def _decayed(tensors: list[Value], settings: Mapping[str, Value], switches: frozenset[str]) -> Value:
    """The gradient with an L2 penalty's."""
    weight, gradient = tensors[:2]
    return gradient + weight * settings["weight_decay"] if "weight_decay" in switches else gradient


def _adam(tensors: list[Value], settings: Mapping[str, Value], switches: frozenset[str]) -> list[Value]:
    (weight, _, mean, square, *largest), gradient = tensors, _decayed(tensors, settings, switches)
    mean = foreach.lerp(mean, gradient, settings["1 - beta1"])
    square = square * settings["beta2"] + gradient * settings["1 - beta2"] * gradient
    peaks = [elementwise(Scalar.MAX, x, square) if "amsgrad" in switches else x for x in largest]
    first, second = (-elementwise(Scalar.EXPM1, settings["step"] * settings[f"log beta{n}"]) for n in (1, 2))
    spread = sqrt(peaks[0] if "amsgrad" in switches else square) / sqrt(second) + settings["eps"]
    return [weight - mean * (settings["lr"] / first) / spread, mean, square, *peaks]


def _adamw(tensors: list[Value], settings: Mapping[str, Value], switches: frozenset[str]) -> list[Value]:
    weight = tensors[0] * (1 - settings["lr"] * settings["weight_decay"])
    return _adam([weight, *tensors[1:]], settings, switches - {"weight_decay"})


def _sgd(tensors: list[Value], settings: Mapping[str, Value], switches: frozenset[str]) -> list[Value]:
    (weight, _, *velocities), gradient = tensors, _decayed(tensors, settings, switches)
    if velocities:
        momentum = settings["momentum"]
        later = velocities[0] * momentum + gradient * (1 - settings["dampening"])
        velocities = [gradient if "is_first_step" in switches else later]
        gradient = gradient + velocities[0] * momentum if "nesterov" in switches else velocities[0]
    return [weight - gradient * settings["lr"], *velocities]


def _adagrad(tensors: list[Value], settings: Mapping[str, Value], switches: frozenset[str]) -> list[Value]:
    (weight, _, total), gradient = tensors, _decayed(tensors, settings, switches)
    total, rate = (
        total + gradient * gradient,
        settings["lr"] / (1 + (settings["step"] - 1) * settings["lr_decay"]),
    )
    return [weight - gradient * rate / (sqrt(total) + settings["eps"]), total]
