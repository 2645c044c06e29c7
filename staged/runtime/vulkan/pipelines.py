"""Shaders as pipelines, and the descriptor sets that give them their buffers."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from staged.ir.sizes import most
from staged.runtime.gpu.watchdog import most_work
from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.device import Device, Owner
from staged.runtime.vulkan.loader import handle_from
from staged.runtime.vulkan.memory import Span
from staged.support import disk_cache
from staged.support.disk_cache import Key, digest
from staged.targets.program import Shader
from staged.targets.target import VulkanTarget


class Pipeline(Owner):
    """One shader, compiled by the driver, with the layout of its bindings."""

    def __init__(self, device: Device, shader: Shader, cache: int | None, flags: int = 0) -> None:
        super().__init__(device)
        self.descriptor_types = [vk.DESCRIPTOR_STORAGE_BUFFER] * len(shader.bindings)
        self.descriptor_types += [vk.DESCRIPTOR_UNIFORM_BUFFER] * bool(shader.sizes)
        bindings = [
            vk.DescriptorSetLayoutBinding(
                binding=at,
                descriptorType=type,
                descriptorCount=1,
                stageFlags=vk.SHADER_COMPUTE,
            )
            for at, type in enumerate(self.descriptor_types)
        ]
        described = vk.DescriptorSetLayoutCreateInfo(
            bindingCount=len(bindings), pBindings=vk.array(bindings)
        )
        self.set_layouts = vk.array(
            [self.create("DescriptorSetLayout", described)], ctypes.c_void_p
        )
        self.layout = self.create(
            "PipelineLayout",
            vk.PipelineLayoutCreateInfo(setLayoutCount=1, pSetLayouts=self.set_layouts),
        )
        module = self.create(
            "ShaderModule",
            vk.ShaderModuleCreateInfo(codeSize=len(shader.binary), pCode=shader.binary),
        )
        size = shader.subgroup_size
        stage = vk.ShaderStageCreateInfo(
            pNext=vk.RequiredSubgroupSize(requiredSubgroupSize=size) if size else None,
            flags=vk.REQUIRE_FULL_SUBGROUPS if shader.full_subgroups else 0,
            stage=vk.SHADER_COMPUTE,
            module=module,
            pName=b"main",
        )
        info = vk.ComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
        handle = handle_from(device.api.CreateComputePipelines, device.handle, cache, 1, info, None)
        self.handle = self.own("DestroyPipeline", handle)


class _PipelineCache(Owner):
    """The driver's own cache of compiled shaders."""

    def __init__(self, device: Device, data: bytes | None) -> None:
        super().__init__(device)
        info = vk.PipelineCacheCreateInfo(initialDataSize=len(data or b""), pInitialData=data)
        self.handle = self.create("PipelineCache", info)

    def data(self) -> bytes:
        read, size = self.device.api.GetPipelineCacheData, ctypes.c_uint64()
        read(self.device.handle, self.handle, ctypes.byref(size), None)
        data = ctypes.create_string_buffer(size.value)
        read(self.device.handle, self.handle, ctypes.byref(size), data)
        return data.raw[: size.value]


def create_pipelines(device: Device, shaders: Sequence[Shader]) -> list[Pipeline]:
    """One for each shader. The driver's own cache of them is kept in the disk cache."""
    key = Key.of(
        VulkanTarget.platform,
        shaders=digest(b"".join(shader.binary for shader in shaders)),
        driver=f"{device.name}, {device.physical.profile.driver}, {device.physical.cache_identity}",
    )
    stored = disk_cache.load(key, "The driver's pipeline cache")
    cache = _PipelineCache(device, stored)
    distinct = {shader.binary: shader for shader in shaders}
    divided = {x.binary for x in shaders if most(x.work) > most_work(device.physical.kind)}
    pipelines = {
        code: Pipeline(device, shader, cache.handle, vk.PIPELINE_DISPATCH_BASE * (code in divided))
        for code, shader in distinct.items()
    }
    if stored is None:
        disk_cache.store(key, cache.data())
    return [pipelines[shader.binary] for shader in shaders]


class Bound(NamedTuple):
    """A launch, ready to be recorded. Several shaders may have one pipeline."""

    pipeline: Pipeline
    shader: Shader
    spans: Sequence[Span]
    #: Its workgroups. None where each call writes them among the sizes.
    groups: tuple[int, int, int] | None


class Dispatches(Owner):
    """Pipelines, each with the memory for its bindings, to be recorded any number of times.

    A shader that takes sizes has one more span, which holds them.
    """

    def __init__(self, device: Device, bound: dict[int, Bound]) -> None:
        super().__init__(device)
        self._bound = bound
        counts = Counter(type for its in bound.values() for type in its.pipeline.descriptor_types)
        counts = counts or Counter([vk.DESCRIPTOR_STORAGE_BUFFER])
        sizes = [vk.DescriptorPoolSize(type=type, descriptorCount=n) for type, n in counts.items()]
        self._pool = self.create(
            "DescriptorPool",
            vk.DescriptorPoolCreateInfo(
                maxSets=len(bound) or 1, poolSizeCount=len(sizes), pPoolSizes=vk.array(sizes)
            ),
        )
        self._sets = {key: self._descriptor_set(x.pipeline, x.spans) for key, x in bound.items()}

    def _descriptor_set(self, pipeline: Pipeline, spans: Sequence[Span]) -> int:
        api, device = self.device.api, self.device.handle
        wanted = vk.DescriptorSetAllocateInfo(
            descriptorPool=self._pool, descriptorSetCount=1, pSetLayouts=pipeline.set_layouts
        )
        descriptor_set = handle_from(api.AllocateDescriptorSets, device, wanted)
        writes = [
            vk.WriteDescriptorSet(
                dstSet=descriptor_set,
                dstBinding=binding,
                descriptorCount=1,
                descriptorType=pipeline.descriptor_types[binding],
                pBufferInfo=vk.DescriptorBufferInfo(
                    buffer=block.handle, offset=start, range=stop - start
                ),
            )
            for binding, (block, start, stop) in enumerate(spans)
        ]
        api.UpdateDescriptorSets(device, len(writes), vk.array(writes), 0, None)
        return descriptor_set

    def record(self, commands: Commands, key: int, part: range | None = None) -> None:
        api, (pipeline, shader, spans, groups) = self.device.api, self._bound[key]
        pairs = list(zip(shader.bindings, spans, strict=False))
        commands.will_access(
            [span for binding, span in pairs if not binding.written],
            [span for binding, span in pairs if binding.written],
        )
        sets = vk.array([self._sets[key]], ctypes.c_void_p)
        api.CmdBindPipeline(commands.handle, vk.BIND_COMPUTE, pipeline.handle)
        api.CmdBindDescriptorSets(
            commands.handle, vk.BIND_COMPUTE, pipeline.layout, 0, 1, sets, 0, None
        )
        if groups is None:
            api.CmdDispatchIndirect(commands.handle, spans[-1].block.handle, spans[-1].start)
        elif part is None:
            api.CmdDispatch(commands.handle, *groups)
        else:
            api.CmdDispatchBase(commands.handle, part.start, 0, 0, len(part), *groups[1:])
