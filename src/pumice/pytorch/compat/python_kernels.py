"""The kernels in Python that tracing takes an operator apart with, before it asks for decompositions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch._C import DispatchKey

_KEYS = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd


@contextmanager
def wrapped_kernels(operators: Iterable[Any], around: Callable[..., Any]) -> Iterator[None]:
    """`around` takes the operator, PyTorch's kernel, and then the arguments. Hold `tracing_lock`."""
    stock = {(op, key): op.py_kernels[key] for op in operators for key in _KEYS if key in op.py_kernels}
    try:
        _install({(op, key): partial(around, op, kernel) for (op, key), kernel in stock.items()})
        yield
    finally:
        _install(stock)


def _install(kernels: dict[tuple[Any, DispatchKey], Callable[..., Any]]) -> None:
    for (op, key), kernel in kernels.items():
        op.py_kernels[key] = kernel
        op._dispatch_cache.clear()
