"""Vulkan devices, through SPIR-V. All that is generated keeps to the device's profile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from staged.ir.sizes import Symbol, most, substituted, symbols_in
from staged.lower.backends.gpu import GpuBackend
from staged.lower.kernel import Kernel
from staged.lower.legalising.words import in_words
from staged.lower.looped import Launched
from staged.lower.loops import Loops, most_steps
from staged.lower.schedules.evaluation import Schedule
from staged.lower.schedules.gpu import choice
from staged.lower.spirv.emit import ShaderWriter
from staged.lower.spirv.sharing import families
from staged.targets.gpu_profile import FEATURES, GpuProfile, Style
from staged.targets.program import Shader

#: Picks the name of the best tile, given a function that builds each. The default comes first.
Tuner: TypeAlias = Callable[[Kernel, Mapping[str, Callable[[], Shader]]], str]


def _is_product(kernel: Launched) -> bool:
    return isinstance(kernel, Kernel) and kernel.panel is not None


class VulkanBackend(GpuBackend):
    """The backend for a Vulkan device."""

    forms: tuple[str, ...] = ("spirv",)

    def __init__(self, profile: GpuProfile, tuner: Tuner | None = None) -> None:
        super().__init__(profile)
        self._tuner = tuner
        self._writers: dict[str, ShaderWriter] = {}
        self._may_share: set[str] = set()

    def schedule(self, kernel: Launched, name: str) -> Loops:
        function = super().schedule(kernel, name)
        is_whole = len(self._writers[name].bindings) == len(function.buffers)
        if self._profile.style is Style.SOFTWARE and is_whole and _is_product(kernel):
            self._may_share.add(name)
        return function

    def _legalised(self, function: Loops) -> Loops:
        profile = self._profile
        storable = [1] * profile.storage_8bit + [2] * profile.storage_16bit
        return in_words(function, storable, profile.int64 and profile.style is Style.SOFTWARE)

    def _best_tile(self, kernel: Kernel) -> Schedule:
        tiles = {repr(tile): tile for tile in choice.tiles(kernel, self._profile)}
        if self._tuner is None or len(tiles) == 1 or any(symbols_in(kernel)):
            return next(iter(tiles.values()))

        def build(tile: Schedule) -> Shader:
            return self._emit(self._loops(kernel, "candidate", tile)).shader()

        builds = {name: functools.partial(build, tile) for name, tile in tiles.items()}
        return tiles[self._tuner(kernel, builds)]

    def _emit(self, function: Loops) -> ShaderWriter:
        writer = self._writers[function.name] = ShaderWriter(function, self._profile)
        widest = max(map(most, writer.groups))
        self._within("workgroups along an axis", widest, self._profile.workgroup_count)
        if "Float64" in writer.module.capabilities:
            self._check_float64(f"Vulkan feature {FEATURES['float64']}")
        return writer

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
