"""A program on its memory, as commands that are recorded once and then replayed."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from staged.ir.dtypes import INT32
from staged.ir.sizes import varies
from staged.ir.tensor_type import TensorType
from staged.runtime import Sizes, Stopwatch
from staged.runtime.gpu.sizing import Sizing
from staged.runtime.gpu.stretches import ENTRY, stretches, visited
from staged.runtime.gpu.watchdog import Cost, Piece, submissions
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.memory import Allocator, Span, Use
from staged.runtime.vulkan.pipelines import Bound, Dispatches, Pipeline
from staged.runtime.vulkan.transfers import Mailbox
from staged.targets.linking.packing import TensorBlock, aligned
from staged.targets.program import ALIGNMENT, Jump, Launch, Place, Program, Shader, Space

_FLAG = TensorType((), INT32)
#: The tensors that have buffers of their own, by their space and their position in it.
Resident: TypeAlias = Mapping[tuple[Space, int], Span]


class Memory:
    """What a runner's calls work in. `nbytes` is for the arguments, results, arena and sizes."""

    def __init__(self, allocator: Allocator, staging: bool, nbytes: Sequence[int]) -> None:
        self.nbytes = nbytes
        self.arguments = Mailbox(allocator, nbytes[0], Use.WRITE, staging)
        self.results = Mailbox(allocator, nbytes[1], Use.READ, staging)
        self.arena = allocator.buffer(nbytes[2], Use.NONE)
        self.flag = allocator.buffer(_FLAG.nbytes, Use.READ)
        self.sizes = allocator.buffer(nbytes[3], Use.WRITE) if nbytes[3] else self.flag


class Mail(NamedTuple):
    """Where the arguments or the results that pass through the host lie in their mailbox."""

    #: By each one's position in its space.
    offsets: dict[int, int]
    nbytes: int

    @staticmethod
    def of(space: Space, types: Sequence[TensorType], resident: Resident) -> Mail:
        """Every tensor gets some room, since a binding may not be empty."""
        sent = {at: type for at, type in enumerate(types) if (space, at) not in resident}
        block = TensorBlock.of([type if type.size else _FLAG for type in sent.values()])
        return Mail(dict(zip(sent, block.offsets, strict=True)), block.nbytes)


