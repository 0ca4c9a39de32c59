"""The devices in this machine, what each offers, and which one a name or number means."""

import os
import threading
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pumice.environment import goes_without_matrices
from pumice.errors import DeviceError
from pumice.spirv import Capabilities, MatrixShape
from pumice.vulkan.advice import installation_advice
from pumice.vulkan.binding import chain, listed, ref, text, vk
from pumice.vulkan.instance import instance, switched_on, version
from pumice.vulkan.quirks import Chip, corrected

SIZE_CONTROL = "VK_EXT_subgroup_size_control"
COOPERATIVE_MATRIX = "VK_KHR_cooperative_matrix"
FLOAT_ATOMICS = "VK_EXT_shader_atomic_float"
HOST_MEMORY = "VK_EXT_external_memory_host"
STATISTICS = "VK_KHR_pipeline_executable_properties"
HALF_DOT_PRODUCT = "VK_VALVE_shader_mixed_float_dot_product"
BFLOAT16 = "VK_KHR_shader_bfloat16"
_BFLOAT16_FEATURES = _BFLOAT16_COMPONENT = 1000141000
_KINDS = {2: "discrete", 1: "integrated", 3: "virtual", 0: "other", 4: "software"}  # best first
_discovery = threading.Lock()
_default = 0


@dataclass(frozen=True)
class DeviceInfo:
    """A device that Pumice can use."""

    index: int
    name: str
    kind: str
    """One of "discrete", "integrated", "virtual", "other" and "software"."""
    driver: str
    memory_bytes: int
    tensor_cores: bool
    """Whether it has cooperative matrices. Float16 matmuls use them, unless they prove wrong or slower."""

    def __str__(self) -> str:
        return self.name


def half_dot_product_features(enabled: bool = False) -> Any:
    """The extension is newer than the binding, so this is another structure with its tag and its layout."""
    return vk.VkPhysicalDevice16BitStorageFeatures(sType=1000673000, storageBuffer16BitAccess=enabled)


def bfloat16_features(enabled: bool = False) -> Any:
    """Likewise. Its fields stand for the type, its dot product, and cooperative matrices of it."""
    return vk.VkPhysicalDevice8BitStorageFeatures(
        sType=_BFLOAT16_FEATURES, storageBuffer8BitAccess=enabled, storagePushConstant8=enabled
    )


