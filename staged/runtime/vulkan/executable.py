"""A program on a Vulkan device. A short call whose data decides no jump is one submission."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType
from staged.runtime import Runner, Sizes, Stopwatch
from staged.runtime.gpu.recent import with_newest
from staged.runtime.gpu.sizing import Call, Sizing
from staged.runtime.gpu.watchdog import most_work
from staged.runtime.vulkan.memory import Allocator, Buffer, Use
from staged.runtime.vulkan.pipelines import create_pipelines
from staged.runtime.vulkan.recording import Mail, Memory, Recording, Resident
from staged.runtime.vulkan.system import open_device
from staged.targets.program import Program, Shader, Space
from staged.targets.target import VulkanTarget

_MOST_RECORDINGS = 64


class VulkanStorage:
    """The memory of a target's device."""

    reads_arrays = False

    def __init__(self, target: VulkanTarget) -> None:
        self.allocator = open_device(target.device)
        self.device = self.allocator.device
        self.staging = target.staging or not self.device.physical.shares_memory
        self.use = Use.NONE if self.staging else Use.WRITE
        self.memory: Hashable = self.device

    def allocate(self, types: Sequence[TensorType]) -> list[Buffer]:
        return [self.allocator.buffer(type.nbytes, self.use) for type in types]

    def write(self, buffer: Buffer, array: NDArray) -> None:
        self.allocator.write(buffer, array)

    def download(self, buffer: Buffer, type: TensorType) -> NDArray:
        return self.allocator.read(buffer, type)


class VulkanExecutable(VulkanStorage):
    """A program's shaders as pipelines on an open device."""

    def __init__(self, program: Program, shaders: Sequence[Shader], target: VulkanTarget) -> None:
        super().__init__(target)
        self.program, self.shaders = program, shaders
        self.pipelines = create_pipelines(self.device, shaders)
        self.sizing = Sizing(program, shaders, most_work(self.device.physical.kind))

    @property
    def is_lost(self) -> bool:
        return self.device.is_lost

    def room_for(self, sizes: Sizes) -> Sizes:
        return self.sizing.call(sizes).room

    def bind(self, weights: Sequence[Buffer]) -> Runner:
        return _Runner(self, weights)


class _ResultBuffers:
    """Makes the buffers for one result that stays on the device.

    It reuses one that the user has dropped, so that a loop comes back to commands that it has.
    """

    def __init__(self, allocator: Allocator, use: Use) -> None:
        self._allocator, self._use = allocator, use
        self._spare: deque[tuple[int, Buffer]] = deque(maxlen=1)

    def __call__(self, nbytes: int) -> Buffer:
        size, owner = self._spare.pop() if self._spare else (0, None)
        if owner is None or size != nbytes:
            del owner  # Freed first, to make room.
            owner = self._allocator.buffer(nbytes, self._use)
        lent = Buffer(owner.block, owner.start, owner.nbytes)
        weakref.finalize(lent, self._spare.append, (nbytes, owner)).atexit = False
        return lent


class _Ready(NamedTuple):
    """A recording whose sizes are written, and views of the results that it gives the host."""

    call: Call
    key: Hashable
    recording: Recording
    views: list[NDArray]


class _Runner:
    """The program on one set of weights. Calls take turns, as they share its arena."""

    def __init__(self, executable: VulkanExecutable, weights: Sequence[Buffer]) -> None:
        self._executable, self._weights, self._turn = executable, weights, threading.Lock()
        self._memory: Memory | None = None
        self._recordings: dict[Hashable, Recording] = {}
        self._result_buffers = [
            _ResultBuffers(executable.allocator, executable.use) for _ in executable.program.results
        ]
        self._ready: _Ready | None = None

    def run(
        self, arguments: Sequence[Any], donated: Sequence[Buffer], sizes: Sizes, kept: int = 0
    ) -> list[Any]:
        self._executable.device.check_usable()
        with self._turn:
            call = self._executable.sizing.call(sizes)
            buffers = [self._result_buffers[at](call.result_bytes[at]) for at in range(kept)]
            ready = self._prepared(call, arguments, donated, buffers)
            ready.recording.run(arguments)
            return [*buffers, *(view.copy() for view in ready.views)]

    def timed(
        self,
        arguments: Sequence[Any],
        donated: Sequence[Buffer],
        sizes: Sizes,
        stopwatch: Stopwatch,
    ) -> None:
        self._executable.device.check_usable()
        with self._turn:
            ready = self._prepared(self._executable.sizing.call(sizes), arguments, donated, ())
            ready.recording.timed(arguments, stopwatch)

    def _prepared(self, call: Call, *tensors: Sequence[Any]) -> _Ready:
        """`tensors` are the arguments, the donated buffers, and those for results."""
        self._executable.allocator.settle()
        spaces = zip((Space.ARGUMENT, Space.DONATED, Space.RESULT), tensors, strict=True)
        resident = {
            (space, at): x.whole
            for space, its in spaces
            for at, x in enumerate(its)
            if type(x) is Buffer
        }
        key = call.room, call.trips, *resident.items()
        if self._ready is None or self._ready.call is not call or self._ready.key != key:
            self._ready = None
            recording = self._recordings.pop(key, None) or self._recording(call, resident)
            self._recordings = with_newest(self._recordings, key, recording, _MOST_RECORDINGS)
            memory = recording.memory
            if call.words.size:
                memory.sizes.write(0, call.words)
                memory.sizes.flush()
            offsets, view = recording.results.offsets, memory.results.on_host.view
            self._ready = _Ready(
                call, key, recording, [view(offsets[n], call.results[n]) for n in offsets]
            )
        return self._ready

    def _recording(self, call: Call, resident: Resident) -> Recording:
        executable = self._executable
        program = executable.sizing.laid_out(call)
        needed = [
            Mail.of(Space.ARGUMENT, program.arguments, resident).nbytes,
            Mail.of(Space.RESULT, program.results, resident).nbytes,
            program.arena_bytes,
            executable.sizing.nbytes,
        ]
        held = self._memory.nbytes if self._memory else [-1] * len(needed)
        if self._memory is None or any(map(int.__gt__, needed, held)):
            self._memory, self._recordings = None, {}  # Freed first, to make room.
            self._memory = Memory(
                executable.allocator, executable.staging, list(map(max, needed, held))
            )
        weights = {(Space.WEIGHT, at): x.whole for at, x in enumerate(self._weights)}
        return Recording(
            executable.pipelines,
            executable.shaders,
            executable.sizing,
            call.room,
            program,
            self._memory,
            {**weights, **resident},
        )
