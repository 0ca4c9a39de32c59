"""Orthogonal polynomials without a closed form, by their recurrences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.compat.dispatcher import is_traced
from pumice.pytorch.translate.decompositions.registry import decomposes, iterate

_RECURRENCES: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "hermite_polynomial_h": lambda k, x, p, before: 2 * x * p - 2 * k * before,
    "hermite_polynomial_he": lambda k, x, p, before: x * p - k * before,
    "laguerre_polynomial_l": lambda k, x, p, before: ((2 * k + (1 - x)) * p - k * before) / (k + 1),
    "legendre_polynomial_p": lambda k, x, p, before: ((2 * k + 1) * x * p - k * before) / (k + 1),
}
"""Each gives the polynomial of degree k + 1."""


def _polynomial(recurrence: Callable[..., Tensor], x: Any, n: Any) -> Any:
    dtype, device = torch.result_type(x, n), (x if isinstance(x, Tensor) else n).device
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    operands = tuple(
        y.to(device, dtype) if isinstance(y, Tensor) else torch.full((), y, dtype=dtype, device=device)
        for y in (x, n)
    )
    x, n = (y.clone(memory_format=torch.contiguous_format) for y in torch.broadcast_tensors(*operands))

    def goes_on(k: Tensor, p: Tensor, _before: Tensor, _x: Tensor, n: Tensor) -> Tensor:
        return ((k + 1 <= n) & ~p.isnan()).any()

    def step(k: Tensor, p: Tensor, before: Tensor, x: Tensor, n: Tensor) -> tuple[Tensor, ...]:
        return k + 1, torch.where(k + 1 <= n, recurrence(k.to(dtype), x, p, before), p), p.clone()

    start = n.new_zeros((), dtype=torch.int64), (n > -1).to(dtype), torch.zeros_like(x)
    result = iterate(goes_on, step, start, x, n)[1]
    if all(y.is_contiguous() for y in operands) or is_traced(result):
        return result
    return torch.add(*operands).copy_(result)  # laid out like any elementwise result


for _name, _recurrence in _RECURRENCES.items():
    _overloads = (f"aten.special_{_name}.{x}" for x in ("default", "x_scalar", "n_scalar"))
    decomposes(*_overloads, eager=True)(partial(_polynomial, _recurrence))
