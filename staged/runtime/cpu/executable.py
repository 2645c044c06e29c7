"""A program linked into this process. One call to it is one native call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from staged import host
from staged.errors import TargetError
from staged.ir.dtypes import NDArray
from staged.ir.index import ceil_div
from staged.program import ALIGNMENT, NativeCode, Place, Program, Space
from staged.runtime import Runner
from staged.runtime.cpu import pool
from staged.runtime.cpu.jit import Library
from staged.runtime.cpu.memory import aligned_bytes
from staged.target import CpuTarget


class CpuExecutable:
    memory: Hashable = "host"

    def __init__(self, program: Program, code: NativeCode, target: CpuTarget) -> None:
        _check_runs_here(target)
        self.program = program
        self.threads = target.threads if any(kernel.tasks > 1 for kernel in code.kernels) else 1
        scratch = max((kernel.scratch_bytes for kernel in code.kernels), default=0)
        self.scratch_stride = ceil_div(scratch, ALIGNMENT) * ALIGNMENT
        self._library = Library(code.object_file, [kernel.symbol for kernel in code.kernels])

        # The table of base addresses holds the arguments, the results, the weights and the arena.
        results = len(program.arguments)
        weights = results + len(program.results)
        first = {Space.ARGUMENT: 0, Space.RESULT: results, Space.WEIGHT: weights}

        def base_and_offset(place: Place) -> tuple[int, int]:
            if place.space is Space.ARENA:
                return weights + len(program.weights), place.at
            return first[place.space] + place.at, 0

        self._places = [
            np.array(list(map(base_and_offset, launch.buffers)), np.uint64)
            for launch in program.launches
        ]
        kernels = [code.kernels[launch.kernel] for launch in program.launches]
        self.launches = np.array(
            [
                (self._library.address(kernel.symbol), kernel.tasks, places.ctypes.data)
                for kernel, places in zip(kernels, self._places, strict=True)
            ],
            np.uint64,
        )
        self._idle: list[_Workspace] = []

    def upload(self, weight: NDArray) -> NDArray:
        resident = aligned_bytes(weight.nbytes).view(weight.dtype).reshape(weight.shape)
        resident[...] = weight
        return resident

    def bind(self, weights: Sequence[NDArray]) -> Runner:
        addresses = np.array([weight.ctypes.data for weight in weights], np.uint64)

        def run(arguments: Sequence[NDArray], _keep_alive: object = weights) -> list[NDArray]:
            results = [np.empty(type.shape, type.dtype) for type in self.program.results]
            try:
                workspace = self._idle.pop()
            except IndexError:
                workspace = _Workspace(self)
            count = len(arguments) + len(results)
            workspace.bases[:count] = [array.ctypes.data for array in (*arguments, *results)]
            workspace.bases[count:-1] = addresses
            pool.run(workspace.address, self.threads)
            self._idle.append(workspace)
            return results

        return run


class _Workspace:
    """What one call in progress needs for itself: the arena, scratch, and the %Call of pool.ll."""

    def __init__(self, executable: CpuExecutable) -> None:
        program, launches, stride = (
            executable.program,
            executable.launches,
            executable.scratch_stride,
        )
        self._memory = aligned_bytes(program.arena_bytes + executable.threads * stride)
        count = len(program.arguments) + len(program.results) + len(program.weights)
        self.bases = np.zeros(count + 1, np.uint64)
        self.bases[-1] = arena = self._memory.ctypes.data
        self._call = np.array(
            [
                launches.ctypes.data,
                len(launches),
                self.bases.ctypes.data,
                arena + program.arena_bytes,
                stride,
            ],
            np.uint64,
        )
        self.address = self._call.ctypes.data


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
