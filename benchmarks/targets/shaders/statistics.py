"""What a driver's compiler says of a shader, through VK_KHR_pipeline_executable_properties."""

import ctypes
import struct

from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.device import Device
from staged.runtime.vulkan.loader import list_from, loader
from staged.runtime.vulkan.pipelines import Pipeline

_Features = vk.define_struct("ExecutableFeatures", 1000269000, "pipelineExecutableInfo:I")
_PipelineInfo = vk.define_struct("PipelineInfo", 1000269001, "pipeline:P")
_Executable = vk.define_struct(
    "Executable", 1000269002, "stages:I name:c*256 description:c*256 subgroupSize:I"
)
_ExecutableInfo = vk.define_struct("ExecutableInfo", 1000269003, "pipeline:P executableIndex:I")
_Statistic = vk.define_struct(
    "Statistic", 1000269004, "name:c*256 description:c*256 format:I value:Q"
)
_CAPTURE_STATISTICS = 0x40


def open_for_statistics(physical):
    physical.extensions.append(b"VK_KHR_pipeline_executable_properties")
    physical.features = vk.chained(_Features(pipelineExecutableInfo=1), physical.features)
    return Device(physical)


def statistics(device, shader):
    """By the driver's own names, and "Subgroup size". Of the widest variant, which is what runs."""

    def ask(name, type, question):
        function = loader().extension_function(device.physical.instance.handle, name, 4)
        return list_from(function, type, device.handle, ctypes.byref(question))

    pipeline = Pipeline(device, shader, None, _CAPTURE_STATISTICS)
    about = _PipelineInfo(pipeline=pipeline.handle)
    variants = ask(b"vkGetPipelineExecutablePropertiesKHR", _Executable, about)
    widest = max(range(len(variants)), key=lambda at: variants[at].subgroupSize)
    about = _ExecutableInfo(pipeline=pipeline.handle, executableIndex=widest)
    found = {
        x.name.decode(): struct.unpack_from("IqQd"[x.format], struct.pack("Q", x.value))[0]
        for x in ask(b"vkGetPipelineExecutableStatisticsKHR", _Statistic, about)
    }
    return {**found, "Subgroup size": variants[widest].subgroupSize}
