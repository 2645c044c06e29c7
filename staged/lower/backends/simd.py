"""Processors with vector registers, through LLVM."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from staged.errors import TargetError
from staged.ir import dtypes
from staged.ir.graph import Node
from staged.ir.sizes import most
from staged.lower.algorithms.lines import Lines
from staged.lower.few_rows import is_streamed
from staged.lower.fusion.attention import BlockRows
from staged.lower.fusion.bindings import Bindings
from staged.lower.fusion.quantising import Threads
from staged.lower.kernel import Blocked, Kernel, Panel
from staged.lower.legalising import hvx
from staged.lower.llvm.amx import AmxWriter
from staged.lower.llvm.emit import ArmWriter, FunctionWriter, emit_module
from staged.lower.llvm.hexagon import HexagonWriter, vector_routines
from staged.lower.looped import Launched, Looped
from staged.lower.loops import Loops
from staged.lower.numerics.formats import HalfSupport
from staged.lower.schedules import blocking, general, simd_tile, winograd_tile, word_tile
from staged.lower.schedules.evaluation import Machine, Schedule
from staged.lower.schedules.launch import write_loops
from staged.lower.schedules.matrix_tile import matrix_contraction
from staged.lower.schedules.streaming import Streamed, streaming
from staged.lower.values import NeedsScalars, VectorFloats
from staged.targets import machine_code
from staged.targets.dots import ByteDot
from staged.targets.program import NativeCode, NativeKernel
from staged.targets.target import CpuTarget, HexagonTarget, HvxFloats, SimdTarget

_GRAIN = 16384


class SimdBackend:
    """What the CPU and Hexagon share: the tile schedules, and compiling through LLVM."""

    forms: tuple[str, ...] = ("llvm", "assembly")
    bindings, lines = Bindings(), Lines()
    streams = joins = aliases = False
    most_turns: Callable[[Looped], int] | None = None

    def __init__(self, target: SimdTarget) -> None:
        self._target, tasks = target, blocking.TASKS_PER_THREAD * target.threads
        self.threads: Threads | None = Threads(target.l2_bytes, tasks)
        self.direct_speeds: Mapping[str, float] = {}
        self.block_rows: BlockRows = functools.partial(blocking.attention_rows, target)

    def panel(self, node: Node, frozen: bool) -> Panel | None:
        if self.streams and is_streamed(node, frozen):
            return None
        return blocking.choose_panel(self._target, node, frozen)

    def byte_dot(self, bits: int) -> ByteDot:
        return self._target.byte_dot(bits)

    def _choose(self, machine: Machine, kernel: Kernel) -> Schedule:
        if kernel.panel is None:
            if self.streams and (product := Streamed.of(kernel, machine.lanes)):
                return functools.partial(
                    streaming, product=product, registers=self._target.registers
                )
            return general.choose(kernel, machine)
        if size := kernel.panel.winograd:
            return functools.partial(winograd_tile.convolution, target=self._target, image=size)
        if kernel.panel.matrices:
            return functools.partial(matrix_contraction, target=self._target)
        tile = word_tile if kernel.codes else simd_tile
        return functools.partial(tile.contraction, target=self._target)

    def _write(self, kernel: Launched, name: str, machine: Machine) -> Loops:
        assert not isinstance(kernel, Looped)
        function = write_loops(kernel, name, machine, functools.partial(self._choose, machine))
        # The bound on a count that varies may be loose, but no task is without a result.
        largest = max(most(buffer.size) for buffer in function.buffers if buffer.written)
        if (tasks := min(most(function.tasks), largest)) >= 2**31:
            raise TargetError(f"a kernel has {tasks:,} tasks, and the limit is 2^31 - 1")
        return function

    def module(
        self, functions: Sequence[Loops], is_private: bool = False
    ) -> tuple[str, list[NativeKernel]]:
        writer: type[FunctionWriter] = AmxWriter if self._target.has_matrices else FunctionWriter
        writer = ArmWriter if self._target.architecture == "aarch64" else writer
        return emit_module([writer(function, is_private) for function in functions])

    def runs_attention(self, blocked: Blocked) -> bool:
        return True

    def depth_parts(self, kernel: Kernel) -> int:
        return 1

    def text(self, functions: Sequence[Loops], form: str) -> str:
        text, _ = self.module(functions)
        return text if form == "llvm" else machine_code.assembly(text, self._target)

    def code(self, functions: Sequence[Loops]) -> NativeCode:
        text, kernels = self.module(functions)
        return NativeCode(machine_code.object_file(text, self._target), tuple(kernels))


class CpuBackend(SimdBackend):
    """The backend for x86-64 and AArch64."""

    streams = joins = aliases = True
    lines = Lines(sorted=8192, transformed=2048)

    def __init__(self, target: CpuTarget) -> None:
        super().__init__(target)
        self._machine = Machine(
            lanes=target.lanes(dtypes.FLOAT32),
            index_dtype=dtypes.INT64,
            half=HalfSupport.ROUNDING if target.converts_float16 else HalfSupport.NONE,
            grain=_GRAIN,
            enough_tasks=blocking.TASKS_PER_THREAD * target.threads,
            is_simd=True,
            masks=True,
            has_fma=target.has_fma,
            row_cache=target.l2_bytes // 32,
        )
        with_pairs = 6 if target.has_matrices else 1.8 if target.pair_dot("bfloat16") else 1
        self.direct_speeds = {"float32": 1, "float16": 1, "bfloat16": with_pairs}

    def schedule(self, kernel: Launched, name: str) -> Loops:
        return self._write(kernel, name, self._machine)


class HexagonBackend(SimdBackend):
    """The backend for Qualcomm's DSP, with or without its HVX vectors."""

    def __init__(self, target: HexagonTarget) -> None:
        super().__init__(target)
        self._has_hvx, self._is_scalarised = bool(target.hvx), target.floats is HvxFloats.SCALARISED
        floats = VectorFloats.APPROXIMATE if target.hvx == "qfloat" else VectorFloats.EXACT
        self._machine = Machine(
            lanes=1,
            index_dtype=dtypes.INT32,
            half=HalfSupport.NONE,
            grain=_GRAIN,
            enough_tasks=blocking.TASKS_PER_THREAD * target.threads,
            is_simd=False,
            row_cache=target.l2_bytes // 32,
            floats=VectorFloats.NONE if target.floats is HvxFloats.SCALAR else floats,
            keeps_subnormals=True,
        )

    def schedule(self, kernel: Launched, name: str) -> Loops:
        """Uses vectors if HVX can do the whole kernel, and otherwise only in a product's tile."""
        buffers = (kernel if isinstance(kernel, Kernel) else kernel.stages[0]).buffers
        if (largest := max(most(b.size) * b.dtype.itemsize for b in buffers)) >= 2**31:
            raise TargetError(f"a tensor has {largest:,} bytes, and Hexagon's limit is 2^31 - 1")
        if not self._has_hvx:
            return self._write(kernel, name, self._machine)
        with contextlib.suppress(NeedsScalars):
            function = self._write(kernel, name, replace(self._machine, lanes=hvx.LANES))
            return hvx.in_hvx(function, self._machine.floats)
        return hvx.in_hvx(self._write(kernel, name, self._machine), self._machine.floats)

    def module(
        self, functions: Sequence[Loops], is_private: bool = False
    ) -> tuple[str, list[NativeKernel]]:
        text, kernels = emit_module([HexagonWriter(function, is_private) for function in functions])
        return text + (vector_routines(self._is_scalarised) if "@hvx_" in text else ""), kernels
