"""safetensors takes `device="vk"`. Its Rust side knows only some devices, so tensors pass the host."""

from types import TracebackType
from typing import Any

from pumice.pytorch.compat import hooks
from pumice.pytorch.device.accelerator import has_cuda, is_this_device
from pumice.pytorch.integrations.on_import import adapts, rebind


class _Moving:
    """A file or a slice of one, whose tensors are moved to the device as they are read."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> "_Moving":
        self._source.__enter__()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: TracebackType | None) -> None:
        self._source.__exit__(kind, error, traceback)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index].to(hooks.NAME)

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._source.get_slice(name))

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(hooks.NAME)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}


@adapts("safetensors")
def _open_on_the_device(module: Any) -> None:
    original = module.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **settings: Any) -> Any:
        is_torch = framework in ("pt", "torch", "pytorch")
        # To safetensors, a bare index names a CUDA device.
        if is_torch and is_this_device(device) and not (isinstance(device, int) and has_cuda()):
            return _Moving(original(filename, framework, "cpu", **settings))
        return original(filename, framework, device, **settings)

    rebind(original, safe_open)