class Recording:
    """A program whose places are plain numbers, bound to its memory, with its commands."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        shaders: Sequence[Shader],
        sizing: Sizing,
        room: Sizes,
        program: Program,
        memory: Memory,
        resident: Resident,
    ) -> None:
        self._device, self._steps, self.memory = memory.flag.block.device, program.steps, memory
        self._resident, self._budget = resident, sizing.budget
        self._arguments = Mail.of(Space.ARGUMENT, program.arguments, resident)
        self.results = Mail.of(Space.RESULT, program.results, resident)
        self._stretches = stretches(program.steps)
        self._recorded: dict[int, list[Commands]] = {}
        self._costs: dict[int, Cost] = {}
        bound: dict[int, Bound] = {}
        costs = sizing.costs(room)
        # Such a room serves one size alone. Lavapipe would add a base to later indirect dispatches.
        is_exact = any(cost.work > sizing.budget for cost in costs)
        for position, step in enumerate(program.steps):
            if isinstance(step, Launch):
                shader, self._costs[position] = shaders[step.kernel], costs[step.kernel]
                spans = [self._span(step.buffers[b.buffer], b.span) for b in shader.bindings]
                if shader.sizes:
                    start = sizing.offsets[step.kernel, step.follows_layout]
                    spans.append(
                        memory.sizes.span(start, aligned(len(shader.sizes) * INT32.itemsize))
                    )
                is_known = is_exact or not varies(*shader.groups)
                groups = costs[step.kernel].groups if is_known else None
                bound[position] = Bound(pipelines[step.kernel], shader, spans, groups)
        self._dispatches = Dispatches(self._device, bound)

    def run(self, arguments: Sequence[Any]) -> None:
        self._take(arguments)
        for start in visited(self._steps, self._stretches, self._is_set):
            self._replay(start)
        self.memory.results.on_host.invalidate()

    def timed(self, arguments: Sequence[Any], stopwatch: Stopwatch) -> None:
        self._take(arguments)
        has_clock = self._device.physical.timestamp_bits
        for start in visited(self._steps, self._stretches, self._is_set):
            launches, stop = self._stretches[start]
            seconds = [0.0] * len(launches)
            self._seconds(self._record_start, start)
            for pieces in self._submissions(start):
                parts = [(launches[piece.launch], piece.part) for piece in pieces]
                taken = self._stamped(parts) if has_clock and parts else self._one_by_one(parts)
                for piece, its in zip(pieces, taken, strict=True):
                    seconds[piece.launch] += its
            self._seconds(self._record_end, stop)
            for position, its in zip(launches, seconds, strict=True):
                stopwatch(position, its)

    def _take(self, arguments: Sequence[Any]) -> None:
        mailbox = self.memory.arguments.on_host
        for at, offset in self._arguments.offsets.items():
            mailbox.write(offset, arguments[at])
        mailbox.flush()

    def _span(self, place: Place, part: range) -> Span:
        """A part of a tensor at its bounds, cut to the tensor as it is here.

        A shader reads the start of every part, so one that lies past the end stands for the first.
        """
        memory, nbytes = self.memory, aligned(place.nbytes) or ALIGNMENT
        if place.space is Space.ARENA:
            whole = memory.arena.span(place.at, nbytes)
        elif (place.space, place.at) in self._resident:
            whole = self._resident[place.space, place.at]
        elif place.space is Space.ARGUMENT:
            whole = memory.arguments.on_device.span(self._arguments.offsets[place.at], nbytes)
        else:
            whole = memory.results.on_device.span(self.results.offsets[place.at], nbytes)
        start = whole.start + part.start * (whole.start + part.start < whole.stop)
        return Span(whole.block, start, min(start + len(part), whole.stop))

    def _is_set(self, _: Place) -> bool:
        """The stretch that has just run copied its flag for the host."""
        self.memory.flag.invalidate()
        return bool(self.memory.flag.view(0, _FLAG))

    def _submissions(self, start: int) -> list[list[Piece]]:
        costs = [self._costs[position] for position in self._stretches[start].launches]
        return submissions(costs, self._budget)

    def _replay(self, start: int) -> None:
        if start not in self._recorded:
            self._recorded[start] = self._record(start)
        for commands in self._recorded[start]:
            commands.run()

    def _record(self, start: int) -> list[Commands]:
        (launches, stop), divided = self._stretches[start], self._submissions(start)
        recorded = [Commands(self._device) for _ in divided]
        self._record_start(recorded[0], start)
        for commands, pieces in zip(recorded, divided, strict=True):
            for launch, part in pieces:
                self._dispatches.record(commands, launches[launch], part)
        self._record_end(recorded[-1], stop)
        for commands in recorded:
            commands.finish_recording()
        return recorded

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

    def _stamped(self, parts: Sequence[tuple[int, range | None]]) -> list[float]:
        commands = Commands(self._device, timestamps=len(parts) + 1)
        for position, part in parts:
            commands.stamp()
            self._dispatches.record(commands, position, part)
        commands.stamp()
        commands.finish_recording()
        commands.run()
        return commands.intervals()

    def _one_by_one(self, parts: Sequence[tuple[int, range | None]]) -> list[float]:
        """For a queue with no clock: a submission for each launch, timed on the host."""
        return [self._seconds(self._dispatches.record, *part) for part in parts]

    def _seconds(self, record: Callable[..., None], *arguments: Any) -> float:
        commands = Commands(self._device)
        record(commands, *arguments)
        commands.finish_recording()
        before = time.perf_counter()
        commands.run()
        return time.perf_counter() - before
