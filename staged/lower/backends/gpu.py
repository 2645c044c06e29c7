"""What the backends for GPUs share: their schedules, and the limits of a device's profile."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from staged.errors import TargetError
from staged.ir import dtypes
from staged.ir.graph import Node
from staged.ir.index import volume
from staged.ir.sizes import most, room, varies
from staged.lower.algorithms.lines import Lines
from staged.lower.fusion.attention import BlockRows
from staged.lower.fusion.bindings import Bindings
from staged.lower.fusion.quantising import Threads
from staged.lower.kernel import Blocked, Kernel, Panel
from staged.lower.legalising.pairs import in_pairs
from staged.lower.legalising.quotients import with_exact_quotients
from staged.lower.looped import Launched, Looped
from staged.lower.loops import Loops, most_iterations, most_steps
from staged.lower.numerics.formats import HalfSupport
from staged.lower.schedules.evaluation import Machine, Schedule
from staged.lower.schedules.gpu import choice, quads
from staged.lower.schedules.gpu.attention import Attention
from staged.lower.schedules.gpu.attention_form import weights_of
from staged.lower.schedules.gpu.looping import LoopWriter
from staged.lower.schedules.launch import start_block, write_loops
from staged.lower.values import VectorFloats
from staged.ops import contractions
from staged.targets.dots import ByteDot
from staged.targets.gpu_profile import GpuProfile
from staged.targets.program import ALIGNMENT

#: Of one invocation. An estimate of what stays well within a watchdog's patience.
_STEPS_IN_A_LAUNCH = 2**22
_MACHINE = Machine(
    lanes=quads.LANES,
    index_dtype=dtypes.INT32,
    half=HalfSupport.WIDENING,
    grain=1,
    is_simd=False,
    row_cache=0,
    floats=VectorFloats.FLUSHING,
)


def _stages(kernel: Launched) -> Sequence[Kernel]:
    return [kernel] if isinstance(kernel, Kernel) else kernel.stages


class GpuBackend(abc.ABC):
    """A backend less its emitter. It refuses a kernel that exceeds the profile's limits."""

    threads: Threads | None = None
    lines = Lines()

    streams = joins = aliases = False

    def __init__(self, profile: GpuProfile) -> None:
        self._profile = profile
        self.direct_speeds: Mapping[str, float] = {}
        self.block_rows: BlockRows = functools.partial(choice.attention_rows, profile)
        self.most_turns: Callable[[Looped], int] | None = self._most_turns
        self.bindings = Bindings(profile.bindings, profile.binding_bytes // ALIGNMENT * ALIGNMENT)
        #: Each function's operations, by its name.
        self._work: dict[str, int] = {}

    def panel(self, node: Node, frozen: bool) -> Panel:
        return Panel(quads.panel_width(contractions.extents(node)[2]))

    def byte_dot(self, bits: int) -> ByteDot:
        return ByteDot.PACKED if self._profile.integer_dot_product else ByteDot.PLAIN

    def runs_attention(self, blocked: Blocked) -> bool:
        return weights_of(blocked) is not None

    def depth_parts(self, kernel: Kernel) -> int:
        return choice.depth_parts(self._profile, kernel)

    def _most_turns(self, looped: Looped) -> int:
        try:
            self._emit(one_turn := self._loops(looped, "one_turn"))
        except TargetError:
            return 0
        turns = _STEPS_IN_A_LAUNCH // most_steps(one_turn.body)
        if (limit := self._profile.loop_iterations) is not None:
            turns = min(turns, limit // most_iterations(one_turn.body))
        return turns

    def schedule(self, kernel: Launched, name: str) -> Loops:
        self._check_counts(kernel)
        function, self._work[name] = self._loops(kernel, name), room(kernel.work)
        self._emit(function)
        return function

    def _loops(self, kernel: Launched, name: str, tile: Schedule | None = None) -> Loops:
        profile, stages = self._profile, _stages(kernel)
        loads = [expr for stage in stages for expr in stage.exprs if expr.op == "load"]
        # Only 16-bit loads use vectors at odd lengths. Others stay scalar, and so coalesce.
        machine = replace(_MACHINE, is_ragged=any(expr.dtype.itemsize == 2 for expr in loads))
        if profile.float16_controls:
            machine = replace(machine, half=HalfSupport.ROUNDING)

        def choose(stage: Kernel) -> Schedule:
            if stage.panel:
                return tile or self._best_tile(stage)
            return choice.choose(stage, machine, profile)

        if isinstance(kernel, Blocked):
            both = choice.attention_tile(kernel, profile)
            writer = start_block(kernel, machine, both.workgroup)
            Attention(writer, kernel, both).write()
            function = writer.builder.finish(name, writer.buffers[: kernel.shared])
        elif isinstance(kernel, Looped):
            stage = functools.partial(choice.loop_stage, machine=machine, profile=profile)
            workgroup = choice.loop_workgroup(kernel, profile)
            function = LoopWriter(kernel, machine, stage, workgroup).write(name)
        else:
            function = write_loops(kernel, name, machine, choose)
        function = function if profile.exact_quotients else with_exact_quotients(function)
        function = self._legalised(function)
        function = function if profile.int64 else in_pairs(function)
        self._check_limits(function)
        return function

    def _best_tile(self, kernel: Kernel) -> Schedule:
        return choice.tiles(kernel, self._profile)[0]

    def _legalised(self, function: Loops) -> Loops:
        """The function, rewritten for what only this emitter lacks."""
        return function

    @abc.abstractmethod
    def _emit(self, function: Loops) -> object:
        """Writes the function's code, and keeps it by name. It may raise a `TargetError`."""

    def _check_counts(self, kernel: Launched) -> None:
        """Kernels index with int32, also into tensors that are fused away and never stored."""
        for stage in _stages(kernel):
            counts = [*(buffer.size for buffer in stage.buffers), volume(stage.axes + stage.inner)]
            counts += [volume(expr.bound) for expr in stage.exprs]
            ends = (expr.index.high for expr in stage.exprs if expr.index)
            counts += [1 + end for end in ends if not varies(end)]
            self._within("elements in one tensor", max(map(most, counts)), 2**31 - 1)

    def _check_limits(self, function: Loops) -> None:
        profile = self._profile
        self._within("bytes of shared memory", function.shared_bytes, profile.shared_bytes)
        if profile.loop_iterations is not None:
            iterations = most_iterations(function.body)
            self._within("loop iterations in one invocation", iterations, profile.loop_iterations)
        sizes = (memory.size * memory.dtype.itemsize for memory in function.buffers)
        bindings = sum(map(self.bindings.parts, sizes))
        what = f"bindings of up to {profile.binding_bytes:,} bytes in one kernel"
        self._within(what, bindings, profile.bindings)

    def _check_float64(self, feature: str) -> None:
        if not self._profile.float64:
            raise TargetError(
                f"float64 needs the {feature}, which {self._profile.name} lacks",
                "Use float32 arrays, or precision='float32', or target='cpu'.",
            )

    def _within(self, what: str, needed: int, limit: int) -> None:
        if needed > limit:
            raise TargetError(
                f"this needs {needed:,} {what}, and {self._profile.name} allows {limit:,}",
                "Use smaller arrays, or target='cpu'.",
            )
