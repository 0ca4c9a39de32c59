"""How compiled programs take and return "vk" tensors without a copy."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pumice.ir import DType
from pumice.lowering.strided_copy import row_major_strides
from pumice.pytorch.compat import hooks
from pumice.pytorch.compat.dlpack import TensorMaker
from pumice.pytorch.device import memory, seeds
from pumice.pytorch.tensors import COMPLEX_PARTS, TORCH_DTYPES
from pumice.vulkan import Allocation, Device


def device() -> Device:
    return memory.device()


def memory_of(tensor: Tensor) -> tuple[Allocation, object]:
    """The tensor's elements, row-major, and an owner that must live until the work on them is queued."""
    if tensor.is_neg() or tensor.is_conj() or not tensor.is_contiguous() or tensor.data_ptr() % 16:
        tensor = tensor.detach().resolve_neg().resolve_conj().clone(memory_format=torch.contiguous_format)
    return dense_memory(tensor), tensor


def dense_memory(tensor: Tensor) -> Allocation:
    return memory.memory_of(tensor).part(int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes)


@cache
def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    """That of Python objects, which no program takes, if the IR has none like it."""
    if dtype in COMPLEX_PARTS:
        return np.result_type(COMPLEX_PARTS[dtype].numpy, np.complex64)
    return next((ours.numpy for ours, theirs in TORCH_DTYPES.items() if theirs is dtype), np.dtype(object))


def allocate(nbytes: int) -> Allocation:
    """For a result. Asking the driver for each would take longer than a training step does."""
    held = memory.reuse_or_allocate(memory.size_class(nbytes))
    memory.taint_log().overwritten(held)
    return held


def tensor_over(held: Allocation, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    return _maker(shape, dtype).over(memory.StorageOwner(held), held.address)


@lru_cache(maxsize=1024)
def _maker(shape: tuple[int, ...], dtype: DType) -> TensorMaker:
    return TensorMaker(shape, row_major_strides([max(size, 1) for size in shape]), TORCH_DTYPES[dtype])


def next_seed() -> Tensor:
    return torch.frombuffer(bytearray(seeds.next_seed()), dtype=torch.int32).to(hooks.NAME)
