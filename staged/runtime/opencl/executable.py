"""A program on an OpenCL device. Its launches are enqueued in batches, each of which is awaited."""

from __future__ import annotations

import struct
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from staged.errors import DeviceError
from staged.ir.dtypes import INT32, NDArray
from staged.ir.sizes import ceil_div
from staged.ir.tensor_type import TensorType
from staged.runtime import Runner, Sizes, Stopwatch
from staged.runtime.gpu.recent import with_newest
from staged.runtime.gpu.sizing import Call, Sizing
from staged.runtime.gpu.stretches import Stretch, stretches, visited
from staged.runtime.gpu.watchdog import Piece, most_work, submissions
from staged.runtime.opencl.device import Buffer, open_device
from staged.support.locks import freed_by_fork
from staged.targets.program import ALIGNMENT, Jump, Launch, Place, Program, SourceCode, Space
from staged.targets.target import OpenClTarget

_FLAG = TensorType((), INT32)
_MOST_PLANS = 64
_word = struct.Struct("I").pack


class OpenClStorage:
    """The memory of a target's device."""

    reads_arrays = False

    def __init__(self, target: OpenClTarget) -> None:
        self.device = open_device(target.device)
        self.memory: Hashable = self.device

    def allocate(self, types: Sequence[TensorType]) -> list[Buffer]:
        return [self.device.buffer(type.nbytes) for type in types]

    def write(self, buffer: Buffer, array: NDArray) -> None:
        self.device.write(buffer, array)

    def download(self, buffer: Buffer, type: TensorType) -> NDArray:
        return self.device.read(buffer, type)


class OpenClExecutable(OpenClStorage):
    """A program's kernels, built for an open device."""

    def __init__(self, program: Program, code: SourceCode, target: OpenClTarget) -> None:
        super().__init__(target)
        self.records, device = code.kernels, self.device
        self.sizing = Sizing(program, code.kernels, most_work(device.physical.kind))
        #: A kernel holds its arguments, so calls take turns.
        self.turn = freed_by_fork(threading.Lock())
        #: Each kernel, and the size of workgroup that it runs in.
        self.kernels: dict[str, tuple[Any, int]] = {}
        device.check_room_for(len(code.kernels))
        built = device.built(code.text) if code.kernels else None
        with device.calling():
            for record in {record.name: record for record in code.kernels}.values():
                kernel, size = device.cl.Kernel(built, record.name), record.workgroup
                asked = device.cl.kernel_work_group_info.WORK_GROUP_SIZE, device.physical.handle
                limit = kernel.get_work_group_info(*asked)
                if record.is_team and size > limit:
                    raise DeviceError(
                        f"{record.name} needs workgroups of {size}, and {device.name} has "
                        f"registers for only {limit}",
                        f"Use Target.opencl(workgroup_size={limit}).",
                    )
                divisors = (n for n in range(min(size, limit), 0, -1) if not size % n)
                self.kernels[record.name] = kernel, next(divisors)

    @property
    def is_lost(self) -> bool:
        return self.device.is_lost

    def room_for(self, sizes: Sizes) -> Sizes:
        return self.sizing.call(sizes).room

    def bind(self, weights: Sequence[Buffer]) -> Runner:
        return _Runner(self, weights)


class _Plan(NamedTuple):
    """A program laid out in one room. Each stretch has its launches, in batches."""

    program: Program
    stretches: dict[int, Stretch]
    batches: dict[int, list[list[Piece]]]

    @staticmethod
    def of(sizing: Sizing, call: Call) -> _Plan:
        program, costs = sizing.laid_out(call), sizing.costs(call.room)
        by_step = {
            at: costs[x.kernel] for at, x in enumerate(program.steps) if isinstance(x, Launch)
        }
        by_start = stretches(program.steps)
        batches = {
            start: submissions([by_step[position] for position in launches], sizing.budget)
            for start, (launches, _) in by_start.items()
        }
        return _Plan(program, by_start, batches)


