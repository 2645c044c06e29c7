"""A program on a Vulkan device. Unless its data decides a jump, a call is one submission."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence

from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType
from staged.runtime import Runner, Sizes, Stopwatch
from staged.runtime.vulkan.memory import Buffer
from staged.runtime.vulkan.pipelines import create_pipelines
from staged.runtime.vulkan.recording import Memory, Recording, side_by_side
from staged.runtime.vulkan.sizing import Call, Sizing
from staged.runtime.vulkan.system import open_device
from staged.runtime.vulkan.transfers import read_buffer, write_buffer
from staged.targets.program import Program, Shader
from staged.targets.target import VulkanTarget

_MOST_ROOMS = 64


class VulkanExecutable:
    """A program's shaders as pipelines on an open device, and that device's memory."""

    reads_arrays = False

    def __init__(self, program: Program, shaders: Sequence[Shader], target: VulkanTarget) -> None:
        self.program, self.allocator = program, open_device(target.device)
        self.device = self.allocator.device
        self.staging = target.staging or not self.device.physical.shares_memory
        self.memory: Hashable = self.device, self.staging
        self.pipelines = create_pipelines(self.device, shaders)
        self.sizing = Sizing(program, shaders)

    @property
    def is_lost(self) -> bool:
        return self.device.is_lost

    def allocate(self, types: Sequence[TensorType]) -> list[Buffer]:
        return [self.allocator.buffer(type.nbytes, mapped=not self.staging) for type in types]

    def write(self, buffer: Buffer, array: NDArray) -> None:
        write_buffer(self.allocator, buffer, array)

    def download(self, buffer: Buffer, type: TensorType) -> NDArray:
        return read_buffer(self.allocator, buffer, type)

    def room_for(self, sizes: Sizes) -> Sizes:
        return self.sizing.call(sizes).room

    def bind(self, weights: Sequence[Buffer]) -> Runner:
        return _Runner(self, weights)


class _Runner:
    """The program on one set of weights. Calls take turns, as they share its arena."""

    def __init__(self, executable: VulkanExecutable, weights: Sequence[Buffer]) -> None:
        self._executable, self._weights, self._turn = executable, weights, threading.Lock()
        self._memory: Memory | None = None
        self._donated: Sequence[Buffer] = ()
        self._recordings: dict[Hashable, Recording] = {}
        #: The last call's sizes, and what `_prepared` made of them.
        self._latest: tuple[Sizes, Recording, list[NDArray]] | None = None

    def run(
        self, arguments: Sequence[NDArray], donated: Sequence[Buffer], sizes: Sizes
    ) -> list[NDArray]:
        self._executable.device.check_usable()
        with self._turn:
            recording, results = self._prepared(donated, sizes)
            recording.run(arguments)
            return [view.copy() for view in results]

    def timed(
        self,
        arguments: Sequence[NDArray],
        donated: Sequence[Buffer],
        sizes: Sizes,
        stopwatch: Stopwatch,
    ) -> None:
        self._executable.device.check_usable()
        with self._turn:
            self._prepared(donated, sizes)[0].timed(arguments, stopwatch)

    def _prepared(self, donated: Sequence[Buffer], sizes: Sizes) -> tuple[Recording, list[NDArray]]:
        """The commands for a call, with its sizes written, and views of its results."""
        # A loop that feeds its results back donates the same buffers every time.
        if donated != self._donated:
            self._latest, self._recordings, self._donated = None, {}, donated
        if self._latest is None or self._latest[0] != sizes:
            self._latest, call = None, self._executable.sizing.call(sizes)
            recording = self._recordings.pop(call[:2], None) or self._recording(call)
            self._recordings = dict([*self._recordings.items()][1 - _MOST_ROOMS :])
            self._recordings[call[:2]], memory = recording, recording.memory
            if call.words.size:
                memory.sizes.write(0, call.words)
                memory.sizes.flush()
            views = list(map(memory.results.on_host.view, recording.results.offsets, call.results))
            self._latest = sizes, recording, views
        return self._latest[1:]

    def _recording(self, call: Call) -> Recording:
        executable = self._executable
        program = executable.sizing.laid_out(call)
        needed = [
            *(side_by_side(its).nbytes for its in (program.arguments, program.results)),
            program.arena_bytes,
            executable.sizing.nbytes,
        ]
        held = self._memory.nbytes if self._memory else [-1] * len(needed)
        if self._memory is None or any(map(int.__gt__, needed, held)):
            self._memory, self._recordings = None, {}  # Freed first, to make room.
            self._memory = Memory(
                executable.allocator, executable.staging, list(map(max, needed, held))
            )
        return Recording(
            executable.pipelines,
            executable.sizing,
            program,
            self._memory,
            self._weights,
            self._donated,
        )
