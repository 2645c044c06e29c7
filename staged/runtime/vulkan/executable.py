"""A program as Vulkan pipelines. Without control flow, a call to it is one submission."""

from __future__ import annotations

import ctypes
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from staged.ir.dtypes import INT32, NDArray
from staged.ir.graph import TensorType
from staged.ir.index import ceil_div
from staged.program import Jump, Launch, Place, Program, Shader, Space
from staged.runtime import Runner, Stopwatch
from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.buffers import (
    Buffer,
    Mailbox,
    host_copy,
    padded,
    record_read,
    write_buffer,
)
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.device import Device, Owner
from staged.runtime.vulkan.loader import handle_from

_FLAG = TensorType((), INT32)
_Locate = Callable[[Place], tuple[Buffer, int]]


class _Pipeline(NamedTuple):
    handle: int
    layout: int
    set_layout: int
    shader: Shader


class VulkanExecutable(Owner):
    reads_arrays = False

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
            for at in range(len(shader.bindings))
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
        return _Pipeline(self.own("DestroyPipeline", handle), layout, set_layout, shader)

    def allocate(self, types: Sequence[TensorType]) -> list[Buffer]:
        return [Buffer(self.device, type.nbytes, self.device.shares_memory) for type in types]

    def write(self, buffer: Buffer, array: NDArray) -> None:
        write_buffer(buffer, array)

    def download(self, buffer: Buffer, type: TensorType) -> NDArray:
        return host_copy(buffer, type)

    def bind(self, weights: Sequence[Buffer]) -> Runner:
        return _Runner(self, weights)


class _Tensors:
    """Arguments or results, side by side in one mailbox."""

    def __init__(self, device: Device, types: Sequence[TensorType]) -> None:
        *self.offsets, total = itertools.accumulate(
            (padded(type.nbytes) for type in types), initial=0
        )
        self.mailbox = Mailbox(device, total)
        self.views = list(map(self.mailbox.on_host.view, self.offsets, types))


class _Runner:
    """The program on one set of weights. Calls take turns, as they share its arena."""

    def __init__(self, executable: VulkanExecutable, weights: Sequence[Buffer]) -> None:
        device, program = executable.device, executable.program
        self._executable, self._weights, self._turn = executable, weights, threading.Lock()
        self._arguments = _Tensors(device, program.arguments)
        self._results = _Tensors(device, program.results)
        self._arena = Buffer(device, program.arena_bytes)
        self._donated: Sequence[Buffer] = ()
        self._recording: _Recording | None = None

    def _locate(self, place: Place) -> tuple[Buffer, int]:
        if place.space is Space.ARENA:
            return self._arena, place.at
        if place.space in (Space.WEIGHT, Space.DONATED):
            return (self._weights if place.space is Space.WEIGHT else self._donated)[place.at], 0
        tensors = self._arguments if place.space is Space.ARGUMENT else self._results
        return tensors.mailbox.on_device, tensors.offsets[place.at]

    def run(self, arguments: Sequence[NDArray], donated: Sequence[Buffer]) -> list[NDArray]:
        with self._turn:
            self._ready(arguments, donated).run()
            return [view.copy() for view in self._results.views]

    def timed(
        self, arguments: Sequence[NDArray], donated: Sequence[Buffer], stopwatch: Stopwatch
    ) -> None:
        with self._turn:
            self._ready(arguments, donated).run_apart(
                self._locate, self._arguments.mailbox, stopwatch
            )

    def _ready(self, arguments: Sequence[NDArray], donated: Sequence[Buffer]) -> _Recording:
        self._executable.device.check_process()
        # A loop that feeds its results back donates the same buffers every time.
        if self._recording is None or donated != self._donated:
            self._recording, self._donated = None, donated
            mailboxes = self._arguments.mailbox, self._results.mailbox
            self._recording = _Recording(self._executable, self._locate, *mailboxes)
        for view, argument in zip(self._arguments.views, arguments, strict=True):
            view[...] = argument
        return self._recording


