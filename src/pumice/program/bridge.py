"""How programs reach PyTorch's "vk" tensors, once `pumice.eager` has been imported."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from pumice.ir import DType
from pumice.vulkan import Allocation, Device


class Bridge(Protocol):
    def device(self) -> Device: ...

    def memory_of(self, tensor: Any) -> tuple[Allocation, object]:
        """Its elements, row-major, and what must live until the work on them is queued."""

    def tensor_over(self, held: Allocation, dtype: DType, shape: tuple[int, ...]) -> Any: ...

    def next_seed(self) -> Any: ...

    def seeding_cpu(self) -> AbstractContextManager[None]:
        """Within it, the CPU's random numbers come from the device's seed."""


_connected: list[Bridge] = []


def connect(bridge: Bridge) -> None:
    _connected.append(bridge)


def connected() -> Bridge:
    return _connected[0]


def is_vk_tensor(value: Any) -> bool:
    return bool(_connected) and getattr(getattr(value, "device", None), "type", None) == "vk"
