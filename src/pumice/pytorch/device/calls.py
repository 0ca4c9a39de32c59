"""One call's arguments: its signature, its addresses, and how its tensors overlap."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.device import memory
from pumice.vulkan import Allocation

_FLOAT = struct.Struct("<f12x")


class Call:
    """One call's arguments, sorted into its signature and what differs from call to call."""

    __slots__ = ("addresses", "key", "memories", "numbers", "takes_floats", "tensors")

    def __init__(self, takes_floats: bool) -> None:
        self.key: list[Any] = []
        self.tensors: list[Tensor] = []
        self.memories: list[Allocation] = []
        self.addresses: list[int] = []
        self.numbers, self.takes_floats = b"", takes_floats

    def scan(self, items: Sequence[Any]) -> None:
        key = self.key
        for item in items:
            if isinstance(item, Tensor):
                if item.is_cpu:
                    self._scan_from_host(item)
                    continue
                address, dtype = item.data_ptr(), item.dtype
                key.append((item.shape, item.stride(), dtype, address & 15))
                self.tensors.append(item)
                self.memories.append(memory.memory_of(item))
                self.addresses.append(address & -16)
                self.takes_floats &= dtype is torch.float32
            elif type(item) is float:
                is_passed = self.takes_floats and self.tensors and abs(item) < 3e38
                key.append(float if is_passed else item.hex())
                self.numbers += _FLOAT.pack(item) if is_passed else b""
            elif isinstance(item, list | tuple):
                key.append((list, len(item)))
                self.scan(item)
            else:
                key.append((type(item), item))

    def _scan_from_host(self, tensor: Tensor) -> None:
        if tensor.dim():
            raise MixedDevicesError
        self.key.append(tensor.dtype)
        self.numbers += tensor.detach().reshape(1).view(torch.uint8).numpy().tobytes().ljust(16, b"\0")


class MixedDevicesError(Exception):
    pass


def aliasing(tensors: list[Tensor], memories: list[Allocation]) -> Hashable:
    """For each tensor, the first that shares its storage, and how far apart they begin."""
    if len(set(memories)) == len(memories):
        return None
    firsts = [memories.index(held) for held in memories]
    return tuple(
        (first, x.data_ptr() - tensors[first].data_ptr()) for first, x in zip(firsts, tensors, strict=True)
    )


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride(), a.dtype) == (b.data_ptr(), b.shape, b.stride(), b.dtype)


def may_be_refused(target: Tensor, tensors: list[Tensor]) -> bool:
    """Whether `target` overlaps itself or an operand. Most operators then raise, and the CPU knows which."""
    if any(stride == 0 and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True)):
        return target.numel() > 0
    dense = [x for x in tensors if x.numel() and memory.dense_order(x.shape, x.stride()) is not None]
    start, end = target.data_ptr(), target.data_ptr() + target.nbytes
    return any(x is target for x in dense) and any(
        x.data_ptr() < end and start < x.data_ptr() + x.nbytes and not is_same_view(x, target) for x in dense
    )
