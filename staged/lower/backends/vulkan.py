"""Vulkan devices, through SPIR-V. All that is generated keeps to the device's profile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from staged.errors import TargetError
from staged.ir import dtypes
from staged.ir.graph import Node
from staged.ir.index import volume
from staged.ir.sizes import Symbol, most, room, substituted, symbols_in, varies
from staged.lower.algorithms.lines import Lines
from staged.lower.fusion.attention import BlockRows
from staged.lower.fusion.bindings import Bindings
from staged.lower.fusion.quantising import Threads
from staged.lower.kernel import Blocked, Kernel, Panel
from staged.lower.legalising.pairs import in_pairs
from staged.lower.legalising.quotients import with_exact_quotients
from staged.lower.legalising.words import in_words
from staged.lower.looped import Launched, Looped
from staged.lower.loops import Loops, most_iterations, most_steps
from staged.lower.numerics.formats import HalfSupport
from staged.lower.schedules.evaluation import Machine, Schedule
from staged.lower.schedules.gpu import choice, quads
from staged.lower.schedules.gpu.attention import Attention
from staged.lower.schedules.gpu.attention_form import weights_of
from staged.lower.schedules.gpu.looping import LoopWriter
from staged.lower.schedules.launch import start_block, write_loops
from staged.lower.spirv.emit import ShaderWriter
from staged.lower.spirv.sharing import families
from staged.lower.values import VectorFloats
from staged.ops import contractions
from staged.targets.dots import ByteDot
from staged.targets.program import ALIGNMENT, Shader
from staged.targets.vulkan_profile import FEATURES, Style, VulkanProfile

#: Picks the name of the best tile, given a function that builds each. The default comes first.
Tuner: TypeAlias = Callable[[Kernel, Mapping[str, Callable[[], Shader]]], str]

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


def _is_product(kernel: Launched) -> bool:
    return isinstance(kernel, Kernel) and kernel.panel is not None


class VulkanBackend:
    """The backend for a Vulkan device. It refuses a kernel that exceeds the profile's limits."""

    forms: tuple[str, ...] = ("spirv",)
    threads: Threads | None = None
    lines = Lines()

    streams = joins = aliases = False

    def __init__(self, profile: VulkanProfile, tuner: Tuner | None = None) -> None:
        self._profile, self._tuner = profile, tuner
        self.direct_speeds: Mapping[str, float] = {}
        self.block_rows: BlockRows = functools.partial(choice.attention_rows, profile)
        self.most_turns: Callable[[Looped], int] | None = self._most_turns
        self.bindings = Bindings(profile.bindings, profile.binding_bytes // ALIGNMENT * ALIGNMENT)
        self._writers: dict[str, ShaderWriter] = {}
        self._may_share: set[str] = set()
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
            self._checked(one_turn := self._loops(looped, "one_turn"))
        except TargetError:
            return 0
        turns = _STEPS_IN_A_LAUNCH // most_steps(one_turn.body)
        if (limit := self._profile.loop_iterations) is not None:
            turns = min(turns, limit // most_iterations(one_turn.body))
        return turns

    def schedule(self, kernel: Launched, name: str) -> Loops:
        self._check_counts(kernel)
        function, self._work[name] = self._loops(kernel, name), room(kernel.work)
        writer = self._writers[name] = self._checked(function)
        is_whole = len(writer.bindings) == len(function.buffers)
        if self._profile.style is Style.SOFTWARE and is_whole and _is_product(kernel):
            self._may_share.add(name)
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
        storable = [1] * profile.storage_8bit + [2] * profile.storage_16bit
        gathers = profile.int64 and profile.style is Style.SOFTWARE
        function = in_words(with_exact_quotients(function), storable, gathers)
        return function if profile.int64 else in_pairs(function)

    def _best_tile(self, kernel: Kernel) -> Schedule:
        tiles = {repr(tile): tile for tile in choice.tiles(kernel, self._profile)}
        if self._tuner is None or len(tiles) == 1 or any(symbols_in(kernel)):
            return next(iter(tiles.values()))

        def build(tile: Schedule) -> Shader:
            return self._checked(self._loops(kernel, "candidate", tile)).shader()

        builds = {name: functools.partial(build, tile) for name, tile in tiles.items()}
        return tiles[self._tuner(kernel, builds)]

    def _check_counts(self, kernel: Launched) -> None:
        """Shaders index with int32, also into tensors that are fused away and never stored."""
        for stage in _stages(kernel):
            counts = [*(buffer.size for buffer in stage.buffers), volume(stage.axes + stage.inner)]
            counts += [volume(expr.bound) for expr in stage.exprs]
            ends = (expr.index.high for expr in stage.exprs if expr.index)
            counts += [1 + end for end in ends if not varies(end)]
            self._within("elements in one tensor", max(map(most, counts)), 2**31 - 1)

    def _checked(self, function: Loops) -> ShaderWriter:
        profile = self._profile
        self._within("bytes of shared memory", function.shared_bytes, profile.shared_bytes)
        if profile.loop_iterations is not None:
            iterations = most_iterations(function.body)
            self._within("loop iterations in one invocation", iterations, profile.loop_iterations)
        sizes = (memory.size * memory.dtype.itemsize for memory in function.buffers)
        bindings = sum(map(self.bindings.parts, sizes))
        what = f"bindings of up to {profile.binding_bytes:,} bytes in one kernel"
        self._within(what, bindings, profile.bindings)
        writer = ShaderWriter(function, profile)
        self._within(
            "workgroups along an axis", max(map(most, writer.groups)), profile.workgroup_count
        )
        if "Float64" in writer.module.capabilities and not profile.float64:
            raise TargetError(
                f"float64 needs the Vulkan feature {FEATURES['float64']}, "
                f"which {profile.name} lacks",
                "Use float32 arrays, or precision='float32', or target='cpu'.",
            )
        return writer

    def _within(self, what: str, needed: int, limit: int) -> None:
        if needed > limit:
            raise TargetError(
                f"this needs {needed:,} {what}, and {self._profile.name} allows {limit:,}",
                "Use smaller arrays, or target='cpu'.",
            )

    def text(self, functions: Sequence[Loops], form: str) -> str:
        texts = (
            f"; {', '.join(members)}\n{writer.module.text()}"
            for writer, members in self._modules(functions)
        )
        return "\n\n".join(texts)

    def code(self, functions: Sequence[Loops]) -> tuple[Shader, ...]:
        found = {}
        for writer, members in self._modules(functions):
            shader = writer.shader()
            for name, values in members.items():
                groups, sizes = substituted((shader.groups, shader.sizes), values)
                bindings = self._writers[name].bindings
                found[name] = replace(shader, groups=groups, sizes=sizes, bindings=bindings)
        return tuple(
            replace(found[x.name], work=self._work[x.name], steps=most_steps(x.body))
            for x in functions
        )

    def _modules(
        self, functions: Sequence[Loops]
    ) -> Iterator[tuple[ShaderWriter, Mapping[str, Mapping[Symbol, int]]]]:
        """Each distinct shader, and the kernels that it serves, with the numbers that they pass."""
        sharing = list(families([f for f in functions if f.name in self._may_share]))
        family_of = {name: family for family in sharing for name in family.members}
        for name in (function.name for function in functions):
            if (family := family_of.get(name)) is None:
                yield self._writers[name], {name: {}}
            elif name == next(iter(family.members)):
                yield ShaderWriter(family.template, self._profile), family.members
