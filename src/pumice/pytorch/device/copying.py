"""`copy_` and `to`, in every direction."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pumice.lowering.dtypes import supported_dtypes
from pumice.pytorch.compat import hooks
from pumice.pytorch.compat.dispatcher import is_mutating
from pumice.pytorch.compat.tensor_internals import LazyTensor, negated_view
from pumice.pytorch.device import memory, transfers
from pumice.pytorch.device.on_cpu import run_on_cpu
from pumice.pytorch.device.operators import Operator
from pumice.pytorch.tensors import COMPLEX_PARTS, TORCH_DTYPES, extent
from pumice.pytorch.translate.registry import aten

_copy, _clone, _convert = map(Operator, (aten.copy_.default, aten.clone.default, aten._to_copy.default))


def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    from_device, to_device = source.device == hooks.place(), target.device == hooks.place()
    if target.is_meta or (source.is_meta and not source.numel()):
        return target
    if not from_device:
        source = source.cpu()
        if _are_alike(source, target):
            transfers.to_device(source, target, non_blocking)
            return target
        dense = torch.empty_like(source, dtype=target.dtype).copy_(source)
        return copy_(target, copy_(memory.empty_strided(dense.shape, dense.stride(), dense.dtype), dense))
    if to_device:
        if target.is_conj() and target.dtype in _kernel_types():
            copy_(target.conj(), source.conj())
            return target
        if source.is_conj() and source.dtype in _kernel_types():
            source = source.conj().conj_physical()
        if source.is_neg() and source.dtype in _kernel_types():
            source = negated_view(source).neg()
        if _is_plain(source) and _is_plain(target):
            _copy(target, source)
        else:
            run_on_cpu(aten.copy_.default, (target, source), {}, "kernels cannot read this type or view")
    elif target.is_cpu and _are_alike(source, target):
        transfers.to_host(source, target)
    else:
        target.copy_(_on_host(source))
    return target


def to_copy(source: Tensor, *, non_blocking: bool = False, pin_memory: Any = None, **settings: Any) -> Tensor:
    """PyTorch's own would pin the result of a copy to the host that is `non_blocking`."""
    if (
        type(source) is Tensor
        and len(settings) == 1
        and settings.get("dtype") in _kernel_types()
        and _is_plain(source)
    ):
        return _convert(source, **settings)  # type: ignore[no-any-return]
    if isinstance(source, LazyTensor):  # which hides its shape
        source = source.data
    dtype, memory_format = settings.get("dtype") or source.dtype, settings.get("memory_format")
    stays = source.device == hooks.place() == (settings.get("device") or source.device)
    if (
        stays
        and settings.get("layout") in (None, torch.strided)
        and _is_plain(source)
        and dtype in _kernel_types()
    ):
        return _convert(source, dtype=dtype, memory_format=memory_format)  # type: ignore[no-any-return]
    target = torch.empty_like(source, **{name: x for name, x in settings.items() if x is not None})
    copy_(target, source, non_blocking)
    if source.device.type == target.device.type == hooks.NAME:  # a new result, though it was written in place
        memory.taint_log().add(0, [memory.memory_of(source), memory.memory_of(target)], made=1)
    return target


def clone(source: Tensor, **settings: Any) -> Tensor:
    return _clone(source, **settings) if _is_plain(source) else to_copy(source, **settings)


def resolving_views(operator: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator to which PyTorch leaves conjugated and negated views. Kernels read memory as it is."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(x, Tensor) and (x.is_conj() or x.is_neg()):
                break
        else:
            return run(*args, **kwargs)
        if is_mutating(operator):
            return run_on_cpu(
                operator, args, kwargs, "kernels cannot write beside a conjugated or negated view"
            )
        return run(*(x.resolve_conj().resolve_neg() if isinstance(x, Tensor) else x for x in args), **kwargs)

    return call


def item(tensor: Tensor) -> Any:
    if not _is_plain(tensor):
        return _on_host(tensor).item()
    transfers.to_host(tensor, number := torch.empty((), dtype=tensor.dtype, device="cpu"))
    return number.item()


def _on_host(source: Tensor) -> Tensor:
    if _is_plain(source) and extent(source.shape, source.stride()) > 2 * source.numel():
        source = source.contiguous()
    made = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="cpu")
    transfers.to_host(source, made)
    made = made.conj() if source.is_conj() else made
    return negated_view(made) if source.is_neg() else made


def _is_plain(tensor: Tensor) -> bool:
    """Whether kernels can read it."""
    return tensor.dtype in _kernel_types() and not (tensor.is_neg() or tensor.is_conj())


@cache
def _kernel_types() -> set[torch.dtype]:
    supported = supported_dtypes(memory.device())
    return {TORCH_DTYPES[x] for x in supported} | {
        x for x, part in COMPLEX_PARTS.items() if part in supported
    }


def _are_alike(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.shape, a.layout, a.is_conj(), a.is_neg()) != (
        b.dtype,
        b.shape,
        b.layout,
        b.is_conj(),
        b.is_neg(),
    ):
        return False
    is_dense = a.stride() == b.stride() and memory.dense_order(a.shape, a.stride()) is not None
    return is_dense or (a.is_contiguous() and b.is_contiguous())
