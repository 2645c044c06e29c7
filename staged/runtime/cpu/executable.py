"""A program linked into this process. One call to it is one native call."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np

from staged import host, machine_code
from staged.errors import TargetError
from staged.ir.dtypes import NDArray
from staged.ir.index import ceil_div
from staged.linking import packing
from staged.program import ALIGNMENT, Jump, Launch, NativeCode, Place, Program, Space
from staged.runtime import Runner, Stopwatch
from staged.runtime.cpu import pool
from staged.runtime.cpu.jit import Library
from staged.runtime.host_memory import HostMemory, LargeResults, aligned_bytes
from staged.target import CpuTarget


class CpuExecutable(HostMemory):
    is_lost = False

    def __init__(self, program: Program, code: NativeCode, target: CpuTarget) -> None:
        _check_runs_here(target)
        self.program, self.target = program, target
        self.threads = target.threads if any(kernel.tasks > 1 for kernel in code.kernels) else 1
        scratch = max((kernel.scratch_bytes for kernel in code.kernels), default=0)
        self.scratch_stride = ceil_div(scratch, ALIGNMENT) * ALIGNMENT
        tensors = sum(
            type.nbytes for type in (*program.results, *program.donated, *program.weights)
        )
        host.check_memory(tensors + program.arena_bytes + self.threads * scratch, "this call")
        self._library = Library(code.object_file, [kernel.symbol for kernel in code.kernels])

        # The table of base addresses, in the order that `run` fills it. The arena comes last.
        spaces = Space.ARGUMENT, Space.RESULT, Space.DONATED, Space.WEIGHT, Space.ARENA
        counts = map(len, (program.arguments, program.results, program.donated, program.weights))
        first = dict(zip(spaces, itertools.accumulate(counts, initial=0), strict=True))
        self.base_count = first[Space.ARENA] + 1
        self._places: list[NDArray] = []

        def table(*places: Place) -> int:
            rows = [
                (first[p.space], p.at) if p.space is Space.ARENA else (first[p.space] + p.at, 0)
                for p in places
            ]
            self._places.append(np.array(rows, np.uint64))
            return self._places[-1].ctypes.data

        def entry(step: Launch | Jump) -> tuple[int, int, int]:
            if isinstance(step, Jump):
                return 0, step.to, table(step.unless) if step.unless else 0
            kernel = code.kernels[step.kernel]
            return self._library.address(kernel.symbol), kernel.tasks, table(*step.buffers)

        self.launches = np.array(list(map(entry, program.steps)), np.uint64)
        self.result_makers: list[Callable[[], NDArray]] = [
            LargeResults(type)
            if type.nbytes >= LargeResults.SMALLEST
            else functools.partial(np.empty, type.shape, type.dtype)
            for type in program.results
        ]
        self.idle: list[_Workspace] = []

    def bind(self, weights: Sequence[NDArray]) -> Runner:
        return _Runner(self, weights)


class _Runner:
    def __init__(self, executable: CpuExecutable, weights: Sequence[NDArray]) -> None:
        self._executable, self._threads = executable, executable.threads
        #: Whatever owns their memory.
        self._weights: Sequence[NDArray] | Library = weights
        self._results = executable.result_makers
        addresses = [weight.ctypes.data for weight in weights]
        if executable.target.link_params:
            self._weights, addresses = _linked(executable, weights)
        self._addresses = np.array(addresses, np.uint64)

    def _workspace(self) -> _Workspace:
        try:
            workspace = self._executable.idle.pop()
        except IndexError:
            workspace = _Workspace(self._executable)
        if workspace.weights is not self._addresses:
            workspace.bases[-1 - len(self._addresses) : -1] = workspace.weights = self._addresses
        return workspace

    def run(self, arguments: Sequence[NDArray], donated: Sequence[NDArray]) -> list[NDArray]:
        results = [make() for make in self._results]
        workspace = self._workspace()
        pool.run(workspace.address, (*arguments, *results, *donated), self._threads)
        self._executable.idle.append(workspace)
        return results

    def timed(
        self, arguments: Sequence[NDArray], donated: Sequence[NDArray], stopwatch: Stopwatch
    ) -> None:
        steps, workspace = self._executable.program.steps, self._workspace()
        arrays = (*arguments, *(make() for make in self._results), *donated)
        call = workspace.call.copy()
        address, first, size = call.ctypes.data, int(call[0]), self._executable.launches.strides[0]

        def seconds(position: int, count: int) -> float:
            call[0], call[1] = first + position * size, count
            start = time.perf_counter()
            pool.run(address, arrays, self._threads)
            return time.perf_counter() - start

        overhead, position = min(seconds(0, 0) for _ in range(8)), 0
        while position < len(steps):
            step = steps[position]
            if isinstance(step, Launch):
                stopwatch(position, max(seconds(position, 1) - overhead, 1e-9))
            elif step.unless is None or not workspace.memory[step.unless.at :][:4].any():
                position = step.to - 1
            position += 1
        self._executable.idle.append(workspace)


def _linked(executable: CpuExecutable, weights: Sequence[NDArray]) -> tuple[Library, list[int]]:
    """A library with the weights as its read-only data, and their addresses."""
    block = packing.weights_block(executable.program.weights)
    text = packing.reserved_weights(block.nbytes, is_private=False)
    reserved = machine_code.support_code(text, executable.target)
    library = Library(packing.with_weights(reserved, block.filled(weights)), [packing.WEIGHTS])
    return library, [library.address(packing.WEIGHTS) + offset for offset in block.offsets]


class _Workspace:
    """What one call in progress needs for itself: the arena, scratch, and the %Call of pool.ll."""

    def __init__(self, executable: CpuExecutable) -> None:
        program, launches, stride = (
            executable.program,
            executable.launches,
            executable.scratch_stride,
        )
        self.memory = aligned_bytes(program.arena_bytes + executable.threads * stride)
        self.bases = np.zeros(executable.base_count, np.uint64)
        #: The addresses of the weights, as last written into `bases`.
        self.weights: NDArray | None = None
        self.bases[-1] = arena = self.memory.ctypes.data
        self.call = np.array(
            [
                launches.ctypes.data,
                len(launches),
                self.bases.ctypes.data,
                arena + program.arena_bytes,
                stride,
            ],
            np.uint64,
        )
        self.address = self.call.ctypes.data


def _check_runs_here(target: CpuTarget) -> None:
    architecture, _, features = host.processor()
    missing = sorted(set(target.features) - {*features, "neon"})
    if target.architecture != architecture or missing:
        cause = (
            f"lacks {', '.join(missing)}"
            if target.architecture == architecture
            else f"is {architecture}"
        )
        raise TargetError(
            f"code for {target} cannot run here: this processor {cause}",
            "Use target='cpu' to run. This target can still be lowered and printed.",
        )
