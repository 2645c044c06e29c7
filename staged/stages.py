"""The stages of compilation, as objects that print. None needs a device until it is called."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

from staged.arguments import Arguments, Parameters
from staged.capture import Capture
from staged.errors import ArgumentError, DeviceError
from staged.ir.graph import Graph
from staged.ir.verify import verify
from staged.loading import Loaded
from staged.lower.backends import backend_for
from staged.lower.listing import describe_launches
from staged.lower.pipeline import lower
from staged.passes.donation import match_donations
from staged.passes.inline import inline
from staged.passes.pipeline import PASSES
from staged.precision.guard import Guard
from staged.precision.narrowing import Narrowing
from staged.precision.widening import Offence, Widening, offences, range_error
from staged.runtime.hexagon.emulator import as_emulated
from staged.runtime.vulkan.system import find_device
from staged.target import HexagonTarget, Target, VulkanTarget
from staged.tuning import tuner_for
from staged.vulkan_profile import VulkanProfile
from staged.weights import OutOfRange

__all__ = ["Compiled", "Lowered", "Traced"]


def _choose(name: Any, choices: Sequence[str], what: str) -> None:
    if name not in choices:
        raise ArgumentError(
            f"unknown {what} {name!r}", f"The choices are {', '.join(map(repr, choices))}."
        )


class Traced:
    """A function as it was written, for one signature. Made by `f.trace(*args)`."""

    def __init__(
        self,
        capture: Capture,
        parameters: Parameters,
        signature: Hashable,
        target: Target,
        widening: Widening,
    ) -> None:
        self._capture, self._parameters, self._signature = capture, parameters, signature
        self._target, self._widening = target, widening
        self._shown = capture.graph

    @property
    def graph(self) -> Graph:
        """The graph before any pass, to print."""
        return self._shown

    def lower(self) -> Lowered:
        return Lowered(self)

    def __repr__(self) -> str:
        return repr(self.graph)


class Lowered:
    """A function rewritten, fused and scheduled for its target. Made by `f.lower(*args)`."""

    def __init__(self, traced: Traced, probing: bool = False) -> None:
        self._traced, capture = traced, traced._capture
        self._decided, self._guard = traced._widening.decide(capture.graph), Guard(probing)
        narrowing = Narrowing() if traced._widening.on_overflow == "ignore" else self._guard
        graph = narrowing.graph(self._decided.graph, capture.frozen)
        self._graphs = {"trace": capture.graph, "guard": graph}
        for name, run_pass in PASSES.items():
            graph = self._graphs[name] = run_pass(graph)
        for result in self._graphs.values():
            verify(result)
        self._graph = graph
        self._target = _with_device_profile(traced._target)
        self._backend = backend_for(self._target, tuner_for(self._target))
        self._donations = match_donations(graph, [] if probing else capture.donated)
        self._lowering = lower(graph, capture.frozen, self._donations, self._backend)
        self._graphs.update(prepare=self._lowering.prepare, main=self._lowering.main)

    @property
    def graph(self) -> Graph:
        """The graph after every pass that knows no target, to print."""
        return self._graph

    @property
    def target(self) -> Target:
        """The target, with what was found out about this machine's processor or device."""
        return self._target

    @property
    def kernels(self) -> tuple[str, ...]:
        """A description of each launch, in order: what it computes, and why that is stored."""
        return describe_launches(self._lowering)

    def as_text(self, stage: str = "kernels") -> str:
        """One stage of the pipeline.

        The graph after "trace", "inline", "precision", "guard", "simplify" or "fold"; its halves
        "prepare" and "main"; "kernels"; "loops"; and "llvm" and "assembly", or "spirv".
        """
        others = ["inline", "precision", "kernels", "loops", *self._backend.forms]
        _choose(stage, [*self._graphs, *others], "stage")
        if stage == "inline":
            return repr(inline(self._graphs["trace"]))
        if stage == "precision":
            return repr(Narrowing().graph(self._decided.graph))
        if stage in self._graphs:
            return repr(self._graphs[stage])
        if stage in self._backend.forms:
            return self._backend.text(self._lowering.functions, stage)
        return "\n\n".join(
            self.kernels if stage == "kernels" else map(repr, self._lowering.functions)
        )

    def compile(self) -> Compiled:
        return Compiled(self)

    def _load(self) -> Loaded:
        capture, lowering, backend = self._traced._capture, self._lowering, self._backend
        target = (
            as_emulated(self._target) if isinstance(self._target, HexagonTarget) else self._target
        )
        if target != self._target:
            backend = backend_for(target)
            lowering = lower(self._graph, capture.frozen, self._donations, backend)
        return Loaded(capture, lowering, self._donations, backend, target)

    def __repr__(self) -> str:
        return self.as_text()


