"""A program linked into this process. One call to it is one native call."""

from __future__ import annotations

import functools
import math
import operator
import time
from collections.abc import Callable, Sequence

import numpy as np

from staged.errors import TargetError
from staged.ir.dtypes import NDArray
from staged.ir.sizes import evaluator, least, maximum, most
from staged.runtime import Runner, Sizes, Stopwatch
from staged.runtime.cpu import pool
from staged.runtime.cpu.jit import Library
from staged.runtime.cpu.launches import LAUNCH_WORDS, LaunchTable
from staged.runtime.host_memory import HostMemory, LargeResults, aligned_bytes
from staged.support import host
from staged.targets import machine_code
from staged.targets.bases import Bases, in_base_order
from staged.targets.linking import packing
from staged.targets.program import Launch, NativeCode, Program, Space
from staged.targets.target import CpuTarget


class CpuExecutable(HostMemory):
    """A program's kernels in this process, and the table of launches that pool.ll walks."""

    is_lost = False

    def __init__(self, program: Program, code: NativeCode, target: CpuTarget) -> None:
        _check_runs_here(target)
        self.program, self.target = program, target
        is_shared = any(most(kernel.tasks) > 1 for kernel in code.kernels)
        self.threads = target.threads if is_shared else 1
        scratch = maximum(0, *dict.fromkeys(kernel.scratch_bytes for kernel in code.kernels))
        tensors = sum(x.nbytes for x in (*program.results, *program.donated, *program.weights))
        needs = tensors, program.arena_bytes, packing.aligned(scratch)
        host.check_memory(
            least(tensors + program.arena_bytes + self.threads * scratch), "this call"
        )
        self._library = Library(code.object_file, [its.symbol for its in code.kernels], target)
        self.bases, self.table = (
            Bases(program),
            LaunchTable(program, code.kernels, self._library.address),
        )
        dimensions = [size for type in program.results for size in type.shape]
        #: From the symbols to the three `needs`, the results' shapes, and the table's sizes.
        self.evaluate = evaluator(program.symbols, [*needs, *dimensions, *self.table.sizes])
        self.large_results = [LargeResults() for _ in program.results]
        self.idle: list[_Workspace] = []

    def bind(self, weights: Sequence[NDArray]) -> Runner:
        return _Runner(self, weights)


class _Runner:
    """The program on one set of weights. Concurrent calls each take a workspace."""

    def __init__(self, executable: CpuExecutable, weights: Sequence[NDArray]) -> None:
        self._executable, self._threads = executable, executable.threads
        #: Keeps the weights' memory alive: the arrays, or the library that they are linked into.
        self._weights: Sequence[NDArray] | Library = weights
        addresses = [weight.ctypes.data for weight in weights]
        if executable.target.link_params:
            self._weights, addresses = _linked(executable, weights)
        self._addresses = np.array(addresses, np.uint64)
        first = executable.bases.positions.get((Space.WEIGHT, 0), 0)
        self._weight_bases = slice(first, first + len(addresses))

    def _workspace(self, sizes: Sizes) -> _Workspace:
        try:
            workspace = self._executable.idle.pop()
        except IndexError:
            workspace = _Workspace(self._executable)
        if workspace.weights is not self._addresses:
            workspace.bases[self._weight_bases] = workspace.weights = self._addresses
        if workspace.sizes != sizes:
            workspace.resize(self._executable, sizes)
        return workspace

    def run(
        self, arguments: Sequence[NDArray], donated: Sequence[NDArray], sizes: Sizes, kept: int = 0
    ) -> list[NDArray]:
        workspace = self._workspace(sizes)
        results = list(map(operator.call, workspace.result_makers))
        pool.run(workspace.address, in_base_order(arguments, donated, results), self._threads)
        self._executable.idle.append(workspace)
        return results

    def timed(
        self,
        arguments: Sequence[NDArray],
        donated: Sequence[NDArray],
        sizes: Sizes,
        stopwatch: Stopwatch,
    ) -> None:
        steps, workspace = self._executable.program.steps, self._workspace(sizes)
        arrays = in_base_order(arguments, donated, [make() for make in workspace.result_makers])
        call = workspace.call.copy()
        address, first, size = call.ctypes.data, int(call[0]), 8 * LAUNCH_WORDS

        def seconds(position: int, count: int) -> float:
            call[0], call[1] = first + position * size, count
            start = time.perf_counter()
            pool.run(address, arrays, self._threads)
            return time.perf_counter() - start

        def is_raised(position: int) -> bool:
            offset = self._executable.table.flag_offset(workspace.launches, position)
            return bool(workspace.memory[offset:][:4].any())

        overhead, position = min(seconds(0, 0) for _ in range(8)), 0
        while position < len(steps):
            step = steps[position]
            if isinstance(step, Launch):
                stopwatch(position, max(seconds(position, 1) - overhead, 1e-9))
            elif step.unless is None or not is_raised(position):
                position = step.to - 1
            position += 1
        self._executable.idle.append(workspace)


