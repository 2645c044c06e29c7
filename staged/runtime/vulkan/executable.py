"""A program on a Vulkan device. Unless its data decides a jump, a call is one submission."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Sequence

from staged.ir.dtypes import INT32, NDArray
from staged.ir.graph import TensorType
from staged.program import Jump, Launch, Place, Program, Shader, Space
from staged.runtime import Runner, Stopwatch
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.memory import Buffer, Span
from staged.runtime.vulkan.pipelines import Dispatches, Pipeline, create_pipelines
from staged.runtime.vulkan.stretches import ENTRY, stretches
from staged.runtime.vulkan.system import open_device
from staged.runtime.vulkan.transfers import Mailbox, read_buffer, write_buffer
from staged.target import VulkanTarget

_FLAG = TensorType((), INT32)


class VulkanExecutable:
    reads_arrays = False

    def __init__(self, program: Program, shaders: Sequence[Shader], target: VulkanTarget) -> None:
        self.program, self.allocator = program, open_device(target.device)
        self.device = self.allocator.device
        self.staging = target.staging or not self.device.physical.shares_memory
        self.memory: Hashable = self.device, self.staging
        self.pipelines = create_pipelines(self.device, shaders)
        self.stretches = stretches(program.steps)

    @property
    def is_lost(self) -> bool:
        return self.device.is_lost

    def allocate(self, types: Sequence[TensorType]) -> list[Buffer]:
        return [self.allocator.buffer(type.nbytes, mapped=not self.staging) for type in types]

    def write(self, buffer: Buffer, array: NDArray) -> None:
        write_buffer(self.allocator, buffer, array)

    def download(self, buffer: Buffer, type: TensorType) -> NDArray:
        return read_buffer(self.allocator, buffer, type)

    def bind(self, weights: Sequence[Buffer]) -> Runner:
        return _Runner(self, weights)


class _Runner:
    """The program on one set of weights. Calls take turns, as they share its arena."""

    def __init__(self, executable: VulkanExecutable, weights: Sequence[Buffer]) -> None:
        allocator, program = executable.allocator, executable.program
        self._executable, self._weights, self._turn = executable, weights, threading.Lock()
        self._device, self._steps = executable.device, program.steps
        self._arguments = Mailbox(allocator, program.arguments, executable.staging)
        self._results = Mailbox(allocator, program.results, executable.staging)
        self._arena = allocator.buffer(program.arena_bytes, mapped=False)
        self._flag = allocator.buffer(_FLAG.nbytes, mapped=True)
        self._donated: Sequence[Buffer] | None = None
        self._recorded: dict[int, Commands] = {}

    def run(self, arguments: Sequence[NDArray], donated: Sequence[Buffer]) -> list[NDArray]:
        self._device.check_usable()
        with self._turn:
            self._take(arguments, donated)
            self._follow_jumps(self._replay)
            self._results.on_host.invalidate()
            return [view.copy() for view in self._results.views]

    def timed(
        self, arguments: Sequence[NDArray], donated: Sequence[Buffer], stopwatch: Stopwatch
    ) -> None:
        def run_stretch(start: int) -> None:
            launches = self._executable.stretches[start].launches
            has_clock = self._device.physical.timestamp_bits
            seconds = self._stamped(start) if has_clock else self._one_by_one(start)
            for position, taken in zip(launches, seconds, strict=True):
                stopwatch(position, taken)

        self._device.check_usable()
        with self._turn:
            self._take(arguments, donated)
            self._follow_jumps(run_stretch)

    def _take(self, arguments: Sequence[NDArray], donated: Sequence[Buffer]) -> None:
        # A loop that feeds its results back donates the same buffers every time.
        if donated != self._donated:
            self._donated, self._recorded = None, {}
            self._dispatches = self._bind(donated)
            self._donated = donated
        for view, argument in zip(self._arguments.views, arguments, strict=True):
            view[...] = argument
        self._arguments.on_host.flush()

    def _bind(self, donated: Sequence[Buffer]) -> Dispatches:
        bound: dict[int, tuple[Pipeline, Sequence[Span]]] = {}
        for position, step in enumerate(self._steps):
            if isinstance(step, Launch):
                pipeline = self._executable.pipelines[step.kernel]
                bindings = pipeline.shader.bindings
                spans = [self._span(step.buffers[b.buffer], b.span, donated) for b in bindings]
                bound[position] = pipeline, spans
        return Dispatches(self._device, bound)

    def _span(self, place: Place, part: range, donated: Sequence[Buffer]) -> Span:
        if place.space is Space.ARENA:
            buffer, offset = self._arena, place.at
        elif place.space in (Space.WEIGHT, Space.DONATED):
            buffer, offset = (
                (self._weights if place.space is Space.WEIGHT else donated)[place.at],
                0,
            )
        else:
            mailbox = self._arguments if place.space is Space.ARGUMENT else self._results
            buffer, offset = mailbox.on_device, mailbox.offsets[place.at]
        return buffer.span(offset + part.start, len(part))

    def _follow_jumps(self, run_stretch: Callable[[int], None]) -> None:
        start = ENTRY
        while True:
            run_stretch(start)
            stop = self._executable.stretches[start].stop
            if stop == len(self._steps):
                return
            jump = self._steps[stop]
            assert isinstance(jump, Jump)
            self._flag.invalidate()
            start = stop + 1 if self._flag.view(0, _FLAG) else jump.to

    def _replay(self, start: int) -> None:
        if start not in self._recorded:
            self._recorded[start] = self._record(start)
        self._recorded[start].run()

    def _record(self, start: int, stamped: bool = False) -> Commands:
        launches, stop = self._executable.stretches[start]
        commands = Commands(self._device, timestamps=len(launches) + 1 if stamped else 0)
        self._record_start(commands, start)
        for position in launches:
            if stamped:
                commands.stamp()
            self._dispatches.record(commands, position)
        if stamped:
            commands.stamp()
        self._record_end(commands, stop)
        commands.finish_recording()
        return commands

    def _record_start(self, commands: Commands, start: int) -> None:
        if start == ENTRY:
            self._arguments.record_upload(commands)

    def _record_end(self, commands: Commands, stop: int) -> None:
        if stop == len(self._steps):
            self._results.record_download(commands)
            return
        jump = self._steps[stop]
        assert isinstance(jump, Jump) and jump.unless is not None and self._donated is not None
        flag = self._span(jump.unless, range(_FLAG.nbytes), self._donated)
        commands.copy(flag, self._flag.span(0, _FLAG.nbytes))

    def _stamped(self, start: int) -> list[float]:
        commands = self._record(start, stamped=True)
        commands.run()
        return commands.intervals()

    def _one_by_one(self, start: int) -> list[float]:
        """For a queue with no clock: a submission for each launch, timed on the host."""

        def seconds(record: Callable[[Commands, int], None], position: int) -> float:
            commands = Commands(self._device)
            record(commands, position)
            commands.finish_recording()
            before = time.perf_counter()
            commands.run()
            return time.perf_counter() - before

        launches, stop = self._executable.stretches[start]
        seconds(self._record_start, start)
        times = [seconds(self._dispatches.record, position) for position in launches]
        seconds(self._record_end, stop)
        return times
