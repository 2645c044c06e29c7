"""Asks a physical device what it offers."""

from __future__ import annotations

import ctypes
import math
from ctypes import byref
from typing import Any

from staged.runtime.gpu.devices import MOBILE_VENDORS
from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.instance import Instance
from staged.runtime.vulkan.loader import extension_names, list_from, loader
from staged.targets.gpu_profile import FLOAT_MODES, LAVAPIPE_LOOP_LIMIT, GpuProfile, Style

#: The name of each type of device, the best first.
KINDS = {
    vk.DEVICE_DISCRETE: "discrete",
    vk.DEVICE_INTEGRATED: "integrated",
    vk.DEVICE_VIRTUAL: "virtual",
    vk.DEVICE_OTHER: "other",
    vk.DEVICE_CPU: "software",
}

_MATRICES = b"VK_KHR_cooperative_matrix"
_SIZE_CONTROL = b"VK_EXT_subgroup_size_control"
#: The extensions that are used where they are offered, each with its features.
FEATURES = {
    b"VK_KHR_8bit_storage": vk.Storage8BitFeatures,
    b"VK_KHR_shader_float16_int8": vk.Float16Features,
    b"VK_KHR_vulkan_memory_model": vk.MemoryModelFeatures,
    _SIZE_CONTROL: vk.SubgroupSizeFeatures,
    b"VK_KHR_shader_integer_dot_product": vk.DotProductFeatures,
    _MATRICES: vk.CooperativeMatrixFeatures,
}
PROPERTIES = {
    b"VK_KHR_shader_float_controls": vk.FloatControlsProperties,
    _SIZE_CONTROL: vk.SubgroupSizeProperties,
    b"VK_KHR_driver_properties": vk.DriverProperties,
}
_MATRICES_NEED = ("cooperativeMatrix", "shaderFloat16", "vulkanMemoryModel", "computeFullSubgroups")


def compute_family(handle: int) -> tuple[int, Any] | None:
    """A queue family that computes, and its properties. None if the device cannot be used."""
    api, properties = loader(), vk.Properties()
    api.GetPhysicalDeviceProperties(handle, byref(properties))
    if properties.apiVersion < vk.VERSION_1_1:
        return None
    listed = list_from(api.GetPhysicalDeviceQueueFamilyProperties, vk.QueueFamilyProperties, handle)
    return next((pair for pair in enumerate(listed) if pair[1].queueFlags & vk.QUEUE_COMPUTE), None)


