"""Sparse COO tensors. Their indices and values lie on the device, and the CPU computes with them."""

from typing import Any

from pumice.pytorch.compat import hooks
from pumice.pytorch.device.on_cpu import run_on_cpu
from pumice.pytorch.translate.registry import aten

_STRUCTURAL = """empty_like _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors clone copy_
    copy_sparse_to_sparse_ sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_ _indices _values indices
    values _nnz sparse_dim dense_dim is_coalesced _coalesced_"""
"""The CPU's kernels for these only make, copy or hand out the dense parts."""


def register() -> None:
    structural = [aten.empty.memory_format, *(getattr(aten, name).default for name in _STRUCTURAL.split())]
    hooks.implement_sparse(structural, _on_cpu)


def _on_cpu(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return run_on_cpu(operator, args, kwargs, "it has no kernels for sparse tensors")
