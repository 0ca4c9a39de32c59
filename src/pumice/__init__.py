"""Pumice runs PyTorch models on any GPU through Vulkan."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pumice.errors import (
    DeviceError,
    FormatError,
    InputError,
    OutOfMemoryError,
    PumiceError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from pumice.debug.verify import verify
    from pumice.llm.model import CausalLM
    from pumice.llm.serving import openai_app
    from pumice.loading import load
    from pumice.program.compiler import compile
    from pumice.program.program import Program
    from pumice.program.saving import export
    from pumice.program.tensor import Tensor, tensor
    from pumice.vulkan import devices

__version__ = "0.1.0"

__all__ = [
    "CausalLM",
    "DeviceError",
    "FormatError",
    "InputError",
    "OutOfMemoryError",
    "Program",
    "PumiceError",
    "Tensor",
    "UnsupportedError",
    "compile",
    "devices",
    "export",
    "load",
    "openai_app",
    "tensor",
    "verify",
]
_MODULES = {
    "CausalLM": "llm.model",
    "Program": "program.program",
    "Tensor": "program.tensor",
    "compile": "program.compiler",
    "devices": "vulkan",
    "export": "program.saving",
    "load": "loading",
    "openai_app": "llm.serving",
    "tensor": "program.tensor",
    "verify": "debug.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Each name is imported at its first use, which keeps `import pumice` quick."""
        if name not in _MODULES:
            raise AttributeError(f"module 'pumice' has no attribute {name!r}")
        globals()[name] = found = getattr(import_module(f"pumice.{_MODULES[name]}"), name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
