"""A program on its memory, as commands that are recorded once and then replayed."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from staged.ir.dtypes import INT32, NDArray
from staged.ir.tensor_type import TensorType
from staged.runtime import Stopwatch
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.memory import Allocator, Buffer, Span
from staged.runtime.vulkan.pipelines import Bound, Dispatches, Pipeline
from staged.runtime.vulkan.sizing import Sizing
from staged.runtime.vulkan.stretches import ENTRY, stretches
from staged.runtime.vulkan.transfers import Mailbox
from staged.targets.linking.packing import TensorBlock, aligned
from staged.targets.program import ALIGNMENT, Jump, Launch, Place, Program, Space

_FLAG = TensorType((), INT32)


class Memory:
    """What a runner's calls work in. `nbytes` is for the arguments, results, arena and sizes."""

    def __init__(self, allocator: Allocator, staging: bool, nbytes: Sequence[int]) -> None:
        self.nbytes = nbytes
        self.arguments, self.results = (Mailbox(allocator, n, staging) for n in nbytes[:2])
        self.arena = allocator.buffer(nbytes[2], mapped=False)
        self.flag = allocator.buffer(_FLAG.nbytes, mapped=True)
        self.sizes = allocator.buffer(nbytes[3], mapped=True) if nbytes[3] else self.flag


def side_by_side(types: Sequence[TensorType]) -> TensorBlock:
    """Every tensor gets some room, since a binding may not be empty."""
    return TensorBlock.of([type if type.size else _FLAG for type in types])


class Recording:
    """A program whose places are plain numbers, bound to its memory, with its commands."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        sizing: Sizing,
        program: Program,
        memory: Memory,
        weights: Sequence[Buffer],
        donated: Sequence[Buffer],
    ) -> None:
        self._device, self._steps, self.memory = memory.flag.block.device, program.steps, memory
        self._arguments, self.results = (
            side_by_side(program.arguments),
            side_by_side(program.results),
        )
        self._buffers = {Space.WEIGHT: weights, Space.DONATED: donated}
        self._stretches = stretches(program.steps)
        self._recorded: dict[int, Commands] = {}
        bound: dict[int, Bound] = {}
        for position, step in enumerate(program.steps):
            if isinstance(step, Launch):
                shader = sizing.shaders[step.kernel]
                spans = [self._span(step.buffers[b.buffer], b.span) for b in shader.bindings]
                if shader.sizes:
                    start = sizing.offsets[step.kernel, step.follows_layout]
                    spans.append(
                        memory.sizes.span(start, aligned(len(shader.sizes) * INT32.itemsize))
                    )
                bound[position] = Bound(pipelines[step.kernel], shader, spans)
        self._dispatches = Dispatches(self._device, bound)

    def run(self, arguments: Sequence[NDArray]) -> None:
        self._take(arguments)
        self._follow_jumps(self._replay)
        self.memory.results.on_host.invalidate()

    def timed(self, arguments: Sequence[NDArray], stopwatch: Stopwatch) -> None:
        def run_stretch(start: int) -> None:
            has_clock = self._device.physical.timestamp_bits
            seconds = self._stamped(start) if has_clock else self._one_by_one(start)
            for position, taken in zip(self._stretches[start].launches, seconds, strict=True):
                stopwatch(position, taken)

        self._take(arguments)
        self._follow_jumps(run_stretch)

    def _take(self, arguments: Sequence[NDArray]) -> None:
        mailbox = self.memory.arguments.on_host
        for offset, argument in zip(self._arguments.offsets, arguments, strict=True):
            mailbox.write(offset, argument)
        mailbox.flush()

    def _span(self, place: Place, part: range) -> Span:
        """A part of a tensor at its bounds, cut to the tensor as it is here.

        A shader reads the start of every part, so one that lies past the end stands for the first.
        """
        nbytes = place.nbytes
        if place.space is Space.ARENA:
            buffer, offset = self.memory.arena, place.at
        elif place.space in self._buffers:
            buffer, offset = self._buffers[place.space][place.at], 0
            nbytes = buffer.nbytes
        elif place.space is Space.ARGUMENT:
            buffer, offset = self.memory.arguments.on_device, self._arguments.offsets[place.at]
        else:
            buffer, offset = self.memory.results.on_device, self.results.offsets[place.at]
        start, nbytes = part.start * (part.start < nbytes), aligned(nbytes) or ALIGNMENT
        return buffer.span(offset + start, min(len(part), nbytes - start))

    def _follow_jumps(self, run_stretch: Callable[[int], None]) -> None:
        start = ENTRY
        while True:
            run_stretch(start)
            stop = self._stretches[start].stop
            if stop == len(self._steps):
                return
            jump = self._steps[stop]
            assert isinstance(jump, Jump)
            self.memory.flag.invalidate()
            start = stop + 1 if self.memory.flag.view(0, _FLAG) else jump.to

    def _replay(self, start: int) -> None:
        if start not in self._recorded:
            self._recorded[start] = self._record(start)
        self._recorded[start].run()

    def _record(self, start: int, stamped: bool = False) -> Commands:
        launches, stop = self._stretches[start]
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
            self.memory.arguments.record_upload(commands, self._arguments.nbytes)

    def _record_end(self, commands: Commands, stop: int) -> None:
        if stop == len(self._steps):
            self.memory.results.record_download(commands, self.results.nbytes)
            return
        jump = self._steps[stop]
        assert isinstance(jump, Jump) and jump.unless is not None
        flag = self._span(jump.unless, range(_FLAG.nbytes))
        commands.copy(flag, self.memory.flag.span(0, _FLAG.nbytes))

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

        launches, stop = self._stretches[start]
        seconds(self._record_start, start)
        times = [seconds(self._dispatches.record, position) for position in launches]
        seconds(self._record_end, stop)
        return times
