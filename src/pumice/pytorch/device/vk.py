"""This module is `torch.vk`. There is one device: the one that `PUMICE_DEVICE` names, or else the best."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from pumice.errors import DeviceError
from pumice.pytorch.compat import hooks
from pumice.pytorch.device import memory, seeds
from pumice.runtime import faults
from pumice.vulkan import devices
from pumice.vulkan.opening import is_forked


def is_available() -> bool:
    try:
        return bool(devices())
    except DeviceError:
        return False


def device_count() -> int:
    return int(is_available())


def current_device() -> int:
    return 0


def synchronize(device: Any = None) -> None:
    """Wait for all queued work, and raise what this thread's kernels found, such as a bad index."""
    opened = memory.device()
    opened.queue.drain()
    faults.wait(opened, opened.queue.submitted)


@hooks.untraced
def manual_seed(seed: int) -> None:
    """`torch.manual_seed` does this too."""
    seeds.restart(int(seed))


@hooks.untraced
def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.frombuffer(bytearray(seeds.state()), dtype=torch.uint8)


@hooks.untraced
def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    seeds.restore(bytes(state.tolist()))


def memory_allocated(device: Any = None) -> int:
    """The bytes that tensors hold."""
    return memory.allocated_bytes()


def empty_cache() -> None:
    """Give the driver back the memory that no tensor holds."""
    memory.empty_cache()


# What PyTorch asks of every device's module.
manual_seed_all = manual_seed
_initialized = True
"""Without it, checkpointing does not save the generator's state."""


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return is_forked()


def device(_which: Any) -> AbstractContextManager[None]:
    return nullcontext()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
