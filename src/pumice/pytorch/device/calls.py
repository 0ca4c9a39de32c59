"""One call's arguments: its key, its addresses, and how its tensors overlap."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.device import memory
from pumice.pytorch.device.numbers import WORDS, Passing, carrier_of
from pumice.vulkan import Allocation

_GENERATOR = type(torch.default_generator)


class Call:
    """One call's arguments, sorted into a key and what differs between calls with that key."""

    __slots__ = ("_numbers_seen", "_passings", "addresses", "key", "memories", "passed", "tensors", "words")

    def __init__(self, passings: dict[torch.dtype, Passing]) -> None:
        self.key: list[Any] = [torch.get_default_dtype()]
        self.tensors: list[Tensor] = []
        self.memories: list[Allocation] = []
        self.addresses: list[int] = []
        self.words: tuple[int, ...] = ()
        self.passed: dict[int, torch.dtype] = {}
        """The types of Python's numbers that are among the words, by their places among all, from 1."""
        self._passings, self._numbers_seen = passings, 0

    def scan(self, items: Iterable[Any]) -> None:
        key = self.key
        for item in items:
            kind = type(item)
            if kind is Tensor or isinstance(item, Tensor):
                if item.is_cpu:
                    self._scan_from_host(item)
                    continue
                address = item.data_ptr()
                key += item.shape, item.stride(), item.dtype, address & 15
                self.tensors.append(item)
                self.memories.append(memory.memory_of(item))
                self.addresses.append(address & -16)
            elif kind is float or kind is int:
                self._scan_number(item)
            elif kind is list or isinstance(item, tuple):
                key.append((list, len(item)))
                self.scan(item)
            else:
                key.append(kind if kind is _GENERATOR else (kind, item))  # the CPU runs those calls

    def _scan_number(self, number: float) -> None:
        self._numbers_seen += 1
        if self._passings and self.tensors:
            dtype = self.tensors[0].dtype
            passing = self._passings.get(dtype)
            if (
                passing is not None
                and type(number) in passing.kinds
                and passing.least <= number <= passing.greatest
                and all([x.dtype is dtype or x.dtype is torch.bool for x in self.tensors])  # noqa: C419 (faster)
            ):
                self.key.append(float)
                self.passed[self._numbers_seen] = passing.dtype
                self.words += WORDS[carrier_of(passing.dtype)](number)
                return
        self.key.append(number.hex() if type(number) is float else number)

    def _scan_from_host(self, tensor: Tensor) -> None:
        if tensor.dim():
            raise MixedDevicesError
        self.key.append((Tensor, tensor.dtype))
        self._passings = {}  # its type may take part in promotion
        if not tensor.is_complex():  # which the CPU computes
            self.words += WORDS[carrier_of(tensor.dtype)](tensor.item())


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
