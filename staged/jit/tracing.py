"""The ways in which a compiled function is traced: for calls, for the tools and for an export."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from staged.errors import InternalError
from staged.jit.arguments import Arguments, Parameters
from staged.jit.capture import Capture, capture
from staged.jit.chain import Chain
from staged.jit.compilation import Compilation
from staged.jit.findings import Uncovered
from staged.jit.generalising import Generaliser
from staged.jit.platforms import platform_of
from staged.jit.shapes import Declared
from staged.jit.symbols import NONE, SizeHistory, Wanted, named_axes
from staged.jit.traced import TracedFunction
from staged.jit.unknowns import Asked, NotFoundYet
from staged.precision.policy import Policy
from staged.precision.widening import Precision, Widening
from staged.runtime.device_array import on_host
from staged.targets.target import Target


def has_guesses(shapes: str | Declared | None) -> bool:
    """Whether some of the arguments' sizes vary up to a bound that is only guessed."""
    return shapes is not None and not (isinstance(shapes, Declared) and shapes.is_bounded)


@dataclass(frozen=True)
class Tracing:
    """A function with its options, and one call's arguments. Each method runs its Python."""

    function: Callable[..., Any]
    parameters: Parameters
    target: Target
    widening: Widening
    history: SizeHistory
    arguments: Arguments

    def for_calls(self, remember: bool = False) -> TracedFunction:
        """As general as `shapes` allows. `remember` is `SizeHistory`'s."""
        shapes = self.parameters.shapes
        if shapes is None or (self.arguments.is_cramped and has_guesses(shapes)):
            self._check_fit()
            return self._general(NONE)
        return self._general(self.history.wanted(shapes, self.arguments, remember))

    def at_fixed_sizes(self) -> TracedFunction:
        """For these arguments' own sizes. Those that depend on data are as in float32."""
        self._check_fit()
        found = self.arguments.found

        def pinned() -> Capture:
            return capture(self.function, self.arguments, {}, Asked(self.arguments))

        while True:
            with contextlib.suppress(NotFoundYet):
                return self._traced(pinned)
            if (counts := self._counts(self._general(NONE))).items() <= found.items():
                raise InternalError("a size is needed at fixed shapes, and not where they vary")
            found.update(counts)

    def for_export(self) -> TracedFunction:
        """For one program that takes only the arguments. Only an explicit `shapes` counts."""
        shapes = self.parameters.shapes
        is_declared = isinstance(shapes, Declared)
        wanted = (
            self.history.wanted(shapes, self.arguments, False) if shapes and is_declared else NONE
        )
        return self._traced(lambda: self._generaliser(has_unknowns=False).capture(wanted))

    def _check_fit(self) -> None:
        if isinstance(self.parameters.shapes, Declared):
            named_axes(self.parameters.shapes, self.arguments)

    def _generaliser(self, has_unknowns: bool = True) -> Generaliser:
        roomy = functools.cache(functools.partial(platform_of(self.target).roomy, self.target))
        is_auto = not isinstance(self.parameters.shapes, Declared)
        return Generaliser(self.function, self.arguments, is_auto, roomy, has_unknowns)

    def _general(self, wanted: Wanted) -> TracedFunction:
        while (traced := self._traced(lambda: self._generaliser().capture(wanted))).capture.failure:
            if (counts := self._counts(traced)).items() <= self.arguments.found.items():
                raise traced.capture.failure
            self.arguments.found.update(counts)
        return traced

    def _counts(self, traced: TracedFunction) -> dict[Hashable, int]:
        """Runs a trace for its sizes alone: unnarrowed, and here, as tracing needs no device."""
        chain = Compilation(traced.capture, Precision(Policy(None), "ignore"), Target.cpu()).load()
        found: dict[Hashable, int] = {}
        with contextlib.suppress(Uncovered):
            leaves = on_host(traced.capture.leaves(self.arguments))
            list(chain.steps(leaves, found) if isinstance(chain, Chain) else ())
        return found

    def _traced(self, tracing: Callable[[], Capture]) -> TracedFunction:
        arguments = self.arguments
        state = arguments.state.snapshot()  # Taken first, as the function may change its arguments.
        captured = tracing()
        values = arguments.values(captured.static_feeds)
        options = self.parameters, self.target, self.widening
        return TracedFunction(captured, *options, arguments.signature, state, values)