def _linked(executable: CpuExecutable, weights: Sequence[NDArray]) -> tuple[Library, list[int]]:
    """A library with the weights as its read-only data, and their addresses."""
    block = packing.weights_block(executable.program.weights)
    text = packing.reserved_weights(block.nbytes, is_private=False)
    reserved = machine_code.support_code(text, executable.target)
    code = packing.with_weights(reserved, block.filled(weights))
    library = Library(code, [packing.WEIGHTS], executable.target)
    return library, [library.address(packing.WEIGHTS) + offset for offset in block.offsets]


class _Workspace:
    """What one call in progress needs for itself: the arena, scratch, and the %Call of pool.ll."""

    def __init__(self, executable: CpuExecutable) -> None:
        self.launches, self.memory = executable.table.copy(), aligned_bytes(0)
        self.bases = np.zeros(len(executable.bases.positions), np.uint64)
        #: The addresses of the weights, as last written into `bases`.
        self.weights: NDArray | None = None
        #: The sizes that it is ready for.
        self.sizes: Sizes | None = None
        self._checked_bytes: float = host.ALWAYS_FITS
        self.result_makers: list[Callable[[], NDArray]] = []
        steps = len(executable.program.steps)
        fields = self.launches.ctypes.data, steps, self.bases.ctypes.data, 0, 0
        self.call = np.array(fields, np.uint64)
        self.address = self.call.ctypes.data

    def resize(self, executable: CpuExecutable, sizes: Sizes) -> None:
        """Readies it for a call with these sizes. Its memory grows, and never shrinks."""
        self.sizes = None
        tensors, arena_bytes, stride, *values = executable.evaluate(*sizes)
        needed = arena_bytes + executable.threads * stride
        if tensors + needed > self._checked_bytes:  # A check reads files, so not at each call.
            host.check_memory(tensors + needed, "this call")
            self._checked_bytes = min((tensors + needed) * 9 // 8, host.memory_bytes())
        if needed > len(self.memory) or not self.call[3]:
            # Pages that are not touched cost nothing, and a size that creeps up is common.
            self.memory = aligned_bytes(0)
            self.memory = aligned_bytes(needed + needed // 2 * bool(sizes))
            self._arena = self.memory.ctypes.data
            self.bases[executable.bases.positions[Space.ARENA, 0]] = self._arena
        self.call[3], self.call[4] = self._arena + arena_bytes, stride
        self.result_makers, start = [], 0
        for type, large in zip(executable.program.results, executable.large_results, strict=True):
            shape, start = tuple(values[start : start + len(type.shape)]), start + len(type.shape)
            is_large = math.prod(shape) * type.dtype.itemsize >= large.SMALLEST
            self.result_makers.append(
                functools.partial(large if is_large else np.empty, shape, type.dtype)
            )
        executable.table.fill(self.launches, values[start:])
        self.sizes = sizes


def _check_runs_here(target: CpuTarget) -> None:
    architecture, _, features = host.processor()
    if target.system != host.SYSTEM:
        cause = f"this system is {host.SYSTEM}"
    elif target.architecture != architecture:
        cause = f"this processor is {architecture}"
    elif missing := sorted(set(target.features) - set(features)):
        cause = f"this processor lacks {', '.join(missing)}"
    else:
        return
    raise TargetError(
        f"code for {target} cannot run here: {cause}",
        "Use target='cpu' to run. This target can still be lowered, printed and exported.",
    )
