"""New "vk" tensors by way of DLPack. One call makes a tensor and its storage, without the dispatcher."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

_EXTENSION_DEVICE = 12
"""`kDLExtDev`, which PyTorch takes for PrivateUse1."""
_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL = 0, 1, 2, 4, 5, 6
_AFTER_THE_ADDRESS = struct.Struct("iiiBBHPPQ")
"""Of a `DLTensor`: its device, rank, type, shape, strides and offset."""
_TENSOR = struct.Struct(f"Q{_AFTER_THE_ADDRESS.size}s")
_MANAGED_BYTES = _TENSOR.size + struct.calcsize("PP")
"""A `DLManagedTensor` adds a context and a deleter, which stay null."""
_NAME = ctypes.create_string_buffer(b"dltensor")
_NAME_ADDRESS = ctypes.addressof(_NAME)
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_size_t] * 2)(("PyMem_RawCalloc", ctypes.pythonapi))
_fill, _from_dlpack = _TENSOR.pack_into, torch._C._from_dlpack
_spare: list[tuple[int, Any]] = []


def _new_managed_tensor() -> tuple[int, Any]:
    """It is reused and never freed: PyTorch looks for its deleter when a tensor dies, even during exit."""
    address = _allocate(1, _MANAGED_BYTES)
    return address, memoryview((ctypes.c_char * _MANAGED_BYTES).from_address(address))


def _type_code(dtype: torch.dtype) -> int:
    if dtype.is_complex:
        return _COMPLEX
    if dtype.is_floating_point:
        return _BFLOAT if dtype is torch.bfloat16 else _FLOAT
    return _BOOL if dtype is torch.bool else _INT if dtype.is_signed else _UINT


class TensorMaker:
    """Makes tensors of one shape, with one of the types that kernels compute in."""

    __slots__ = ("_description", "_sizes")
    device_index: ClassVar[int] = 0

    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> None:
        rank = len(shape)
        self._sizes = (ctypes.c_int64 * (2 * rank + 1))(*shape, *strides)
        start, type = ctypes.addressof(self._sizes), (_type_code(dtype), 8 * dtype.itemsize, 1)
        self._description = _AFTER_THE_ADDRESS.pack(
            _EXTENSION_DEVICE, self.device_index, rank, *type, start, start + 8 * rank, 0
        )

    def over(self, owner: Any, address: int) -> Tensor:
        """Its storage keeps `owner` alive."""
        try:
            managed = _spare.pop()
        except IndexError:
            managed = _new_managed_tensor()
        _fill(managed[1], 0, address, self._description)
        tensor: Any = _from_dlpack(_capsule(managed[0], _NAME_ADDRESS, None))
        _spare.append(managed)
        tensor.untyped_storage()._buffer = owner
        return tensor  # type: ignore[no-any-return]
