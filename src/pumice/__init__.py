"""Pumice runs PyTorch models on any GPU through Vulkan."""

from pumice.errors import DeviceError, InputError, OutOfMemoryError, PumiceError, UnsupportedError
from pumice.program.compiler import compile
from pumice.program.program import Program
from pumice.program.tensor import Tensor, tensor
from pumice.vulkan import devices

__version__ = "0.1.0"
__all__ = [
    "DeviceError",
    "InputError",
    "OutOfMemoryError",
    "Program",
    "PumiceError",
    "Tensor",
    "UnsupportedError",
    "compile",
    "devices",
    "tensor",
]
