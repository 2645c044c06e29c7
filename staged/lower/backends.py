"""What differs between targets: the choice of schedules, the limits, and the emitter."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Protocol

from staged import machine_code
from staged.errors import TargetError
from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.graph import Node
from staged.ir.index import unravel
from staged.lower.builder import Builder
from staged.lower.fusion.attention import BlockRows
from staged.lower.kernel import Blocked, Kernel, Panel
from staged.lower.llvm.emit import emit_module
from staged.lower.loops import Loops, Memory, most_iterations
from staged.lower.numerics.formats import HalfSupport
from staged.lower.schedules import blocking, general, gpu_tile, simd_tile, winograd_tile
from staged.lower.schedules.evaluation import Machine, Writer, memories
from staged.lower.spirv.emit import emit_shader, group_counts
from staged.lower.spirv.memory import bindings_of
from staged.lower.spirv.module import Module
from staged.ops import contractions
from staged.program import NativeCode, Shader
from staged.target import CpuTarget, Target, VulkanProfile, VulkanTarget


class Backend(Protocol):
    machine: Machine
    #: The forms that `text` can print, from the earliest to the last.
    forms: tuple[str, ...]
    #: For each dtype that may use Winograd's algorithm, the relative speed of doing without.
    direct_speeds: Mapping[DType, float]
    #: How many rows of attention a task takes. None where its kernels stay apart.
    block_rows: BlockRows | None

    def panel(self, node: Node, frozen: bool) -> Panel: ...

    def tile(self, writer: Writer) -> None: ...

    def check(self, function: Loops) -> None:
        """Raises a `TargetError` for what the target cannot run."""

    def text(self, functions: Sequence[Loops], form: str) -> str: ...

    def code(self, functions: Sequence[Loops]) -> NativeCode | tuple[Shader, ...]: ...


def backend_for(target: Target) -> Backend:
    if isinstance(target, CpuTarget):
        return _Cpu(target)
    assert isinstance(target, VulkanTarget)
    return _Vulkan(target.profile or VulkanProfile())


def schedule(backend: Backend, kernel: Kernel | Blocked, name: str) -> Loops:
    machine, builder = backend.machine, Builder(backend.machine.index_dtype)

    def write(stage: Kernel, buffers: list[Memory]) -> None:
        steps = backend.tile if stage.panel else general.choose(stage, machine)
        steps(Writer(stage, machine, builder, buffers))

    if isinstance(kernel, Kernel):
        write(kernel, buffers := memories([kernel], machine))
        return builder.finish(name, buffers)
    buffers = memories(kernel.stages, machine)
    buffers[kernel.shared :] = [builder.scratch(m.dtype, m.size) for m in buffers[kernel.shared :]]
    grid = kernel.batch.size, kernel.blocks
    batch, block = unravel(builder.tasks(grid[0] * grid[1]), grid)
    builder.bind(kernel.batch, batch)
    builder.bind(kernel.start, (block * kernel.height).clamp(0, kernel.start.size - 1))
    for stage in kernel.stages:
        with builder.tasks_in_turn():
            write(stage, buffers)
    return builder.finish(name, buffers[: kernel.shared])


class _Cpu:
    forms: tuple[str, ...] = ("llvm", "assembly")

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
        self.block_rows: BlockRows | None = functools.partial(blocking.attention_rows, target)

    def panel(self, node: Node, frozen: bool) -> Panel:
        return blocking.choose_panel(self._target, node, frozen)

    def tile(self, writer: Writer) -> None:
        if writer.kernel.panel and writer.kernel.panel.winograd:
            winograd_tile.convolution(writer, self._target, writer.kernel.panel.winograd)
        else:
            simd_tile.contraction(writer, self._target)

    def check(self, function: Loops) -> None:
        if function.tasks >= 2**31:
            raise TargetError(f"a kernel has {function.tasks:,} tasks, and the limit is 2^31 - 1")

    def text(self, functions: Sequence[Loops], form: str) -> str:
        text, _ = emit_module(functions)
        return text if form == "llvm" else machine_code.assembly(text, self._target)

    def code(self, functions: Sequence[Loops]) -> NativeCode:
        text, kernels = emit_module(functions)
        return NativeCode(machine_code.object_file(text, self._target), tuple(kernels))


class _Vulkan:
    forms: tuple[str, ...] = ("spirv",)
    block_rows: BlockRows | None = None
    machine = Machine(
        lanes=4,
        index_dtype=dtypes.INT32,
        half=HalfSupport.EXACT,
        grain=1,
        is_simd=False,
        row_cache=0,
    )

    def __init__(self, profile: VulkanProfile) -> None:
        self._profile = profile
        self.direct_speeds: Mapping[DType, float] = {}
        self._modules: dict[str, Module] = {}

    def panel(self, node: Node, frozen: bool) -> Panel:
        return Panel(gpu_tile.panel_width(contractions.extents(node)[2]))

    def tile(self, writer: Writer) -> None:
        gpu_tile.contraction(writer)

    def _module(self, function: Loops) -> Module:
        if function.name not in self._modules:
            self._modules[function.name] = emit_shader(function, self._profile)
        return self._modules[function.name]

    def check(self, function: Loops) -> None:
        profile = self._profile
        largest = max(memory.size for memory in function.buffers)
        limits = {
            "elements in one tensor": (largest, 2**31 - 1),
            "bindings in one kernel": (
                len(bindings_of(function, profile.binding_bytes)),
                profile.bindings,
            ),
            "loop iterations in one invocation": (
                most_iterations(function.body),
                profile.loop_iterations,
            ),
        }
        for what, (needed, limit) in limits.items():
            if limit is not None and needed > limit:
                raise TargetError(
                    f"this needs {needed:,} {what}, and {profile.name} allows {limit:,}",
                    "Use smaller arrays, or target='cpu'.",
                )
        if missing := sorted(self._module(function).features - profile.features):
            raise TargetError(
                f"this needs the Vulkan feature {' and '.join(missing)}, "
                f"which {profile.name} lacks",
                "Use 32-bit dtypes, or target='cpu'.",
            )

    def text(self, functions: Sequence[Loops], form: str) -> str:
        return "\n\n".join(f"; {f.name}\n{self._module(f).text()}" for f in functions)

    def code(self, functions: Sequence[Loops]) -> tuple[Shader, ...]:
        return tuple(
            Shader(
                self._module(f).binary(),
                group_counts(f.tasks),
                bindings_of(f, self._profile.binding_bytes),
            )
            for f in functions
        )
