"""The Vulkan structures and constants that the runtime uses, for ctypes.

A field is written `name:type` or `name:type*count`, with the types of Python's `struct` module
(P is a pointer or a handle), or another structure's name.
"""

from __future__ import annotations

import ctypes
import itertools
import re
from typing import Any

_TYPES: dict[str, Any] = {
    "c": ctypes.c_char, "B": ctypes.c_uint8, "i": ctypes.c_int32, "I": ctypes.c_uint32,
    "Q": ctypes.c_uint64, "f": ctypes.c_float, "P": ctypes.c_void_p,
}  # fmt: skip


class Struct(ctypes.Structure):
    """Sets its own `sType`. A pointer field takes a ctypes object or bytes, and keeps it alive."""

    structure_type: int | None = None
    #: Each field's name, its type as it was spelled, and its count, which is empty if it is single.
    members: tuple[tuple[str, str, str], ...] = ()

    def __init__(self, **values: Any) -> None:
        super().__init__()
        self._referents = list(values.values())
        if self.structure_type is not None:
            self.sType = self.structure_type
        types = {field[0]: field[1] for field in self._fields_}
        for name, value in values.items():
            if types[name] is ctypes.c_void_p and isinstance(
                value, ctypes.Structure | ctypes.Array
            ):
                setattr(self, name, ctypes.addressof(value))
            elif types[name] is ctypes.c_void_p and value is not None:
                setattr(self, name, ctypes.cast(value, ctypes.c_void_p))
            else:
                setattr(self, name, value)


def define_struct(name: str, structure_type: int | None, fields: str) -> Any:
    header = "" if structure_type is None else "sType:I pNext:P "
    members = tuple(re.findall(r"(\w+):(\w+)\*?(\d*)", header + fields))
    declared = [(x, _TYPES[base] * int(n) if n else _TYPES[base]) for x, base, n in members]
    contents = {"_fields_": declared, "structure_type": structure_type, "members": members}
    _TYPES[name] = type(name, (Struct,), contents)
    return _TYPES[name]


def chained(first: Any, *others: Any) -> Any:
    """Links structures through `pNext`. The first keeps the others alive."""
    for before, after in itertools.pairwise((first, *others)):
        before.pNext = ctypes.addressof(after)
    first._referents += others
    return first


def array(items: list[Any], type: Any = None) -> Any:
    """A C array, which keeps alive whatever its items point to."""
    result = ((type or items[0].__class__) * len(items))(*items)
    result._referents = items
    return result


# fmt: off
ApplicationInfo = define_struct(
    "ApplicationInfo", 0,
    "pApplicationName:P applicationVersion:I pEngineName:P engineVersion:I apiVersion:I",
)
InstanceCreateInfo = define_struct(
    "InstanceCreateInfo", 1,
    "flags:I pApplicationInfo:P enabledLayerCount:I ppEnabledLayerNames:P enabledExtensionCount:I "
    "ppEnabledExtensionNames:P",
)
ExtensionProperties = define_struct(
    "ExtensionProperties", None, "extensionName:c*256 specVersion:I",
)
ValidationFeatures = define_struct(
    "ValidationFeatures", 1000247000,
    "enabledCount:I pEnabled:P disabledCount:I pDisabled:P",
)
MessengerCreateInfo = define_struct(
    "MessengerCreateInfo", 1000128004,
    "flags:I messageSeverity:I messageType:I pfnUserCallback:P pUserData:P",
)
MessageData = define_struct(
    "MessageData", 1000128003,
    "flags:I pMessageIdName:P messageIdNumber:i pMessage:P",
)

LayerProperties = define_struct("LayerProperties", None, "layerName:c*256 specVersion:I rest:I*65")

