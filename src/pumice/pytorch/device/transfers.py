"""Bytes between a "vk" tensor's memory and a CPU tensor's, where both are laid out alike."""

import torch
from torch import Tensor

from pumice.pytorch.device import memory
from pumice.runtime.chunked_transfer import fetch, put
from pumice.vulkan import Span


def to_device(source: Tensor, target: Tensor) -> None:
    """It does not wait, and `source` may be changed at once."""
    span = _span(target)
    put(memory.device(), _bytes_of(source).numpy(), span)
    if span.size == target.untyped_storage().nbytes():
        memory.taint_log().overwritten(span.allocation)


def to_host(source: Tensor, target: Tensor) -> None:
    fetch(memory.device(), _span(source), _bytes_of(target).numpy())


def whole(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _range(tensor: Tensor) -> tuple[int, int]:
    return tensor.storage_offset() * tensor.itemsize, memory.extent(
        tensor.shape, tensor.stride()
    ) * tensor.itemsize  # type: ignore[return-value]


def _span(tensor: Tensor) -> Span:
    return memory.memory_of(tensor).span(*_range(tensor))


def _bytes_of(tensor: Tensor) -> Tensor:
    start, size = _range(tensor)
    # NumPy's view of a tensor would keep its storage from ever being resized, so it gets a stand-in.
    return whole(tensor.untyped_storage()[start : start + size])
