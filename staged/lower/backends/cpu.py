"""Processors with vector registers, through LLVM."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from staged import machine_code
from staged.errors import TargetError
from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.graph import Node
from staged.lower.fusion.attention import BlockRows
from staged.lower.fusion.bindings import Bindings
from staged.lower.kernel import Blocked, Kernel, Panel
from staged.lower.llvm.emit import emit_module
from staged.lower.loops import Loops
from staged.lower.numerics.formats import HalfSupport
from staged.lower.schedules import blocking, general, simd_tile, winograd_tile
from staged.lower.schedules.evaluation import Machine, Schedule
from staged.lower.schedules.launch import write_loops
from staged.program import NativeCode
from staged.target import CpuTarget


class CpuBackend:
    forms: tuple[str, ...] = ("llvm", "assembly")
    bindings = Bindings()

    def __init__(self, target: CpuTarget) -> None:
        self._target = target
        self.machine = Machine(
            lanes=target.vector_bytes // 4,
            index_dtype=dtypes.INT64,
            half=HalfSupport.ROUNDING if target.converts_float16 else HalfSupport.NONE,
            grain=16384,
            is_simd=True,
            row_cache=target.l2_bytes // 32,
        )
        self.direct_speeds: Mapping[DType, float] = {
            dtypes.FLOAT32: 1,
            dtypes.FLOAT16: 1,
            dtypes.BFLOAT16: 1.8 if target.multiplies_bfloat16 else 1,
        }
        self.block_rows: BlockRows = functools.partial(blocking.attention_rows, target)

    def panel(self, node: Node, frozen: bool) -> Panel:
        return blocking.choose_panel(self._target, node, frozen)

    def _choose(self, kernel: Kernel) -> Schedule:
        if kernel.panel is None:
            return general.choose(kernel, self.machine)
        if size := kernel.panel.winograd:
            return lambda writer: winograd_tile.convolution(writer, self._target, size)
        return lambda writer: simd_tile.contraction(writer, self._target)

    def schedule(self, kernel: Kernel | Blocked, name: str) -> Loops:
        function = write_loops(kernel, name, self.machine, self._choose)
        if function.tasks >= 2**31:
            raise TargetError(f"a kernel has {function.tasks:,} tasks, and the limit is 2^31 - 1")
        return function

    def text(self, functions: Sequence[Loops], form: str) -> str:
        text, _ = emit_module(functions)
        return text if form == "llvm" else machine_code.assembly(text, self._target)

    def code(self, functions: Sequence[Loops]) -> NativeCode:
        text, kernels = emit_module(functions)
        return NativeCode(machine_code.object_file(text, self._target), tuple(kernels))