class PhysicalDevice:
    """A device that the driver lists: its profile, its memory types and the features to enable."""

    def __init__(self, instance: Instance, handle: int, family: tuple[int, Any]) -> None:
        api, self.instance, self.handle = loader(), instance, handle
        self.queue_family, self.timestamp_bits = family[0], family[1].timestampValidBits
        offered = extension_names(api.EnumerateDeviceExtensionProperties, handle, None)
        offered -= set() if instance.allows_matrices else {_MATRICES}
        wanted = *FEATURES, *PROPERTIES, b"VK_KHR_portability_subset"
        self.extensions = [name for name in dict.fromkeys(wanted) if name in offered]

        features = [vk.Features2(), vk.Storage16BitFeatures()]
        features += [kind() for name, kind in FEATURES.items() if name in offered]
        #: The chain that enables just what shaders can use.
        self.features = vk.chained(*features)
        api.GetPhysicalDeviceFeatures2(handle, byref(self.features))
        for struct in features:
            for name, type in struct._fields_:
                if issubclass(type, ctypes.Array):
                    ctypes.memset(getattr(struct, name), 0, ctypes.sizeof(type))
            if isinstance(struct, vk.MemoryModelFeatures):
                # Without its device scope, the memory model forbids the usual atomics.
                struct.vulkanMemoryModel &= struct.vulkanMemoryModelDeviceScope
        answers = [vk.Properties2(), vk.SubgroupProperties(), vk.Maintenance3Properties()]
        answers += [kind() for name, kind in PROPERTIES.items() if name in offered]
        api.GetPhysicalDeviceProperties2(handle, byref(vk.chained(*answers)))
        properties = answers[0].properties
        self._answers = [*features, *answers]

        self.kind = KINDS.get(properties.deviceType, "other")
        #: Changes whenever the driver can no longer use its earlier pipeline caches.
        self.cache_identity = bytes(properties.pipelineCacheUUID).hex()
        self.largest_allocation = self._answer("maxMemoryAllocationSize")
        self.seconds_per_tick = properties.limits.timestampPeriod * 1e-9
        #: Whether the host can use the device's own memory at full speed.
        self.shares_memory = self.kind in ("integrated", "software")
        memory = vk.MemoryProperties()
        api.GetPhysicalDeviceMemoryProperties(handle, byref(memory))
        #: The flags of each type of memory, and the size of its heap.
        self.memory_types: list[tuple[int, int]] = [
            (type.propertyFlags, memory.memoryHeaps[type.heapIndex].size)
            for type in memory.memoryTypes[: memory.memoryTypeCount]
        ]
        self.profile = self._profile(properties)

    def _answer(self, name: str) -> Any:
        """A feature or a property. 0 where its extension is missing."""
        return next((getattr(its, name) for its in self._answers if hasattr(its, name)), 0)

    def _profile(self, properties: Any) -> GpuProfile:
        limits, name = properties.limits, properties.deviceName.decode(errors="replace")
        driver = b" ".join(filter(None, map(self._answer, ("driverName", "driverInfo"))))
        style = Style.MOBILE if properties.vendorID in MOBILE_VENDORS else Style.DESKTOP
        sums, modes = vk.SUBGROUP_BASIC | vk.SUBGROUP_ARITHMETIC, self._float_modes()
        is_for_compute = self._answer("supportedStages") & vk.SHADER_COMPUTE
        among = self._answer("supportedOperations") if is_for_compute else 0
        shape = self._matrix_shape() if all(map(self._answer, _MATRICES_NEED)) else None
        return GpuProfile(
            name,
            driver.decode(errors="replace") or f"version {properties.driverVersion:#x}",
            Style.SOFTWARE if self.kind == "software" else style,
            storage_8bit=bool(self._answer("storageBuffer8BitAccess")),
            storage_16bit=bool(self._answer("storageBuffer16BitAccess")),
            float16_arithmetic=bool(self._answer("shaderFloat16")),
            int64=bool(self._answer("shaderInt64")),
            float64=bool(self._answer("shaderFloat64")),
            float_controls=("SignedZeroInfNanPreserve", 32) in modes,
            float16_controls=all(pair in modes for pair in FLOAT_MODES if pair[1] == 16),
            float_modes=modes,
            subgroup_operations=among & sums == sums,
            subgroup_shuffles=bool(
                among & vk.SUBGROUP_SHUFFLE and self._answer("computeFullSubgroups")
            ),
            integer_dot_product=bool(self._answer("shaderIntegerDotProduct")),
            cooperative_matrices=shape is not None,
            matrix_shape=shape or GpuProfile.matrix_shape,
            matrix_subgroup_size=self._matrix_subgroup_size(),
            subgroup_size=self._answer("subgroupSize") or 1,
            bindings=min(limits.maxPerStageDescriptorStorageBuffers, limits.maxPerStageResources),
            binding_bytes=limits.maxStorageBufferRange,
            offset_alignment=limits.minStorageBufferOffsetAlignment,
            shared_bytes=limits.maxComputeSharedMemorySize,
            workgroup_size=min(
                limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]
            ),
            workgroup_count=min(limits.maxComputeWorkGroupCount),
            compiles_slowly=self.kind == "software" and properties.apiVersion < vk.VERSION_1_4,
            loop_iterations=LAVAPIPE_LOOP_LIMIT if name.startswith("llvmpipe") else None,
        ).masked({})

    def _float_modes(self) -> tuple[tuple[str, int], ...]:
        """Some devices take a mode for one width only together with the same for others."""
        has = [(m, n) for m, n in FLOAT_MODES if (its := self._answer(m)) and its[n // 32]]
        doubles = (64,) if self._answer("shaderFloat64") else ()
        tied = {vk.INDEPENDENT_WIDTHS: (), vk.INDEPENDENT_32_BITS: doubles}
        for mode, name in ("DenormPreserve", "denormBehavior"), ("RoundingModeRTE", "roundingMode"):
            widths = tied.get(self._answer(f"{name}Independence"), (32, *doubles))
            if not all((mode, bits) in has for bits in widths):
                has = [pair for pair in has if pair[0] != mode]
        return tuple(has)

    def _matrix_subgroup_size(self) -> int | None:
        """Intel's registers hold too few values for each of the 32 invocations of its default."""
        is_free = self._answer("requiredSubgroupSizeStages") & vk.SHADER_COMPUTE
        size = self._answer("minSubgroupSize")
        may_ask = is_free and self._answer("subgroupSizeControl")
        return size if may_ask and size < min(self._answer("subgroupSize"), 32) else None

    def _matrix_shape(self) -> tuple[int, int, int] | None:
        """The largest product of float16 that accumulates in float32."""
        name = b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = loader().extension_function(self.instance.handle, name, 3)
        types = [vk.COMPONENT_FLOAT16] * 2 + [vk.COMPONENT_FLOAT32] * 2
        shapes = [
            (its.sizes[0], its.sizes[1], its.sizes[2])
            for its in list_from(query, vk.CooperativeMatrixProperties, self.handle)
            if list(its.types) == types and its.scope == vk.SCOPE_SUBGROUP
            if not its.saturatingAccumulation and all(n in (8, 16, 32) for n in its.sizes)
        ]
        return max(shapes, key=math.prod, default=None)
