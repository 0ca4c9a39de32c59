"""AOTAutograd takes resampling apart before it asks for decompositions, and rounds integers unlike eager."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey

_PACKETS = torch.ops.aten.upsample_bilinear2d, torch.ops.aten.upsample_bicubic2d
_KEYS = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd


@contextmanager
def integer_resampling_whole() -> Iterator[None]:
    """Hold `tracing_lock`."""
    overloads = [op for packet in _PACKETS for op in (packet.default, packet.vec)]
    stock = {(op, key): op.py_kernels[key] for op in overloads for key in _KEYS if key in op.py_kernels}
    try:
        _install({(op, key): partial(_resample, op, kernel) for (op, key), kernel in stock.items()})
        yield
    finally:
        _install(stock)


def _install(kernels: dict[tuple[Any, DispatchKey], Callable[..., Any]]) -> None:
    for (op, key), kernel in kernels.items():
        op.py_kernels[key] = kernel
        op._dispatch_cache.clear()


def _resample(op: Any, stock: Callable[..., Any], x: torch.Tensor, *settings: Any, **named: Any) -> Any:
    if x.is_floating_point():
        return stock(x, *settings, **named)
    if op is op.overloadpacket.vec:  # whose C++ works out the size, and calls the other overload
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, x, *settings, **named)
    with torch._C._AutoDispatchBelowAutograd():
        return op(x, *settings, **named)
