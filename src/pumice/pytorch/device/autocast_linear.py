"""`linear` under autocast, as one operator each way. So is `addmm`, whose weight is `transposed`.

In parts it is ten operators and nine views, and a transformer's training step waits for the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.compat import hooks
from pumice.pytorch.device.operators import Operator

torch.library.define(
    "pumice::cast_linear",
    "(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype, bool transposed) -> Tensor[]",
)
torch.library.define(
    "pumice::cast_linear_backward",
    "(Tensor gradient, Tensor? x, Tensor? weight, ScalarType? of_x, ScalarType? of_weight, "
    "ScalarType? of_bias, bool transposed) -> Tensor[]",
)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, transposed: bool
) -> list[Tensor]:
    """The result, and then those of `x` and `weight` that had to be cast."""
    cast = x.to(dtype), weight.to(dtype)
    result = torch.nn.functional.linear(
        cast[0], cast[1].mT if transposed else cast[1], None if bias is None else bias.to(dtype)
    )
    return [result, *(new for new, old in zip(cast, (x, weight), strict=True) if old.dtype is not dtype)]


def _backward(
    gradient: Tensor, x: Any, weight: Any, of_x: Any, of_weight: Any, of_bias: Any, transposed: bool
) -> list[Tensor]:
    """The gradients whose types are given."""
    rows, found = gradient.reshape(-1, gradient.shape[-1]), []
    if of_x:
        found.append((gradient @ (weight.mT if transposed else weight)).to(of_x))
    if of_weight:
        inputs = x.reshape(-1, x.shape[-1])
        found.append((inputs.mT @ rows if transposed else rows.mT @ inputs).to(of_weight))
    return [*found, rows.sum(0).to(of_bias)] if of_bias else found


torch.library.impl("pumice::cast_linear", "CompositeImplicitAutograd")(_forward)
torch.library.impl("pumice::cast_linear_backward", "CompositeImplicitAutograd")(_backward)
_whole_forward = Operator(torch.ops.pumice.cast_linear.default)
_whole_backward = Operator(torch.ops.pumice.cast_linear_backward.default)


def is_usual(x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> bool:
    """Whether it is a layer's call with gradients, and nothing else needs to see its parts."""
    given = (x, weight) if bias is None else (x, weight, bias)
    if not (hooks.are_plain_for_autograd(given) and all(y.dtype in _FLOATS for y in given)):
        return False
    shape = weight.shape[::-1] if transposed else weight.shape
    fits = x.dim() > 1 and len(shape) == 2 and x.shape[-1] == shape[1]
    return fits and 0 not in (x.numel(), weight.numel()) and (bias is None or bias.shape == shape[:1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Any:
    dtype = torch.get_autocast_dtype(hooks.NAME)
    return _Linear.apply(x, weight, bias, dtype, transposed)[0]  # type: ignore[no-untyped-call]


class _Linear(torch.autograd.Function):
    """The casts are results too, so that second derivatives reach the inputs through them."""

    @staticmethod
    def forward(context: Any, *args: Any) -> Any:
        *given, dtype, context.transposed = args
        results, wanted = _whole_forward(*args), context.needs_input_grad
        context.are_cast = [x.dtype is not dtype for x in given[:2]]
        context.dtypes = [x.dtype if is_wanted else None for x, is_wanted in zip(given, wanted, strict=False)]
        casts = _spread(results[1:], context.are_cast)
        x, weight = (old if new is None else new for new, old in zip(casts, given, strict=False))
        context.save_for_backward(x if wanted[1] else None, weight if wanted[0] else None)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        gradient, dtypes, found = gradients[0], context.dtypes, [None] * 3
        if gradient is not None:
            is_whole = not torch.is_grad_enabled() and hooks.are_plain([gradient])
            function: Any = _whole_backward if is_whole else _backward
            found = _spread(function(gradient, *context.saved_tensors, *dtypes, context.transposed), dtypes)
        for at, of_cast in enumerate(_spread(gradients[1:], context.are_cast)):
            if of_cast is not None and dtypes[at]:
                found[at] = of_cast.to(dtypes[at]) + (0 if found[at] is None else found[at])
        return *found, None, None


def _spread(items: Sequence[Any], places: Sequence[object]) -> list[Any]:
    """An item at each place that is true, and None at the others."""
    pending = iter(items)
    return [next(pending) if place else None for place in places]
