"""The private places where PyTorch takes a device's name, for a program that says "cuda" and means "vk"."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _device

from pumice.pytorch.compat.patching import wrap
from pumice.pytorch.compat.tensor_internals import LazyTensor

TakesDevice = Callable[..., Any]
"""Is given an original function, and then a call's arguments."""


def factory_names() -> list[str]:
    """Of the functions of `torch` that `with torch.device(...)` applies to. Ask before any is replaced."""
    known = _device._device_constructors()
    return [name for name, item in vars(torch).items() if callable(item) and any(item is x for x in known)]


def rename_devices(renaming: TakesDevice) -> None:
    """In `Module.to` and `with torch.device(...)`. `Tensor.to` and `.cuda` must be replaced first."""
    wrap(torch._C._nn, "_parse_to", renaming)
    wrap(_device.DeviceContext, "__init__", renaming)
    LazyTensor._allowed_methods.extend((torch.Tensor.to, torch.Tensor.cuda))


def on_real_cuda_use(refuse: Callable[[], None]) -> None:
    """PyTorch calls this before anything that needs a CUDA context."""
    torch.cuda._lazy_init = refuse
