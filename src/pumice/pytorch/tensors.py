"""PyTorch's tensors and types as NumPy's and the IR's, without copying."""

from collections.abc import Sequence

import numpy as np
import torch

from pumice.errors import InputError, UnsupportedError
from pumice.ir import Array, DType

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.value) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
COMPLEX_PARTS = {torch.complex64: DType.FLOAT32, torch.complex128: DType.FLOAT64}


def part_of(dtype: torch.dtype) -> DType:
    """The type itself, or that of a complex one's real and imaginary parts."""
    return COMPLEX_PARTS.get(dtype) or dtype_of(dtype)


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the GPU has no tensors of {dtype}")
    return _DTYPES[dtype]


def to_array(tensor: torch.Tensor) -> Array:
    try:
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy(force=True).view(DType.BFLOAT16.numpy)
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"Pumice cannot take this tensor of {tensor.dtype}: {error}") from error


def from_array(array: Array) -> torch.Tensor:
    """A contiguous tensor, which shares the array's memory if it can."""
    if not (array.flags.carray and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if DType.of(array.dtype) is DType.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    tensor = torch.from_numpy(array)
    return tensor if array.size else tensor.new_empty(array.shape)  # NumPy gives an empty one no strides


def row_major(tensor: torch.Tensor) -> torch.Tensor:
    """A sparse tensor has no strides, and stays as it is."""
    return tensor.contiguous() if tensor.layout is torch.strided else tensor


def write_into(tensor: torch.Tensor, array: Array) -> None:
    with torch.no_grad():
        tensor.copy_(from_array(array))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, gaps included."""
    return (
        0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    )
