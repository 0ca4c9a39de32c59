"""PyTorch's tensors and types as NumPy's and the IR's, without copying."""

import numpy as np
import torch

from pumice.errors import InputError, UnsupportedError
from pumice.ir import Array, DType

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.value) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return _DTYPES[dtype]


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or tensor.is_meta:
        form = "meta" if tensor.is_meta else str(tensor.layout).removeprefix("torch.")
        raise InputError(f"Pumice cannot take a {form} tensor of {tensor.dtype}")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(DType.BFLOAT16.numpy)
    return tensor.numpy(force=True)


def from_array(array: Array) -> torch.Tensor:
    if array.dtype == DType.BFLOAT16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
