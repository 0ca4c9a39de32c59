"""Tensors on the host, PyTorch's and NumPy's, without importing torch for those who do not use it."""

import sys
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from pumice.errors import InputError
from pumice.ir import Array, DType


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_vk_tensor(value: Any) -> bool:
    return "pumice.eager" in sys.modules and getattr(getattr(value, "device", None), "type", None) == "vk"


def host_array(value: Any) -> Array | None:
    """The elements of a PyTorch or NumPy tensor, in place; None for anything else."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    return torch_tensors().to_array(value) if is_torch_tensor(value) else None


@cache
def torch_tensors() -> ModuleType:
    """The module that converts PyTorch's tensors. It is imported late, because it needs PyTorch."""
    from pumice.pytorch import tensors

    return tensors


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which NumPy takes microseconds to work out


def dtype_of(array: Array) -> DType:
    dtype = DType.of(array.dtype)
    if dtype is None:
        raise InputError(f"a tensor cannot hold {array.dtype}; the types are {', '.join(map(str, DType))}")
    return dtype
