"""The stages of compilation, as objects that print. None needs a device until it is called."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, Self

from staged.arguments import Arguments, Parameters
from staged.capture import Capture
from staged.errors import ArgumentError
from staged.ir.graph import Graph
from staged.locks import freed_by_fork
from staged.lower.listing import describe_launches
from staged.passes.inline import inline
from staged.precision.narrowing import Narrowing
from staged.precision.widening import Offence, Widening, range_error
from staged.recipe import Built, Recipe, with_device_profile
from staged.target import Target
from staged.weights import OutOfRange

__all__ = ["Compiled", "Lowered", "Traced"]


def _choose(name: Any, choices: Sequence[str], what: str) -> None:
    if name not in choices:
        raise ArgumentError(
            f"unknown {what} {name!r}", f"The choices are {', '.join(map(repr, choices))}."
        )


class _Stage:
    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"a {type(self).__name__} is for this machine alone, and cannot be pickled",
            "Pickle the function that staged.compile returned, which compiles where it lands.",
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It never changes, and a copy of loaded code would unload it twice.


class Traced(_Stage):
    """A function as it was written, for one signature. Made by `f.trace(*args)`."""

    def __init__(
        self,
        capture: Capture,
        parameters: Parameters,
        signature: tuple[Hashable, ...],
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
        return Lowered(self, self._recipe())

    def _fits(self, arguments: Arguments) -> bool:
        has_types = arguments.signature == self._signature[: len(arguments.signature)]
        return has_types and arguments.signature_with(self._capture.static) == self._signature

    def _recipe(self, probing: bool = False) -> Recipe:
        target = with_device_profile(self._target)
        return Recipe(self._capture, self._widening.precision, target, probing)

    def __repr__(self) -> str:
        return repr(self.graph)


class Lowered(_Stage):
    """A function rewritten, fused and scheduled for its target. Made by `f.lower(*args)`."""

    def __init__(self, traced: Traced, recipe: Recipe) -> None:
        self._traced, self._recipe, self._built = traced, recipe, recipe.build()
        self._lowering, self._backend = self._built.lowering, self._built.backend

    @property
    def graph(self) -> Graph:
        """The graph after every pass that knows no target, to print."""
        return self._built.graph

    @property
    def target(self) -> Target:
        """The target, with what was found out about this machine's processor or device."""
        return self._recipe.target

    @property
    def kernels(self) -> tuple[str, ...]:
        """A description of each launch, in order: what it computes, and why that is stored."""
        return describe_launches(self._lowering)

    def as_text(self, stage: str = "kernels") -> str:
        """One stage of the pipeline.

        The graph after "trace", "inline", "precision", "guard", "simplify" or "fold"; its halves
        "prepare" and "main"; "kernels"; "loops"; and "llvm" and "assembly", or "spirv".
        """
        graphs = self._built.graphs
        others = ["inline", "precision", "kernels", "loops", *self._backend.forms]
        _choose(stage, [*graphs, *others], "stage")
        if stage == "inline":
            return repr(inline(graphs["trace"]))
        if stage == "precision":
            return repr(Narrowing().graph(self._built.guarded.decided.graph))
        if stage in graphs:
            return repr(graphs[stage])
        if stage in self._backend.forms:
            return self._backend.text(self._lowering.functions, stage)
        return "\n\n".join(
            self.kernels if stage == "kernels" else map(repr, self._lowering.functions)
        )

    def compile(self) -> Compiled:
        return Compiled(self._traced, self._recipe, self._built)

    def __repr__(self) -> str:
        return self.as_text()


class Compiled(_Stage):
    """Machine code or SPIR-V for one signature. Call it with arguments that match."""

    def __init__(self, traced: Traced, recipe: Recipe, built: Built | None = None) -> None:
        self._traced, loaded = traced, recipe.load(built)
        self._from_disk = loaded.from_disk
        #: Replaced as one, when the guard widens a site.
        self._current = recipe, loaded
        self._widening = freed_by_fork(threading.Lock())

    def as_text(self, stage: str | None = None) -> str:
        """The assembly or the SPIR-V, or any earlier stage that `Lowered.as_text` takes."""
        lowered = Lowered(self._traced, self._current[0])
        return lowered.as_text(lowered._backend.forms[-1] if stage is None else stage)

    def __repr__(self) -> str:
        return self.as_text()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced = self._traced
        arguments = Arguments(traced._parameters, args, kwargs)
        if not traced._fits(arguments):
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
            recipe, loaded = self._current
            try:
                results = loaded.run(leaves)
                break
            except OutOfRange as caught:
                alarm = caught
            news += self._widen(recipe, alarm, leaves)
        if news:
            self._traced._widening.warn(news)
        return self._traced._capture.results.unflatten(results)

    def _widen(self, recipe: Recipe, alarm: OutOfRange, leaves: Sequence[Any]) -> list[Offence]:
        widening, guarded, alarms = self._traced._widening, recipe.guarded(), alarm.alarms
        if not alarm.in_weights:  # What follows the first alarm was computed from spoilt values.
            order = list(guarded.guard.watches)
            alarms = [min(alarms, key=lambda its: order.index(its.watch))]
        found = guarded.offences(alarms)
        if widening.on_overflow == "raise":
            raise range_error(found)
        with self._widening:
            news = []
            if self._current[0] is recipe:
                may_hide_others = len(guarded.decided.sites) > len(found)
                if may_hide_others and not (alarm.in_weights or alarm.overwritten):
                    found = self._probe(leaves) or found
                news = widening.learn(found, guarded.decided.site_count)
                wider = self._traced._recipe()
                self._current = wider, wider.load()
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
        probe = self._traced._recipe(probing=True)
        try:
            probe.load().run(leaves)
        except OutOfRange as alarm:
            return probe.guarded().offences(alarm.alarms)
        return []