def _with_device_profile(target: Target) -> Target:
    if isinstance(target, VulkanTarget) and target.profile is None:
        try:
            return target.on(find_device(target.device).profile)
        except DeviceError:  # Only a call needs the device, and it will say so.
            return target.on(VulkanProfile())
    return target


class Compiled:
    """Machine code or SPIR-V for one signature. Call it with arguments that match."""

    def __init__(self, lowered: Lowered) -> None:
        self._traced = lowered._traced
        #: Replaced as one, when the guard widens a site.
        self._current = lowered, lowered._load()
        self._widening = threading.Lock()

    def as_text(self, stage: str | None = None) -> str:
        """The assembly or the SPIR-V, or any earlier stage that `Lowered.as_text` takes."""
        lowered, _ = self._current
        return lowered.as_text(lowered._backend.forms[-1] if stage is None else stage)

    def __repr__(self) -> str:
        return self.as_text()

    def __deepcopy__(self, memo: Any) -> Compiled:
        return self  # A copy of loaded code would unload it twice.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced = self._traced
        arguments = Arguments(traced._parameters, args, kwargs)
        if arguments.signature != traced._signature:
            expected = ", ".join(
                f"{var.name}: {var.type}" for var in traced.graph.inputs[:8] if var.name
            )
            raise ArgumentError(
                f"these arguments differ from those that this was compiled for ({expected})",
                "Structure, shapes, dtypes and static values must match. "
                "The decorated function takes any.",
            )
        return self._run(arguments.leaves)

    def _run(self, leaves: Sequence[Any]) -> Any:
        news: list[Offence] = []
        while True:
            lowered, loaded = self._current
            try:
                results = loaded.run(leaves)
                break
            except OutOfRange as caught:
                alarm = caught
            news += self._widen(lowered, alarm, leaves)
        if news:
            self._traced._widening.warn(news)
        return self._traced._capture.results.unflatten(results)

    def _widen(self, lowered: Lowered, alarm: OutOfRange, leaves: Sequence[Any]) -> list[Offence]:
        widening, found = self._traced._widening, offences(alarm.alarms, lowered._guard.watches)
        if not alarm.in_weights:  # What follows the first alarm was computed from spoilt values.
            first = next(p for p in lowered._guard.watches if p in dict(alarm.alarms))
            found = offences([(first, dict(alarm.alarms)[first])], lowered._guard.watches)
        if widening.on_overflow == "raise":
            raise range_error(found)
        with self._widening:
            news = []
            if self._current[0] is lowered:
                may_hide_others = len(lowered._decided.sites) > len(found)
                if may_hide_others and not (alarm.in_weights or alarm.overwritten):
                    found = self._probe(leaves) or found
                news = widening.learn(found, lowered._decided.site_count)
                wider = Lowered(self._traced)
                self._current = wider, wider._load()
        if alarm.overwritten:
            error = range_error(found)
            error._hints.append(
                "This call cannot be run again, as it has overwritten a donated argument. "
                "The site is now in float32: repeat the work that made that argument."
            )
            raise error
        return news

    def _probe(self, leaves: Sequence[Any]) -> list[Offence]:
        """Every site that is out of range when all is computed in float32."""
        probe = Lowered(self._traced, probing=True)
        try:
            probe._load().run(leaves)
        except OutOfRange as alarm:
            return offences(alarm.alarms, probe._guard.watches)
        return []