class _Recording(Owner):
    """A command buffer for each stretch of launches between jumps. The host reads their flags."""

    def __init__(
        self, executable: VulkanExecutable, locate: _Locate, inbox: Mailbox, outbox: Mailbox
    ) -> None:
        super().__init__(executable.device)
        self._pipelines, self._steps = executable.pipelines, executable.program.steps
        launches = [step for step in self._steps if isinstance(step, Launch)]
        descriptors = sum(
            len(self._pipelines[launch.kernel].shader.bindings) for launch in launches
        )
        sizes = vk.DescriptorPoolSize(
            type=vk.DESCRIPTOR_STORAGE_BUFFER, descriptorCount=descriptors or 1
        )
        self._pool = self.create(
            "DescriptorPool",
            vk.DescriptorPoolCreateInfo(
                maxSets=len(launches) or 1, poolSizeCount=1, pPoolSizes=sizes
            ),
        )
        self._sets: dict[int, int] = {}
        self._flag = Buffer(self.device, _FLAG.nbytes, mapped=True)
        jumps = [(at, s) for at, s in enumerate(self._steps) if isinstance(s, Jump) and s.unless]
        # -1 stands for the upload, which a loop that starts the program must not repeat.
        starts = {-1, *(at + 1 for at, _ in jumps), *(jump.to for _, jump in jumps)}
        self._stretches = {start: self._stretch(start, locate, inbox, outbox) for start in starts}

    def _stretch(
        self, start: int, locate: _Locate, inbox: Mailbox, outbox: Mailbox
    ) -> tuple[Commands, int]:
        """Follows jumps that are always taken. Ends at one with a flag, or at the program's end."""
        commands, at = Commands(self.device), max(start, 0)
        if start < 0:
            inbox.record_upload(commands)
        while at < len(self._steps):
            step = self._steps[at]
            if isinstance(step, Launch):
                commands.barrier(vk.STAGE_COMPUTE, vk.STAGE_COMPUTE)
                self._record(commands, step, at, locate)
                at += 1
            elif step.unless is None:
                at = step.to
            else:
                record_read(commands, *locate(step.unless), _FLAG.nbytes, self._flag)
                break
        else:
            outbox.record_download(commands)
        commands.finish_recording()
        return commands, at

    def run(self) -> None:
        start = -1
        while True:
            commands, stop = self._stretches[start]
            commands.run()
            if stop == len(self._steps):
                return
            jump = self._steps[stop]
            assert isinstance(jump, Jump)
            start = stop + 1 if self._flag.view(0, _FLAG) else jump.to

    def run_apart(self, locate: _Locate, inbox: Mailbox, stopwatch: Stopwatch) -> None:
        """A submission for each launch, timed on the host."""

        def seconds(record: Callable[[Commands], None]) -> float:
            commands = Commands(self.device)
            commands.barrier(vk.STAGE_COMPUTE, vk.STAGE_COMPUTE)
            record(commands)
            commands.finish_recording()
            start = time.perf_counter()
            commands.run()
            return time.perf_counter() - start

        seconds(inbox.record_upload)
        at = 0
        while at < len(self._steps):
            step, at = self._steps[at], at + 1
            if isinstance(step, Launch):
                stopwatch(
                    at - 1,
                    seconds(partial(self._record, launch=step, position=at - 1, locate=locate)),
                )
            elif step.unless is None:
                at = step.to
            else:
                source, offset = locate(step.unless)
                seconds(
                    partial(
                        record_read,
                        source=source,
                        offset=offset,
                        count=_FLAG.nbytes,
                        into=self._flag,
                    )
                )
                at = at if self._flag.view(0, _FLAG) else step.to

    def _record(self, commands: Commands, launch: Launch, position: int, locate: _Locate) -> None:
        api, pipeline = self.device.api, self._pipelines[launch.kernel]
        if position not in self._sets:
            self._sets[position] = self._descriptor_set(launch, locate)
        sets = vk.array([self._sets[position]], ctypes.c_void_p)
        api.CmdBindPipeline(commands.handle, vk.BIND_COMPUTE, pipeline.handle)
        api.CmdBindDescriptorSets(
            commands.handle, vk.BIND_COMPUTE, pipeline.layout, 0, 1, sets, 0, None
        )
        api.CmdDispatch(commands.handle, *pipeline.shader.groups)

    def _descriptor_set(self, launch: Launch, locate: _Locate) -> int:
        api, device = self.device.api, self.device.handle
        pipeline = self._pipelines[launch.kernel]
        wanted = vk.DescriptorSetAllocateInfo(
            descriptorPool=self._pool,
            descriptorSetCount=1,
            pSetLayouts=vk.array([pipeline.set_layout], ctypes.c_void_p),
        )
        descriptor_set = handle_from(api.AllocateDescriptorSets, device, wanted)
        writes = []
        for binding, (number, span) in enumerate(pipeline.shader.bindings):
            buffer, offset = locate(launch.buffers[number])
            whole_words = ceil_div(len(span), 4) * 4
            writes.append(
                vk.WriteDescriptorSet(
                    dstSet=descriptor_set,
                    dstBinding=binding,
                    descriptorCount=1,
                    descriptorType=vk.DESCRIPTOR_STORAGE_BUFFER,
                    pBufferInfo=vk.DescriptorBufferInfo(
                        buffer=buffer.handle, offset=offset + span.start, range=whole_words
                    ),
                )
            )
        api.UpdateDescriptorSets(device, len(writes), vk.array(writes), 0, None)
        return descriptor_set
