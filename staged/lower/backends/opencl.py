"""OpenCL devices, through OpenCL C 1.2."""

from __future__ import annotations

from collections.abc import Sequence

from staged.ir.sizes import ceil_div
from staged.lower.backends.gpu import GpuBackend
from staged.lower.loops import Loops, most_steps
from staged.lower.opencl.emit import KernelWriter, source
from staged.targets.gpu_profile import GpuProfile, Style
from staged.targets.program import SourceCode, SourceKernel


class OpenClBackend(GpuBackend):
    """The backend for an OpenCL device."""

    forms: tuple[str, ...] = ("opencl",)

    def __init__(self, profile: GpuProfile) -> None:
        super().__init__(profile)
        self._writers: dict[str, KernelWriter] = {}
        # A processor under a GPU's profile. PoCL 3.1 can crash on a whole loop with barriers.
        if profile.subgroup_size == 1 and profile.style is not Style.SOFTWARE:
            self.most_turns = None

    def _emit(self, function: Loops) -> None:
        writer = self._writers[function.name] = KernelWriter(function, self._profile)
        if writer.has_float64:
            self._check_float64("OpenCL extension cl_khr_fp64")

    def text(self, functions: Sequence[Loops], form: str = "opencl") -> str:
        return source([self._writers[function.name] for function in functions])

    def code(self, functions: Sequence[Loops]) -> SourceCode:
        return SourceCode(self.text(functions), tuple(map(self._record, functions)))

    def _record(self, function: Loops) -> SourceKernel:
        writer, is_team = self._writers[function.name], bool(function.workgroup)
        groups = function.tasks if is_team else ceil_div(function.tasks, writer.workgroup)
        cost = self._work[function.name], most_steps(function.body)
        return SourceKernel(
            function.name, writer.workgroup, is_team, (groups, 1, 1), writer.sizes, *cost
        )