class _Runner:
    """The program on one set of weights, with the buffers that its calls reuse."""

    def __init__(self, executable: OpenClExecutable, weights: Sequence[Buffer]) -> None:
        self._executable, self._device, self._weights = executable, executable.device, weights
        self._own: dict[tuple[Space, int], Buffer] = {}
        self._plans: dict[Hashable, _Plan] = {}

    def run(
        self,
        arguments: Sequence[Any],
        donated: Sequence[Buffer],
        sizes: Sizes,
        kept: int = 0,
        stopwatch: Stopwatch | None = None,
    ) -> list[Any]:
        device, call = self._device, self._executable.sizing.call(sizes)
        with self._executable.turn, device.calling():
            plan = self._plan(call)
            results = [
                device.buffer(nbytes) if at < kept else self._reused(Space.RESULT, at, nbytes)
                for at, nbytes in enumerate(call.result_bytes)
            ]
            types = plan.program.arguments
            spaces = {
                Space.ARENA: [self._reused(Space.ARENA, 0, plan.program.arena_bytes)],
                Space.ARGUMENT: [self._sent(at, x, types[at]) for at, x in enumerate(arguments)],
                Space.WEIGHT: self._weights,
                Space.DONATED: donated,
                Space.RESULT: results,
            }
            _Walk(self._executable, plan, call, spaces, stopwatch).run()
            return [*results[:kept], *map(device.read, results[kept:], call.results[kept:])]

    def timed(
        self,
        arguments: Sequence[Any],
        donated: Sequence[Buffer],
        sizes: Sizes,
        stopwatch: Stopwatch,
    ) -> None:
        self.run(arguments, donated, sizes, stopwatch=stopwatch)

    def _plan(self, call: Call) -> _Plan:
        if not self._plans:  # A driver may load kernels only at their first launch.
            self._device.check_room_for(len(self._executable.kernels))
        if (key := (call.room, call.trips)) not in self._plans:
            plan = _Plan.of(self._executable.sizing, call)
            self._plans = with_newest(self._plans, key, plan, _MOST_PLANS)
        return self._plans[key]

    def _reused(self, space: Space, at: int, nbytes: int) -> Buffer:
        if (space, at) not in self._own or self._own[space, at].nbytes < nbytes:
            self._own.pop((space, at), None)  # Freed first, to make room.
            self._own[space, at] = self._device.buffer(nbytes)
        return self._own[space, at]

    def _sent(self, at: int, argument: Any, in_room: TensorType) -> Buffer:
        if isinstance(argument, Buffer):
            return argument
        self._device.write(buffer := self._reused(Space.ARGUMENT, at, in_room.nbytes), argument)
        return buffer


def _report_times(
    launches: Sequence[int], events: Sequence[tuple[int, Any]], stopwatch: Stopwatch
) -> None:
    """A launch that was run in parts has several events, each with its place in `launches`."""
    seconds = [0.0] * len(launches)
    for at, event in events:
        seconds[at] += (event.profile.end - event.profile.start) / 1e9 if event else 0
    for position, taken in zip(launches, seconds, strict=True):
        stopwatch(position, taken)


class _Walk:
    """One call's way through a plan."""

    def __init__(
        self,
        executable: OpenClExecutable,
        plan: _Plan,
        call: Call,
        spaces: dict[Space, Sequence[Buffer]],
        stopwatch: Stopwatch | None,
    ) -> None:
        self._executable, self._device, self._plan = executable, executable.device, plan
        self._words, self._spaces, self._stopwatch = call.words.tolist(), spaces, stopwatch

    def run(self) -> None:
        steps, by_start = self._plan.program.steps, self._plan.stretches
        for start in visited(steps, by_start, self._is_set):
            launches, events = by_start[start].launches, []
            for batch in self._plan.batches[start]:
                events += [(at, self._enqueue(steps[launches[at]], part)) for at, part in batch]
                self._device.queue.finish()  # For the watchdog, and for Ctrl-C.
            if self._stopwatch:
                _report_times(launches, events, self._stopwatch)

    def _is_set(self, flag: Place) -> bool:
        buffer, offset = self._found(flag)
        return bool(self._device.read(buffer, _FLAG, offset))

    def _found(self, place: Place) -> tuple[Buffer, int]:
        buffers = self._spaces[place.space]
        return (buffers[0], place.at) if place.space is Space.ARENA else (buffers[place.at], 0)

    def _enqueue(self, launch: Launch | Jump, part: range | None) -> Any:
        """Its event. None for a launch without tasks, which OpenCL 1.2 does not allow."""
        assert isinstance(launch, Launch)
        record, sizing = self._executable.records[launch.kernel], self._executable.sizing
        first = sizing.offsets[launch.kernel, launch.follows_layout] // INT32.itemsize
        sizes, size = self._words[first : first + len(record.sizes)], record.workgroup
        if not (groups := part or range(sizes[0] if record.is_team else ceil_div(sizes[0], size))):
            return None
        kernel, local = self._executable.kernels[record.name]
        for at, (buffer, offset) in enumerate(map(self._found, launch.buffers)):
            kernel.set_arg(2 * at, buffer.handle)
            kernel.set_arg(2 * at + 1, _word(offset // ALIGNMENT))
        for at, value in enumerate(sizes, 2 * len(launch.buffers)):
            kernel.set_arg(at, _word(value % 2**32))
        grid = (len(groups) * size,), (local,), (groups.start * size,)
        return self._device.cl.enqueue_nd_range_kernel(self._device.queue, kernel, *grid)
