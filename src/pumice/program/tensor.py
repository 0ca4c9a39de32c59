"""Tensors that live on the device."""

from __future__ import annotations

import math
import sys
from typing import Any, Self

import numpy as np

from pumice.errors import InputError
from pumice.execution.host import dtype_of, host_array
from pumice.ir import Array, DType, TensorType
from pumice.lowering.dtypes import supported_dtypes
from pumice.lowering.strided_copy import row_major_strides, strided_copy
from pumice.runtime.chunked_transfer import fetch_array, put_array
from pumice.runtime.taint import log_of
from pumice.runtime.transfer import addressable_bytes, run_once
from pumice.vulkan import Allocation, Device, DeviceInfo, Transfer, open_device

_DLPACK_CPU = 1
_KERNEL_COPY_BYTES = range(32 << 20, 2 << 30)
"""Between these sizes a kernel copies faster than a copy command, and can reach every element."""


class Tensor:
    """A dense array on a device. Make one with `pumice.tensor`, or get one from a program.

    Work on tensors is queued and runs in order; only `numpy()` waits for it.
    """

    __slots__ = ("__weakref__", "_device", "_dtype", "_memory", "_shape")

    def __init__(
        self, device: Device, dtype: DType, shape: tuple[int, ...], memory: Allocation | None = None
    ) -> None:
        self._device, self._dtype, self._shape = device, dtype, shape
        self._memory = memory or device.allocate(math.prod(shape) * dtype.itemsize)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    @property
    def device(self) -> DeviceInfo:
        return self._device.info

    def numpy(self) -> Array:
        """Wait for the elements, and return them in a new array."""
        return fetch_array(self._device, self._memory, self._type)

    def clone(self) -> Tensor:
        """The same elements in memory of their own."""
        copy = Tensor(self._device, self._dtype, self._shape).copy_(self)
        log_of(self._device).add(0, [self._memory, copy._memory], made=1)
        return copy

    def copy_(self, source: Any) -> Self:
        """Overwrite the elements with those of `source`, broadcast to this shape and converted to this type.

        `source` is another Tensor, or anything that `pumice.tensor` takes.
        """
        if not (isinstance(source, Tensor) and self._takes_on_device(source)):
            array = _elements(source)
            self._check_broadcast(array.shape)
            if not self._has_kernel_from(dtype_of(array)):
                with np.errstate(all="ignore"):
                    array = np.broadcast_to(array.astype(self.dtype, copy=False), self._shape)
            if (dtype_of(array), array.shape) == (self._dtype, self._shape):
                put_array(self._device, array, self._memory.span())
                log_of(self._device).overwritten(self._memory)
                return self
            source = tensor(array, device=self.device)
        self._check_broadcast(source.shape)
        if source is self or self._memory.size == 0:
            return self
        is_large = (
            self._memory.size in _KERNEL_COPY_BYTES and self._dtype.itemsize < 8
        )  # 64 bits are optional
        log = log_of(self._device)
        log.overwritten(self._memory)
        if self._takes_bytes_of(source) and not is_large:
            ticket = self._device.run([Transfer(source._memory.span(), self._memory.span())])
            log.add(ticket, [self._memory, source._memory], changed=[0])
        else:
            self._convert_from(source)
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a pumice.Tensor is on the device, so it cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, stream: Any = None, copy: bool | None = None, **settings: Any) -> Any:
        """A copy on the host, since no other library can reach the device's memory."""
        if copy is False:
            raise BufferError("a pumice.Tensor is on the device, so it cannot be read without a copy")
        array: Any = self.numpy()
        if self._dtype is DType.BFLOAT16 and "torch" in sys.modules:  # NumPy cannot export that type
            from pumice.pytorch.tensors import from_array

            array = from_array(array)
        return array.__dlpack__(**settings)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def __deepcopy__(self, _memo: object) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:
        return f"<pumice.Tensor {self._type} on {self.device}>"

    @property
    def _type(self) -> TensorType:
        return TensorType(self._dtype, self._shape)

    def _takes_on_device(self, source: Tensor) -> bool:
        is_here = source._device is self._device
        return is_here and (self._takes_bytes_of(source) or self._has_kernel_from(source._dtype))

    def _takes_bytes_of(self, source: Tensor) -> bool:
        return (source._dtype, source._memory.size) == (self._dtype, self._memory.size)

    def _has_kernel_from(self, dtype: DType) -> bool:
        return {dtype, self._dtype} <= supported_dtypes(self._device)

    def _check_broadcast(self, shape: tuple[int, ...]) -> None:
        pairs = zip(reversed(shape), reversed(self._shape), strict=False)
        if len(shape) > len(self._shape) or any(size not in (1, whole) for size, whole in pairs):
            raise InputError(f"copy_ cannot broadcast a source of shape {list(shape)} to {list(self._shape)}")

    def _convert_from(self, source: Tensor) -> None:
        for side in self, source:
            addressable_bytes(side._type)
        shape = (1,) * (len(self._shape) - len(source.shape)) + source.shape
        strides = [stride * (size != 1) for stride, size in zip(row_major_strides(shape), shape, strict=True)]
        node, sizes = strided_copy(
            self._device.capabilities, source._dtype, math.prod(shape), strides, self._dtype, self._shape
        )
        run_once(self._device, node, {node.reads[0]: source._memory, node.writes[0]: self._memory}, sizes)


def tensor(data: Any, *, device: int | str | DeviceInfo | None = None) -> Tensor:
    """Copy `data` to a device: an array or PyTorch tensor of any strides, a list, a number or a Tensor."""
    if isinstance(data, Tensor):
        target = data._device if device is None else open_device(device)
        return data.clone() if target is data._device else tensor(data.numpy(), device=target.info)
    array = _elements(data)
    return Tensor(open_device(device), dtype_of(array), array.shape).copy_(array)


def _elements(data: Any) -> Array:
    array = host_array(data)
    try:
        return np.asarray(data) if array is None else array
    except ValueError as error:
        raise InputError(f"this {type(data).__name__} is not an array: {error}") from error
