"""Finds the Vulkan loader, which the binding opens as it is imported.

The binding tries `libvulkan.so.1`, `vulkan-1.dll` and `libvulkan.dylib`, by name alone. That finds what Linux
and Windows install, but macOS searches none of the folders in which Homebrew and the SDK put it.
"""

import os
import platform
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from pumice.errors import DeviceError
from pumice.vulkan.advice import installation_advice

_NAMES = {"Darwin": ("libvulkan.1.dylib", "libvulkan.dylib"), "Windows": ("vulkan-1.dll",)}
_MACOS_FOLDERS = ("/opt/homebrew/lib", "/usr/local/lib", "/opt/local/lib")
_DECLARATIONS = "vulkan._vulkancache"
"""The binding's module that holds `ffi`. It stays imported when the rest fails for want of a loader."""
_importing = threading.Lock()


def import_binding() -> ModuleType:
    with _importing:
        try:
            return _import()
        except OSError as error:
            for path in _other_places():
                with suppress(OSError):  # such as one built for another processor
                    return _import_opening(path)
            raise DeviceError(f"The Vulkan loader is not installed. {installation_advice()}") from error


def _import() -> ModuleType:
    import vulkan

    return vulkan  # type: ignore[no-any-return]


def _other_places() -> list[Path]:
    system, sdk = platform.system(), os.environ.get("VULKAN_SDK")
    folders = [Path(sdk, "lib")] if sdk else []
    folders.append(Path(sys.prefix, "Library/bin" if system == "Windows" else "lib"))  # conda's
    if system == "Darwin":
        folders += map(Path, _MACOS_FOLDERS)
    return [folder / name for folder in folders for name in _NAMES.get(system, ("libvulkan.so.1",))]


def _import_opening(path: Path) -> ModuleType:
    declarations: Any = sys.modules.get(_DECLARATIONS)
    if declarations is None:
        raise OSError("the binding cannot be told where the loader is")
    ffi = declarations.ffi
    declarations.ffi = _Redirected(ffi, path)
    try:
        binding: Any = _import()
    finally:
        declarations.ffi = ffi
    binding.ffi = binding._vulkan.ffi = ffi
    return binding  # type: ignore[no-any-return]


class _Redirected:
    """An `ffi` that opens one file, whichever library it is asked for."""

    def __init__(self, ffi: Any, path: Path) -> None:
        self._ffi, self._path = ffi, path

    def dlopen(self, _name: str) -> Any:
        return self._ffi.dlopen(str(self._path))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ffi, name)
