"""The process's one Vulkan instance, with the validation layer if `PUMICE_VALIDATE` asks for it."""

import os
import sys
from functools import cache
from typing import Any

from pumice.errors import DeviceError
from pumice.vulkan.advice import installation_advice
from pumice.vulkan.binding import check, listed, ref, text, vk

_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"

validation_messages: list[str] = []


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def version(major: int, minor: int) -> int:
    return major << 22 | minor << 12


class Instance:
    def __init__(self) -> None:
        lib, null = vk.lib, vk.ffi.NULL
        offered = listed(lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", null)
        extensions = [_PORTABILITY] if any(text(x.extensionName) == _PORTABILITY for x in offered) else []
        validates = switched_on("PUMICE_VALIDATE")
        application = vk.VkApplicationInfo(pEngineName="Pumice", apiVersion=version(1, 2))
        info = vk.VkInstanceCreateInfo(
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
            pApplicationInfo=application,
            ppEnabledLayerNames=[_VALIDATION_LAYER] if validates else [],
            ppEnabledExtensionNames=[*extensions, "VK_EXT_debug_utils"] if validates else extensions,
        )
        handle = vk.ffi.new("VkInstance*")
        result = lib.vkCreateInstance(ref(info), null, handle)
        if result == lib.VK_ERROR_INCOMPATIBLE_DRIVER:
            raise DeviceError(f"No Vulkan driver was found. {installation_advice()}")
        if result == lib.VK_ERROR_LAYER_NOT_PRESENT:
            raise DeviceError(f"PUMICE_VALIDATE is set, but {_VALIDATION_LAYER} is not installed")
        check(result, "start")
        self.handle = handle[0]
        if validates:
            self._listen()

    def function(self, name: str) -> Any:
        """An extension's function, which the loader does not export."""
        return vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(self.handle, name.encode()))

    def _listen(self) -> None:
        def record(_severity: int, _kind: int, data: Any, _user: Any) -> int:
            validation_messages.append(text(data.pMessage))
            print(validation_messages[-1], file=sys.stderr)
            return 0

        self._callback = vk.ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", record)
        info = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        )
        info.pfnUserCallback = self._callback
        messenger = vk.ffi.new("VkDebugUtilsMessengerEXT*")
        create = self.function("vkCreateDebugUtilsMessengerEXT")
        check(create(self.handle, ref(info), vk.ffi.NULL, messenger), "listen to the validation layer")


@cache
def instance() -> Instance:
    return Instance()