# Fields that are not used are skipped in runs, and leave room for the driver to write.
Limits = define_struct(
    "Limits", None,
    "images:I*7 maxStorageBufferRange:I counts:I*3 sparse:Q*2 sets:I*3 "
    "maxPerStageDescriptorStorageBuffers:I stages:I*3 maxPerStageResources:I graphics:I*30 "
    "maxComputeSharedMemorySize:I maxComputeWorkGroupCount:I*3 maxComputeWorkGroupInvocations:I "
    "maxComputeWorkGroupSize:I*3 viewports:I*13 alignments:Q*3 minStorageBufferOffsetAlignment:Q "
    "framebuffers:I*21 timestampComputeAndGraphics:I timestampPeriod:f lines:I*12 copies:Q*2 "
    "nonCoherentAtomSize:Q",
)
Properties = define_struct(
    "Properties", None,
    "apiVersion:I driverVersion:I vendorID:I deviceID:I deviceType:I deviceName:c*256 "
    "pipelineCacheUUID:B*16 limits:Limits sparse:I*5",
)
Properties2 = define_struct("Properties2", 1000059001, "properties:Properties")
SubgroupProperties = define_struct(
    "SubgroupProperties", 1000094000,
    "subgroupSize:I supportedStages:I supportedOperations:I quadOperationsInAllStages:I",
)
Maintenance3Properties = define_struct(
    "Maintenance3Properties", 1000168000,
    "maxPerSetDescriptors:I maxMemoryAllocationSize:Q",
)
SubgroupSizeProperties = define_struct(
    "SubgroupSizeProperties", 1000225000,
    "minSubgroupSize:I maxSubgroupSize:I mostSubgroups:I requiredSubgroupSizeStages:I",
)
DriverProperties = define_struct(
    "DriverProperties", 1000196000,
    "driverID:I driverName:c*256 driverInfo:c*256 conformanceVersion:B*4",
)
# Each array is for floats of 16, 32 and 64 bits.
FloatControlsProperties = define_struct(
    "FloatControlsProperties", 1000197000,
    "denormBehaviorIndependence:I roundingModeIndependence:I SignedZeroInfNanPreserve:I*3 "
    "DenormPreserve:I*3 DenormFlushToZero:I*3 RoundingModeRTE:I*3 RoundingModeRTZ:I*3",
)
CooperativeMatrixProperties = define_struct(
    "CooperativeMatrixProperties", 1000506001,
    "sizes:I*3 types:I*4 saturatingAccumulation:I scope:I",
)
QueueFamilyProperties = define_struct(
    "QueueFamilyProperties", None,
    "queueFlags:I queueCount:I timestampValidBits:I rest:I*3",
)
MemoryType = define_struct("MemoryType", None, "propertyFlags:I heapIndex:I")
MemoryHeap = define_struct("MemoryHeap", None, "size:Q flags:I")
MemoryProperties = define_struct(
    "MemoryProperties", None,
    "memoryTypeCount:I memoryTypes:MemoryType*32 memoryHeapCount:I memoryHeaps:MemoryHeap*16",
)

# In features, the arrays are what is never enabled.
Features2 = define_struct(
    "Features2", 1000059000, "before:I*39 shaderFloat64:I shaderInt64:I after:I*14",
)
Storage16BitFeatures = define_struct(
    "Storage16BitFeatures", 1000083000,
    "storageBuffer16BitAccess:I rest:I*3",
)
Storage8BitFeatures = define_struct(
    "Storage8BitFeatures", 1000177000,
    "storageBuffer8BitAccess:I rest:I*2",
)
Float16Features = define_struct("Float16Features", 1000082000, "shaderFloat16:I rest:I*1")
DotProductFeatures = define_struct("DotProductFeatures", 1000280000, "shaderIntegerDotProduct:I")
MemoryModelFeatures = define_struct(
    "MemoryModelFeatures", 1000211000,
    "vulkanMemoryModel:I vulkanMemoryModelDeviceScope:I others:I*1",
)
SubgroupSizeFeatures = define_struct(
    "SubgroupSizeFeatures", 1000225002,
    "subgroupSizeControl:I computeFullSubgroups:I",
)
CooperativeMatrixFeatures = define_struct(
    "CooperativeMatrixFeatures", 1000506000,
    "cooperativeMatrix:I rest:I*1",
)

