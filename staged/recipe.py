"""What decides a function's code, and the way from there to code that is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from staged import disk_cache, machine_code, plan
from staged.capture import Capture
from staged.disk_cache import Key, digest
from staged.errors import DeviceError
from staged.ir.graph import Graph, Var
from staged.ir.verify import verify
from staged.loading import Loaded
from staged.lower.backends import Backend, backend_for
from staged.lower.pipeline import Lowering, lower
from staged.ops.guard import Alarm
from staged.passes.donation import match_donations
from staged.passes.pipeline import PASSES
from staged.plan import Plan
from staged.precision.guard import Guard
from staged.precision.narrowing import Narrowing
from staged.precision.rule import Decided
from staged.precision.widening import Offence, Precision, offences
from staged.runtime.hexagon.emulator import as_emulated
from staged.runtime.vulkan.system import find_device
from staged.target import CpuTarget, HexagonTarget, Target, VulkanTarget
from staged.tuning import tuner_for
from staged.vulkan_profile import VulkanProfile


class Guarded(NamedTuple):
    """The graph under the precision rule."""

    decided: Decided
    guard: Guard
    graph: Graph

    def offences(self, alarms: Sequence[Alarm]) -> list[Offence]:
        return offences(alarms, self.guard.watches)


@dataclass(frozen=True)
class Built:
    """Every stage before the code."""

    guarded: Guarded
    #: After each pass, by its name.
    graphs: dict[str, Graph]
    graph: Graph
    donations: dict[int, Var]
    backend: Backend
    lowering: Lowering

    def plan(self) -> Plan:
        lowering, positions = self.lowering, {v: at for at, v in enumerate(self.graph.inputs)}
        return Plan(
            lowering.program,
            self.backend.code(lowering.functions),
            lowering.prepare,
            tuple(positions[var] for var in lowering.prepare.inputs),
            tuple(positions[var] for var in lowering.arguments),
            tuple((at, positions[var]) for at, var in self.donations.items()),
            tuple(lowering.guarding.owners),
        )


@dataclass(frozen=True)
class Recipe:
    capture: Capture
    precision: Precision
    target: Target
    #: Whether values are only watched, and stay wide.
    probing: bool = False

    def guarded(self) -> Guarded:
        decided, guard = self.precision.decide(self.capture.graph), Guard(self.probing)
        narrowing = Narrowing() if self.precision.on_overflow == "ignore" else guard
        return Guarded(decided, guard, narrowing.graph(decided.graph, self.capture.frozen))

    def build(self) -> Built:
        capture, guarded = self.capture, self.guarded()
        graph = guarded.graph
        graphs = {"trace": capture.graph, "guard": graph}
        for name, run_pass in PASSES.items():
            graph = graphs[name] = run_pass(graph)
        for result in graphs.values():
            verify(result)
        backend = backend_for(self.target, tuner_for(self.target))
        donations = match_donations(graph, [] if self.probing else capture.donated)
        lowering = lower(graph, capture.frozen, donations, backend)
        graphs.update(prepare=lowering.prepare, main=lowering.main)
        return Built(guarded, graphs, graph, donations, backend, lowering)

    def key(self) -> Key:
        capture, target = self.capture, self.target
        marks = dict.fromkeys(capture.frozen, "f") | dict.fromkeys(capture.donated, "d")
        roles = "".join(marks.get(var, "a") for var in capture.graph.inputs)
        parts = {
            "graph": digest(plan.to_json(capture.graph)),
            "arguments": f"{len(capture.frozen)} frozen, {len(capture.donated)} donated, "
            f"in the order {digest(roles)[:16]}",
            "options": f"{self.precision}{', probing' * self.probing}",
        }
        if isinstance(target, VulkanTarget):
            return Key.of("vulkan", **parts, target=f"{target.profile}, tune={target.tune}")
        assert isinstance(target, CpuTarget | HexagonTarget)
        return machine_code.cache_key(target, **parts)

    def as_called(self) -> Recipe:
        """With the target whose code a call runs."""
        return replace(self, target=as_emulated(self.target))

    def load(self, built: Built | None = None) -> Loaded:
        """From the disk cache if it is there. `built` saves building this recipe again."""
        called = self.as_called()
        key = called.key() if disk_cache.folder.location() else None
        if key and (stored := disk_cache.load(key, self.capture.name)):
            return Loaded(self.capture, plan.from_json(stored), called.target, from_disk=True)
        made = (built if built and called.target == self.target else called.build()).plan()
        if key:
            disk_cache.store(key, plan.to_json(made))
        return Loaded(self.capture, made, called.target, from_disk=False)


def with_device_profile(target: Target) -> Target:
    if isinstance(target, VulkanTarget) and target.profile is None:
        try:
            return target.on(find_device(target.device).profile)
        except DeviceError:  # Only a call needs the device, and it will say so.
            return target.on(VulkanProfile())
    return target
