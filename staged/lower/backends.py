"""What differs between targets: the choice of schedules, the limits, and the emitter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from staged import machine_code
from staged.errors import TargetError
from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.lower.kernel import Kernel
from staged.lower.llvm.emit import emit_module
from staged.lower.loops import Loops, most_iterations
from staged.lower.numerics.formats import HalfSupport
from staged.lower.schedules import blocking, general, gpu_tile, simd_tile
from staged.lower.schedules.evaluation import Machine, Writer
from staged.lower.spirv.emit import emit_shader, group_counts
from staged.lower.spirv.memory import bindings_of
from staged.lower.spirv.module import Module
from staged.program import NativeCode, Shader
from staged.target import CpuTarget, Target, VulkanProfile, VulkanTarget


class Backend(Protocol):
    machine: Machine
    #: The forms that `text` can print, from the earliest to the last.
    forms: tuple[str, ...]

    def panel_width(self, columns: int, dtype: DType) -> int: ...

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


def schedule(backend: Backend, kernel: Kernel, name: str) -> Loops:
    writer = Writer(kernel, backend.machine)
    write = backend.tile if kernel.panel else general.choose(kernel, backend.machine.lanes)
    write(writer)
    return writer.finish(name)


class _Cpu:
    forms: tuple[str, ...] = ("llvm", "assembly")

    def __init__(self, target: CpuTarget) -> None:
        self._target = target
        self.machine = Machine(
            lanes=target.vector_bytes // 4,
            index_dtype=dtypes.INT64,
            half=HalfSupport.ROUNDING if target.converts_float16 else HalfSupport.NONE,
            grain=16384,
            masks=True,
            row_cache=target.l2_bytes // 32,
        )

    def panel_width(self, columns: int, dtype: DType) -> int:
        return blocking.panel_width(self._target, columns, dtype)

    def tile(self, writer: Writer) -> None:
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
    machine = Machine(
        lanes=4, index_dtype=dtypes.INT32, half=HalfSupport.EXACT, grain=1, masks=False, row_cache=0
    )

    def __init__(self, profile: VulkanProfile) -> None:
        self._profile = profile
        self._modules: dict[str, Module] = {}

    def panel_width(self, columns: int, dtype: DType) -> int:
        return gpu_tile.panel_width(columns)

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