DeviceQueueCreateInfo = define_struct(
    "DeviceQueueCreateInfo", 2,
    "flags:I queueFamilyIndex:I queueCount:I pQueuePriorities:P",
)
DeviceCreateInfo = define_struct(
    "DeviceCreateInfo", 3,
    "flags:I queueCreateInfoCount:I pQueueCreateInfos:P enabledLayerCount:I ppEnabledLayerNames:P "
    "enabledExtensionCount:I ppEnabledExtensionNames:P pEnabledFeatures:P",
)
SubmitInfo = define_struct(
    "SubmitInfo", 4,
    "waitSemaphoreCount:I pWaitSemaphores:P pWaitDstStageMask:P commandBufferCount:I "
    "pCommandBuffers:P signalSemaphoreCount:I pSignalSemaphores:P",
)
MemoryAllocateInfo = define_struct("MemoryAllocateInfo", 5, "allocationSize:Q memoryTypeIndex:I")
MemoryRequirements = define_struct(
    "MemoryRequirements", None, "size:Q alignment:Q memoryTypeBits:I",
)
MappedMemoryRange = define_struct("MappedMemoryRange", 6, "memory:P offset:Q size:Q")
QueryPoolCreateInfo = define_struct(
    "QueryPoolCreateInfo", 11,
    "flags:I queryType:I queryCount:I pipelineStatistics:I",
)
FenceCreateInfo = define_struct("FenceCreateInfo", 8, "flags:I")
BufferCreateInfo = define_struct(
    "BufferCreateInfo", 12,
    "flags:I size:Q usage:I sharingMode:I queueFamilyIndexCount:I pQueueFamilyIndices:P",
)
BufferCopy = define_struct("BufferCopy", None, "srcOffset:Q dstOffset:Q size:Q")
PipelineCacheCreateInfo = define_struct(
    "PipelineCacheCreateInfo", 17, "flags:I initialDataSize:Q pInitialData:P",
)
ShaderModuleCreateInfo = define_struct("ShaderModuleCreateInfo", 16, "flags:I codeSize:Q pCode:P")
RequiredSubgroupSize = define_struct("RequiredSubgroupSize", 1000225001, "requiredSubgroupSize:I")
ShaderStageCreateInfo = define_struct(
    "ShaderStageCreateInfo", 18,
    "flags:I stage:I module:P pName:P pSpecializationInfo:P",
)
ComputePipelineCreateInfo = define_struct(
    "ComputePipelineCreateInfo", 29,
    "flags:I stage:ShaderStageCreateInfo layout:P basePipelineHandle:P basePipelineIndex:i",
)
PipelineLayoutCreateInfo = define_struct(
    "PipelineLayoutCreateInfo", 30,
    "flags:I setLayoutCount:I pSetLayouts:P pushConstantRangeCount:I pPushConstantRanges:P",
)
DescriptorSetLayoutBinding = define_struct(
    "DescriptorSetLayoutBinding", None,
    "binding:I descriptorType:I descriptorCount:I stageFlags:I pImmutableSamplers:P",
)
DescriptorSetLayoutCreateInfo = define_struct(
    "DescriptorSetLayoutCreateInfo", 32,
    "flags:I bindingCount:I pBindings:P",
)
DescriptorPoolSize = define_struct("DescriptorPoolSize", None, "type:I descriptorCount:I")
DescriptorPoolCreateInfo = define_struct(
    "DescriptorPoolCreateInfo", 33,
    "flags:I maxSets:I poolSizeCount:I pPoolSizes:P",
)
DescriptorSetAllocateInfo = define_struct(
    "DescriptorSetAllocateInfo", 34,
    "descriptorPool:P descriptorSetCount:I pSetLayouts:P",
)
DescriptorBufferInfo = define_struct("DescriptorBufferInfo", None, "buffer:P offset:Q range:Q")
WriteDescriptorSet = define_struct(
    "WriteDescriptorSet", 35,
    "dstSet:P dstBinding:I dstArrayElement:I descriptorCount:I descriptorType:I pImageInfo:P "
    "pBufferInfo:P pTexelBufferView:P",
)
CommandPoolCreateInfo = define_struct("CommandPoolCreateInfo", 39, "flags:I queueFamilyIndex:I")
CommandBufferAllocateInfo = define_struct(
    "CommandBufferAllocateInfo", 40,
    "commandPool:P level:I commandBufferCount:I",
)
CommandBufferBeginInfo = define_struct("CommandBufferBeginInfo", 42, "flags:I pInheritanceInfo:P")
MemoryBarrier = define_struct("MemoryBarrier", 46, "srcAccessMask:I dstAccessMask:I")
# fmt: on

VERSION_1_1, VERSION_1_4 = (1 << 22 | minor << 12 for minor in (1, 4))
DEVICE_OTHER, DEVICE_INTEGRATED, DEVICE_DISCRETE, DEVICE_VIRTUAL, DEVICE_CPU = range(5)
QUEUE_COMPUTE = 0x2
MEMORY_DEVICE_LOCAL, MEMORY_HOST_VISIBLE = 0x1, 0x2
MEMORY_HOST_COHERENT, MEMORY_HOST_CACHED = 0x4, 0x8
#: Any other flag needs a feature that is off, or is for images.
MEMORY_KNOWN_FLAGS = 0xF
POOL_RESETS_BUFFERS = 0x2
USAGE_TRANSFER, USAGE_UNIFORM, USAGE_STORAGE, USAGE_INDIRECT = 0x1 | 0x2, 0x10, 0x20, 0x100
DESCRIPTOR_UNIFORM_BUFFER, DESCRIPTOR_STORAGE_BUFFER = 6, 7
SHADER_COMPUTE = 0x20
REQUIRE_FULL_SUBGROUPS = 0x2
PIPELINE_DISPATCH_BASE = 0x10
SUBGROUP_BASIC, SUBGROUP_ARITHMETIC, SUBGROUP_SHUFFLE = 0x1, 0x4, 0x10
INDEPENDENT_32_BITS, INDEPENDENT_WIDTHS = 0, 1
COMPONENT_FLOAT16, COMPONENT_FLOAT32, SCOPE_SUBGROUP = 0, 1, 3
BIND_COMPUTE = 1
STAGE_COMPUTE, STAGE_TRANSFER, STAGE_BOTTOM, STAGE_HOST = 0x800, 0x1000, 0x2000, 0x4000
SHADER_READ, SHADER_WRITE = 0x20, 0x40
TRANSFER_READ, TRANSFER_WRITE, HOST_READ = 0x800, 0x1000, 0x2000
QUERY_TIMESTAMP, QUERY_64_BIT, QUERY_WAIT = 2, 0x1, 0x2
ENUMERATE_PORTABILITY = 0x1
VALIDATE_ON_GPU, VALIDATE_SYNCHRONIZATION = 0, 4
SEVERITY_WARNING, SEVERITY_ERROR = 0x100, 0x1000
MESSAGE_VALIDATION, MESSAGE_PERFORMANCE = 0x2, 0x4
WHOLE = FOREVER = 2**64 - 1
