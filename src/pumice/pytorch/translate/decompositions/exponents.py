"""Scaling by powers of two."""

import torch
from torch import Tensor

from pumice.pytorch.translate.decompositions.registry import decomposes, fused


@decomposes("aten.ldexp.Tensor", eager=True)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    if x.is_floating_point() and not (exponent.is_floating_point() or exponent.is_complex()):
        return _scaled_in_steps(x, exponent)  # type: ignore[no-any-return]
    is_default = x.dtype is torch.float32 or not (x.is_floating_point() or x.is_complex())
    return x * torch.pow(2.0 if is_default else x.new_full((), 2), exponent)


@fused
def _scaled_in_steps(x: Tensor, exponent: Tensor) -> Tensor:
    """The whole power may be out of range where the result is not, and a GPU's `exp2` need not be exact."""
    dtype, bits = (torch.float64, 9) if x.dtype is torch.float64 else (torch.float32, 6)
    steps = [2**bits] * 4 + [2**bit for bit in reversed(range(bits))]
    result, left = x.to(dtype), exponent.long().clamp(-sum(steps), sum(steps)).int()
    for step in steps:
        up, down = left >= step, left <= -step
        result = torch.where(up, result * 2.0**step, torch.where(down, result * 2.0**-step, result))
        left = torch.where(up, left - step, torch.where(down, left + step, left))
    return result.to(x.dtype)
