"""A program as Vulkan pipelines. One call to it is one submission of a recorded command buffer."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from staged.ir.dtypes import NDArray
from staged.ir.graph import TensorType
from staged.program import Launch, Place, Program, Shader, Space
from staged.runtime import Runner
from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.buffers import Buffer, Mailbox, padded, resident_copy
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.device import Device, Owner
from staged.runtime.vulkan.loader import handle_from


class _Pipeline(NamedTuple):
    handle: int
    layout: int
    set_layout: int
    groups: tuple[int, int, int]


class VulkanExecutable(Owner):
    def __init__(self, program: Program, shaders: Sequence[Shader], device: Device) -> None:
        super().__init__(device)
        self.program = program
        self.memory: Hashable = device
        self.pipelines = list(map(self._pipeline, shaders))

    def _pipeline(self, shader: Shader) -> _Pipeline:
        bindings = [
            vk.DescriptorSetLayoutBinding(
                binding=at,
                descriptorType=vk.DESCRIPTOR_STORAGE_BUFFER,
                descriptorCount=1,
                stageFlags=vk.SHADER_COMPUTE,
            )
            for at in range(shader.bindings)
        ]
        set_layout = self.create(
            "DescriptorSetLayout",
            vk.DescriptorSetLayoutCreateInfo(
                bindingCount=len(bindings), pBindings=vk.array(bindings)
            ),
        )
        set_layouts = vk.array([set_layout], ctypes.c_void_p)
        layout = self.create(
            "PipelineLayout", vk.PipelineLayoutCreateInfo(setLayoutCount=1, pSetLayouts=set_layouts)
        )
        module = self.create(
            "ShaderModule",
            vk.ShaderModuleCreateInfo(codeSize=len(shader.binary), pCode=shader.binary),
        )
        stage = vk.ShaderStageCreateInfo(stage=vk.SHADER_COMPUTE, module=module, pName=b"main")
        info = vk.ComputePipelineCreateInfo(stage=stage, layout=layout)
        handle = handle_from(
            self.device.api.CreateComputePipelines, self.device.handle, None, 1, info, None
        )
        return _Pipeline(self.own("DestroyPipeline", handle), layout, set_layout, shader.groups)

    def upload(self, weight: NDArray) -> Buffer:
        return resident_copy(self.device, weight)

    def bind(self, weights: Sequence[Buffer]) -> Runner:
        return _Recording(self, weights)


class _Tensors:
    """Arguments or results, side by side in one mailbox."""

    def __init__(self, device: Device, types: Sequence[TensorType]) -> None:
        *self.offsets, total = itertools.accumulate(
            (padded(type.nbytes) for type in types), initial=0
        )
        self.mailbox = Mailbox(device, total)
        self.views = list(map(self.mailbox.on_host.view, self.offsets, types))


class _Recording(Commands):
    """The program's launches on one set of weights. Calls take turns, as they share its arena."""

    def __init__(self, executable: VulkanExecutable, weights: Sequence[Buffer]) -> None:
        super().__init__(executable.device)
        program = executable.program
        self._executable, self._weights, self._turn = executable, weights, threading.Lock()
        self._arguments = _Tensors(self.device, program.arguments)
        self._results = _Tensors(self.device, program.results)
        self._arena = Buffer(self.device, program.arena_bytes)
        descriptors = sum(len(launch.buffers) for launch in program.launches)
        sizes = vk.DescriptorPoolSize(
            type=vk.DESCRIPTOR_STORAGE_BUFFER, descriptorCount=descriptors or 1
        )
        self._pool = self.create(
            "DescriptorPool",
            vk.DescriptorPoolCreateInfo(
                maxSets=len(program.launches) or 1, poolSizeCount=1, pPoolSizes=sizes
            ),
        )
        self._arguments.mailbox.record_upload(self)
        for launch in program.launches:
            self.barrier(vk.STAGE_COMPUTE, vk.STAGE_COMPUTE)
            self._record(launch)
        self._results.mailbox.record_download(self)
        self.finish_recording()

    def _locate(self, place: Place) -> tuple[Buffer, int]:
        if place.space is Space.WEIGHT:
            return self._weights[place.at], 0
        if place.space is Space.ARENA:
            return self._arena, place.at
        tensors = self._arguments if place.space is Space.ARGUMENT else self._results
        return tensors.mailbox.on_device, tensors.offsets[place.at]

    def _record(self, launch: Launch) -> None:
        api, device = self.device.api, self.device.handle
        pipeline = self._executable.pipelines[launch.kernel]
        wanted = vk.DescriptorSetAllocateInfo(
            descriptorPool=self._pool,
            descriptorSetCount=1,
            pSetLayouts=vk.array([pipeline.set_layout], ctypes.c_void_p),
        )
        descriptor_set = handle_from(api.AllocateDescriptorSets, device, wanted)
        writes = []
        for binding, place in enumerate(launch.buffers):
            buffer, offset = self._locate(place)
            whole_words = -(-place.nbytes // 4) * 4
            writes.append(
                vk.WriteDescriptorSet(
                    dstSet=descriptor_set,
                    dstBinding=binding,
                    descriptorCount=1,
                    descriptorType=vk.DESCRIPTOR_STORAGE_BUFFER,
                    pBufferInfo=vk.DescriptorBufferInfo(
                        buffer=buffer.handle, offset=offset, range=whole_words
                    ),
                )
            )
        api.UpdateDescriptorSets(device, len(writes), vk.array(writes), 0, None)
        sets = vk.array([descriptor_set], ctypes.c_void_p)
        api.CmdBindPipeline(self.handle, vk.BIND_COMPUTE, pipeline.handle)
        api.CmdBindDescriptorSets(
            self.handle, vk.BIND_COMPUTE, pipeline.layout, 0, 1, sets, 0, None
        )
        api.CmdDispatch(self.handle, *pipeline.groups)

    def __call__(self, arguments: Sequence[NDArray]) -> list[NDArray]:
        self.device.check_process()
        with self._turn:
            for view, argument in zip(self._arguments.views, arguments, strict=True):
                view[...] = argument
            self.run()
            return [view.copy() for view in self._results.views]