class PhysicalDevice:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.properties = vk.ffi.new("VkPhysicalDeviceProperties*")
        vk.lib.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.name, self.kind = text(self.properties.deviceName), _KINDS[self.properties.deviceType]
        facts = self.properties
        self.identity = (
            f"{self.name} {facts.deviceID} {facts.driverVersion} {bytes(facts.pipelineCacheUUID).hex()}"
        )
        """Changes with the device or its driver."""
        found = listed(
            vk.lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, vk.ffi.NULL
        )
        self.extensions = {text(extension.extensionName) for extension in found}
        self.memory = vk.ffi.new("VkPhysicalDeviceMemoryProperties*")
        vk.lib.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)
        families = listed(vk.lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", handle)
        computing = [at for at, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        self.usable = bool(computing) and self.properties.apiVersion >= version(1, 2)
        if self.usable:
            # A queue that cannot draw starts each submit sooner, and leaves the desktop's own alone.
            self.queue_family = min(
                computing,
                key=lambda at: (
                    not families[at].timestampValidBits,
                    families[at].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT,
                ),
            )
            self.timestamp_bits: int = families[self.queue_family].timestampValidBits
            self._query()
            self.usable = bool(self.features12.bufferDeviceAddress and self.features12.timelineSemaphore)

    def describe(self, index: int) -> DeviceInfo:
        heaps = self.memory.memoryHeaps[0 : self.memory.memoryHeapCount]
        local = [heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
        memory = max(local, default=0)
        driver = f"{text(self.properties12.driverName)} {text(self.properties12.driverInfo)}".strip()
        return DeviceInfo(index, self.name, self.kind, driver, memory, bool(self.capabilities.matrix_shapes))

    def _query(self) -> None:
        def structures(*wanted: tuple[str, str | None]) -> list[Any]:
            """One structure of each kind. Those whose extension is missing are not queried, and stay zero."""
            made = [getattr(vk, f"VkPhysicalDevice{name}")() for name, _ in wanted]
            chain(
                *(x for x, (_, needs) in zip(made, wanted, strict=True) if needs in {None, *self.extensions})
            )
            return made

        self._all_features, self.features11, self.features12, *optional = structures(
            ("Features2", None),
            ("Vulkan11Features", None),
            ("Vulkan12Features", None),
            ("SubgroupSizeControlFeatures", SIZE_CONTROL),
            ("CooperativeMatrixFeaturesKHR", COOPERATIVE_MATRIX),
            ("ShaderAtomicFloatFeaturesEXT", FLOAT_ATOMICS),
            ("PipelineExecutablePropertiesFeaturesKHR", STATISTICS),
        )
        self._size_features, self._matrix_features, self._atomic_features, statistics = optional
        vk.lib.vkGetPhysicalDeviceFeatures2(self.handle, ref(self._all_features))
        head, self.properties11, self.properties12, self._sizes, nvidia, amd, host, dots = structures(
            ("Properties2", None),
            ("Vulkan11Properties", None),
            ("Vulkan12Properties", None),
            ("SubgroupSizeControlProperties", SIZE_CONTROL),
            ("ShaderSMBuiltinsPropertiesNV", "VK_NV_shader_sm_builtins"),
            ("ShaderCoreProperties2AMD", "VK_AMD_shader_core_properties2"),
            ("ExternalMemoryHostPropertiesEXT", HOST_MEMORY),
            ("ShaderIntegerDotProductProperties", "VK_KHR_shader_integer_dot_product"),
        )
        vk.lib.vkGetPhysicalDeviceProperties2(self.handle, ref(head))
        self.has_statistics = bool(statistics.pipelineExecutableInfo)
        self.pins_subgroups = bool(
            self._size_features.subgroupSizeControl
            and self._sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        )
        self.reported_cores: int = nvidia.shaderSMCount or amd.activeComputeUnitCount
        chip = Chip(
            self.properties12.driverID,
            self.properties.driverVersion >> 22,
            self._sizes.minSubgroupSize,
            dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated
            or "VK_EXT_shader_float8" in self.extensions,
        )
        self.capabilities = self._within_subgroup_count(corrected(self._capabilities(), chip))
        imports = self.capabilities.imports_host_memory
        self.import_alignment: int = host.minImportedHostPointerAlignment if imports else 0

    def _within_subgroup_count(self, offers: Capabilities) -> Capabilities:
        if not (offers.subgroup_size and self.pins_subgroups):
            return offers
        most = offers.subgroup_size * self._sizes.maxComputeWorkgroupSubgroups
        return replace(offers, max_threads=min(offers.max_threads, most))

    def _has_half_dot_product(self) -> bool:
        if HALF_DOT_PRODUCT not in self.extensions or not self.features12.shaderFloat16:
            return False
        return bool(self._filled(half_dot_product_features()).storageBuffer16BitAccess)

    def _has_bfloat16_matrices(self) -> bool:
        if BFLOAT16 not in self.extensions:
            return False
        features = self._filled(bfloat16_features())
        return bool(features.storageBuffer8BitAccess and features.storagePushConstant8)

    def _filled(self, features: Any) -> Any:
        """An extension's structure of features, with this device's answers."""
        chain(head := vk.VkPhysicalDeviceFeatures2(), features)
        vk.lib.vkGetPhysicalDeviceFeatures2(self.handle, ref(head))
        return features

    def _imports_pages(self) -> bool:
        """Whether host memory can be imported. A driver may have the extension, yet allow no such buffer."""
        if HOST_MEMORY not in self.extensions:
            return False
        question = vk.VkPhysicalDeviceExternalBufferInfo(
            usage=vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT,
            handleType=vk.lib.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT,
        )
        answer = vk.VkExternalBufferProperties()
        vk.lib.vkGetPhysicalDeviceExternalBufferProperties(self.handle, ref(question), ref(answer))
        features = answer.externalMemoryProperties.externalMemoryFeatures
        return bool(features & vk.VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT)

    def _capabilities(self) -> Capabilities:
        limits, floats, features = self.properties.limits, self.properties12, self._all_features.features
        subgroup_size = self._subgroup_size()
        guess = (os.cpu_count() or 1) if self.kind == "software" else Capabilities.cores
        preserved = {n for n in (16, 32, 64) if getattr(floats, f"shaderSignedZeroInfNanPreserveFloat{n}")}
        # By VkShaderFloatControlsIndependence: only 32 bits are independent, all are, or none.
        alike = frozenset([{64}, set(), {32, 64}][floats.roundingModeIndependence])
        alike -= set() if features.shaderFloat64 else {64}
        has_matrices = subgroup_size is not None and not goes_without_matrices()
        return Capabilities(
            subgroup_size=subgroup_size,
            matrix_shapes=self._matrix_shapes(bfloat16=False) if has_matrices else (),
            bfloat16_shapes=self._matrix_shapes(bfloat16=True)
            if has_matrices and self._has_bfloat16_matrices()
            else (),
            max_threads=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            max_groups=min(limits.maxComputeWorkGroupCount[0], 2**31 - 1),
            shared_bytes=limits.maxComputeSharedMemorySize,
            cores=self.reported_cores or guess,
            reports_spills=self.has_statistics,
            float16=bool(self.features12.shaderFloat16),
            half_dot_product=self._has_half_dot_product(),
            float64=bool(features.shaderFloat64),
            int64=bool(features.shaderInt64),
            atomics64=bool(self.features12.shaderBufferInt64Atomics and features.shaderInt64),
            atomic_float_add=bool(self._atomic_features.shaderBufferFloat32AtomicAdd),
            storage8=bool(self.features12.storageBuffer8BitAccess and self.features12.shaderInt8),
            storage16=bool(self.features11.storageBuffer16BitAccess and features.shaderInt16),
            preserves_specials=frozenset(preserved),
            rounds_half_to_even=all(getattr(floats, f"shaderRoundingModeRTEFloat{n}") for n in (16, *alike)),
            rounded_like_half=alike,
            imports_host_memory=self._imports_pages(),
            many_registers=self.kind == "software",  # a CPU has few, but loses little by spilling
            software=self.kind == "software",
            check_bounds=switched_on("PUMICE_CHECK_BOUNDS"),
        )

    def _subgroup_size(self) -> int | None:
        needed = vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT | vk.VK_SUBGROUP_FEATURE_VOTE_BIT
        has_operations = self.properties11.subgroupSupportedOperations & needed == needed
        is_known = self.pins_subgroups or self._sizes.minSubgroupSize == self._sizes.maxSubgroupSize
        if not (has_operations and is_known and self._size_features.computeFullSubgroups):
            return None
        return int(min(max(32, self._sizes.minSubgroupSize), self._sizes.maxSubgroupSize))

    def _matrix_shapes(self, bfloat16: bool) -> tuple[MatrixShape, ...]:
        features = self.features12
        if not (
            self._matrix_features.cooperativeMatrix and features.vulkanMemoryModel and features.shaderFloat16
        ):
            return ()
        offered = listed(
            instance().function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"),
            "VkCooperativeMatrixPropertiesKHR",
            self.handle,
            tag=vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
        )
        half = _BFLOAT16_COMPONENT if bfloat16 else vk.lib.VK_COMPONENT_TYPE_FLOAT16_KHR
        single = vk.lib.VK_COMPONENT_TYPE_FLOAT32_KHR
        wanted = (half, half, single, single, vk.lib.VK_SCOPE_SUBGROUP_KHR)
        return tuple(
            MatrixShape(x.MSize, x.NSize, x.KSize, bfloat16)
            for x in offered
            if (x.AType, x.BType, x.CType, x.ResultType, x.scope) == wanted
        )


@cache
def _discover() -> dict[DeviceInfo, PhysicalDevice]:
    try:
        handles = listed(vk.lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance().handle)
    except DeviceError as error:
        if "INITIALIZATION_FAILED" not in str(error):  # how the loader says that no driver has a device
            raise
        handles = []
    found = [PhysicalDevice(handle) for handle in handles]
    usable = sorted((x for x in found if x.usable), key=lambda x: list(_KINDS.values()).index(x.kind))
    if not usable:
        names = ", ".join(device.name for device in found)
        cause = (
            f"{names}: Vulkan 1.2 with bufferDeviceAddress is needed"
            if found
            else "No Vulkan device was found"
        )
        raise DeviceError(f"{cause}. {installation_advice()}")
    return {device.describe(index): device for index, device in enumerate(usable)}


def devices() -> list[DeviceInfo]:
    """The usable Vulkan devices, best first. If there is none, `DeviceError` says what to install."""
    with _discovery:
        return list(_discover())


def set_default(info: DeviceInfo) -> None:
    """The device for whatever names none. `PUMICE_DEVICE` overrules it."""
    global _default
    _default = info.index


def select(wanted: int | str | DeviceInfo | None) -> tuple[DeviceInfo, PhysicalDevice]:
    available, source = devices(), "device"
    if wanted is None:
        wanted, source = os.environ.get("PUMICE_DEVICE") or _default, "PUMICE_DEVICE"
    matches = [info for info in available if wanted in (info, info.index, str(info.index))]
    if not matches and isinstance(wanted, str) and not (wanted.isdigit() and len(wanted) < 3):
        matches = [info for info in available if wanted.casefold() in info.name.casefold()]
    if not matches:
        choices = "; ".join(f"{info.index}: {info.name}" for info in available)
        raise DeviceError(f"{source}={wanted!r} matches no Vulkan device. The devices are {choices}")
    return matches[0], _discover()[matches[0]]
