"""Operators that need more than compiling: factories, storages and batch norm."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.compat import hooks
from pumice.pytorch.compat.dispatcher import is_deterministic, suggest_memory_format, tree_leaves
from pumice.pytorch.device import indices, memory, transfers
from pumice.pytorch.device.on_cpu import run_on_cpu
from pumice.pytorch.device.operators import Operator
from pumice.pytorch.tensors import dtype_of, extent
from pumice.pytorch.translate.decompositions.histogram import integer_histc
from pumice.pytorch.translate.operators.random import whole_range
from pumice.pytorch.translate.registry import aten

_SIGNED_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_set = hooks.on_metadata(aten.set_.source_Storage_storage_offset)
_histc = Operator(aten.histc.default)
_randperm = Operator(aten.randperm.default)
_batch_norm = Operator(aten._native_batch_norm_legit_no_training.default)


def empty_strided(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    **_: Any,
) -> Tensor:
    indices.admit(device)
    return _defined(memory.empty_strided(shape, strides, dtype or torch.get_default_dtype()))


def _defined(tensor: Tensor) -> Tensor:
    """In deterministic mode new memory holds NaN, or its type's greatest integer, as on other devices."""
    if is_deterministic() and torch.utils.deterministic.fill_uninitialized_memory and tensor.numel():  # type: ignore[attr-defined]
        dtype, bits = tensor.dtype, _SIGNED_INTEGERS[min(tensor.itemsize, 8)]
        pattern = torch.iinfo(bits).max if dtype is bits else 1 if dtype is torch.bool else -1
        transfers.whole(tensor.untyped_storage()).view(bits).fill_(pattern)
    return tensor


def empty(shape: Sequence[int], memory_format: Any = None, **settings: Any) -> Tensor:
    return empty_strided(shape, _strides_for(tuple(shape), memory_format), **settings)


@lru_cache(maxsize=1024)
def _strides_for(shape: tuple[int, ...], memory_format: Any) -> tuple[int, ...]:
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def resize_(tensor: Tensor, shape: Sequence[int], memory_format: Any = None) -> Tensor:
    """A storage cannot grow, so the tensor may move to a new one, and leave its views behind."""
    if tuple(shape) == tensor.shape and memory_format is None:
        return tensor
    strides, storage = _strides_for(tuple(shape), memory_format), tensor.untyped_storage()
    needed = (int(tensor.storage_offset()) + extent(shape, strides)) * tensor.itemsize
    if needed > storage.nbytes() and 0 not in shape:
        grown = _defined(memory.empty_strided((needed // tensor.itemsize,), (1,), tensor.dtype))
        old, storage = transfers.whole(storage), grown.untyped_storage()
        transfers.whole(storage)[: len(old)].copy_(old)
    _set(tensor, storage, tensor.storage_offset(), shape, strides)
    return tensor


def set_to_storage(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    _set(tensor, storage, 0, (storage.nbytes() // tensor.itemsize,), (1,))
    return tensor


def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def random_(x: Tensor, low: int = 0, high: int | None = None, *, generator: Any = None) -> Any:
    """By way of `randint`, since a traced graph cannot name an overload that is called `from`."""
    if generator is not None or x.is_complex() or (high is not None and low >= high):
        reason = "kernels draw real numbers, from the device's own generators"
        return run_on_cpu(getattr(aten.random_, "from"), (x, low, high), {"generator": generator}, reason)
    if high is None:  # int64's end is no int64, so its greatest number is left out
        high = min(whole_range(dtype_of(x.dtype))[1] + 1, 2**63 - 1)
    return x.copy_(aten.randint.low(low, high, x.shape, dtype=x.dtype, device=x.device))


def randperm(count: int, *, generator: Any = None, out: Tensor) -> Any:
    if generator is not None or count < 0:
        reason = "kernels draw from the device's own generators"
        return run_on_cpu(aten.randperm.generator_out, (count,), {"generator": generator, "out": out}, reason)
    return out.resize_(count).copy_(_randperm(count, dtype=out.dtype, device=out.device))


def into_outs(operator: Any) -> Callable[..., Any]:
    """The `out=` overload of an operator that is more than its traced form."""

    def call(*args: Any, **named: Any) -> Any:
        outs = [named.pop(name) for name in [*named] if isinstance(named[name], Tensor)]
        results = tree_leaves(operator(*args, **named))
        for out, result in zip(outs, results, strict=True):
            if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
                raise RuntimeError(
                    f"{operator} gives {result.dtype} on {result.device}, "
                    f"but `out` is {out.dtype} on {out.device}"
                )
            out.resize_(result.shape).copy_(result)
        return outs[0] if len(outs) == 1 else tuple(outs)

    return call


def histc(x: Tensor, *settings: Any) -> Any:
    return _histc(x, *settings) if x.is_floating_point() else integer_histc(x, *settings)


def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *settings: Any
) -> Any:
    """`native_batch_norm`, which changes the running statistics although its schema says not."""
    if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
        x = x.contiguous(memory_format=suggest_memory_format(x))  # the result's layout, as on the CPU
    if mean is None:
        return aten._native_batch_norm_legit(x, weight, bias, training, *settings)
    if training:
        return aten._native_batch_norm_legit(x, weight, bias, mean, variance, True, *settings)
    return _batch_norm(x, weight, bias, mean, variance, *settings)
