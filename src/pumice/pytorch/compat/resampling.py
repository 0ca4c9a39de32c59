"""AOTAutograd takes resampling apart before it asks for decompositions, and rounds integers unlike eager."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import DispatchKey

from pumice.pytorch.compat.python_kernels import wrapped_kernels

_PACKETS = torch.ops.aten.upsample_bilinear2d, torch.ops.aten.upsample_bicubic2d


def integer_resampling_whole() -> AbstractContextManager[None]:
    """Hold `tracing_lock`."""
    return wrapped_kernels([op for packet in _PACKETS for op in (packet.default, packet.vec)], _resample)


def _resample(op: Any, stock: Callable[..., Any], x: torch.Tensor, *settings: Any, **named: Any) -> Any:
    if x.is_floating_point():
        return stock(x, *settings, **named)
    if op is op.overloadpacket.vec:  # whose C++ works out the size, and calls the other overload
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, x, *settings, **named)
    with torch._C._AutoDispatchBelowAutograd():
        return op(x, *settings, **named)
