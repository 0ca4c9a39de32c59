"""A logical device's handle, and the destruction of what is made on it."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pumice.vulkan.binding import chain, create, vk
from pumice.vulkan.physical import COOPERATIVE_MATRIX, HOST_MEMORY, SIZE_CONTROL, PhysicalDevice


class Context:
    def __init__(self, physical: PhysicalDevice) -> None:
        self.physical = physical
        self.handle = _create_device(physical)
        self.lock = threading.RLock()
        self._process = os.getpid()
        self._finalizers: dict[object, Callable[[], object]] = {}

    def own(self, owner: object, destroy: Callable[[], object]) -> None:
        """Call `destroy` when `owner` is collected or the device closes, whichever comes first."""
        token = object()

        def finish() -> None:
            del self._finalizers[token]
            if os.getpid() == self._process:
                destroy()

        finalizer = weakref.finalize(owner, finish)
        finalizer.atexit = False  # `close` must first wait for the device
        self._finalizers[token] = finalizer

    def destroyer(self, kind: str, handle: Any) -> Callable[[], object]:
        return lambda: getattr(vk.lib, f"vkDestroy{kind}")(self.handle, handle, vk.ffi.NULL)

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self.lock:
            vk.lib.vkDeviceWaitIdle(self.handle)
            for finalizer in reversed(list(self._finalizers.values())):
                finalizer()
            vk.lib.vkDestroyDevice(self.handle, vk.ffi.NULL)


def _create_device(physical: PhysicalDevice) -> Any:
    """With exactly the features that the capabilities promise."""
    offers = physical.capabilities
    extensions = sorted({"VK_KHR_portability_subset", HOST_MEMORY} & physical.extensions)
    features = [
        vk.VkPhysicalDeviceVulkan11Features(storageBuffer16BitAccess=offers.storage16),
        vk.VkPhysicalDeviceVulkan12Features(
            bufferDeviceAddress=True,
            timelineSemaphore=True,
            shaderBufferInt64Atomics=offers.atomics64,
            shaderFloat16=offers.float16,
            storageBuffer8BitAccess=offers.storage8,
            shaderInt8=offers.storage8,
            vulkanMemoryModel=bool(offers.matrix_shapes),
            vulkanMemoryModelDeviceScope=bool(offers.matrix_shapes)
            and physical.features12.vulkanMemoryModelDeviceScope,
        ),
    ]
    if offers.subgroup_size:
        extensions.append(SIZE_CONTROL)
        features.append(
            vk.VkPhysicalDeviceSubgroupSizeControlFeatures(
                subgroupSizeControl=True, computeFullSubgroups=True
            )
        )
    if offers.matrix_shapes:
        extensions.append(COOPERATIVE_MATRIX)
        features.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True))
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=physical.queue_family, pQueuePriorities=[1.0])
    basic = vk.VkPhysicalDeviceFeatures(
        shaderInt16=offers.storage16, shaderInt64=offers.int64, shaderFloat64=offers.float64
    )
    info = vk.VkDeviceCreateInfo(
        pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions, pEnabledFeatures=basic
    )
    chain(info, *features)
    return create("Device", physical.handle, info)
