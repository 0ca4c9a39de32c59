"""Finds the Vulkan loader, which the binding opens as it is imported."""

from types import ModuleType

from pumice.errors import DeviceError
from pumice.vulkan.advice import installation_advice


def import_binding() -> ModuleType:
    try:
        import vulkan
    except OSError as error:
        raise DeviceError(f"The Vulkan loader is not installed. {installation_advice()}") from error
    return vulkan  # type: ignore[no-any-return]
