"""Traces a function on symbolic sizes, again and again until its assumptions are enough."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from staged.ir.dtypes import Shape
from staged.ir.graph import Graph
from staged.ir.primitive import Kind
from staged.ir.sizes import most, substituted, symbols_in, varies
from staged.ir.sizes.assumptions import Assumptions, Questions
from staged.jit.arguments import Arguments
from staged.jit.capture import Capture, capture
from staged.jit.coverage import Coverage
from staged.jit.findings import implied
from staged.jit.symbols import NONE, Wanted
from staged.jit.unknowns import Asked
from staged.lower.long_axes import LONGEST_REDUCTION
from staged.ops.contractions import extents

#: A size may always grow this many times, so that a stream of calls needs few compilations.
_SLACK = 4


@dataclass(frozen=True)
class Generaliser:
    """Finds the most general trace that is right for one call."""

    function: Callable[..., Any]
    arguments: Arguments
    is_auto: bool
    #: A bound that was only guessed is lowered until no tensor has more bytes than this gives.
    roomy: Callable[[], int]
    #: Whether a size may depend on data, and numbers be random from call to call.
    has_unknowns: bool = True

    def capture(self, wanted: Wanted) -> Capture:
        """If it has a `failure`, the sizes that it has reached must be found first."""
        at_fixed_sizes = functools.cache(lambda: replace(self, is_auto=True).capture(NONE))
        assumed = wanted.assumptions
        if wanted.axes:
            limits = _sizes_of_arguments(wanted, self.arguments, self.roomy())
            assumed = _within_limits(assumed, limits)
        while varies(*assumed.sizes) or not wanted.axes:
            questions = Questions(assumed, self.is_auto)
            shapes = wanted.shapes(self.arguments, assumed)
            captured, error = self._attempt(questions, shapes)
            if revised := questions.revised():
                assumed = revised
                continue
            if error is not None:
                outcome = self._after(error, captured, questions, at_fixed_sizes)
                if isinstance(outcome, Assumptions):
                    assumed = outcome
                    continue
                if outcome is not captured:
                    return outcome
            assert captured is not None
            if (assumed := questions.concluded()).values:
                assumed = _within_limits(assumed, _limits(captured.graph, self.roomy()))
            if assumed.values == questions.assumed.values:
                return _with_conditions(captured, shapes, assumed.conditions)
        return at_fixed_sizes()

    def _attempt(
        self, questions: Questions, shapes: Mapping[int, Shape]
    ) -> tuple[Capture | None, Exception | None]:
        asked = Asked(self.arguments, questions) if self.has_unknowns else None
        try:
            with questions.answering():
                captured = capture(self.function, self.arguments, shapes, asked)
        except Exception as caught:
            if not questions.assumed.values:
                raise
            return None, questions.refusal or caught
        if any(isinstance(leaf, str) for leaf in captured.results.static.values()):
            questions.fix_what_was_spelled()
        return captured, captured.failure and (questions.refusal or captured.failure)

    def _after(
        self,
        error: Exception,
        partial: Capture | None,
        questions: Questions,
        at_fixed_sizes: Callable[[], Capture],
    ) -> Assumptions | Capture:
        """What a trace that has failed gives way to: another try, or the capture to go on with."""
        assumed = questions.assumed
        if (is_general := varies(*assumed.sizes)) and not partial:
            at_fixed_sizes()  # A mistake of the user's is reported with this call's own sizes.
        if error is not questions.refusal and (weaker := questions.after_failure()):
            return weaker
        if is_general and (self.is_auto or at_fixed_sizes().failure):
            return at_fixed_sizes()
        is_guessed = not self.arguments.found.keys() >= assumed.found.keys()
        if partial is None or (is_general and not is_guessed):
            raise error
        return partial if is_guessed or not assumed.values else assumed.fixing(assumed.values)


def _with_conditions(
    captured: Capture, shapes: Mapping[int, Shape], conditions: tuple[int, ...]
) -> Capture:
    if not captured.findings:
        return replace(captured, coverage=Coverage(shapes, conditions)) if shapes else captured
    given = Coverage(shapes, ()).symbols
    coverage = Coverage(shapes, [implied(condition, given) for condition in conditions])
    findings = replace(captured.findings, given=given, conditions=conditions)
    return replace(captured, coverage=coverage, findings=findings)


def _sizes_of_arguments(wanted: Wanted, arguments: Arguments, roomy: int) -> list[tuple[int, int]]:
    shapes = wanted.shapes(arguments, wanted.assumptions).items()
    itemsizes = (arguments.leaves[leaf].dtype.itemsize for leaf, _ in shapes)
    return [(math.prod(shape) * n, roomy) for (_, shape), n in zip(shapes, itemsizes, strict=True)]


def _limits(graph: Graph, roomy: int) -> Iterator[tuple[int, int]]:
    """Pairs of a size and the limit past which its code would be slower."""
    for node in graph.nodes:
        yield from ((var.type.nbytes, roomy) for var in node.outputs)
        if node.primitive.kind is Kind.CONTRACTION:
            yield extents(node)[3], LONGEST_REDUCTION
        for nested in node.subgraphs.values():
            yield from _limits(nested, roomy)


def _within_limits(assumed: Assumptions, limits: Iterable[tuple[int, int]]) -> Assumptions:
    """Halves guessed bounds, the loosest first, while they alone put a size past its limit."""
    now = dict(assumed.values)
    highs = {symbol: symbol.high for symbol in now}
    for size, limit in dict.fromkeys(limits):
        if not varies(size) or most(size) <= limit:
            continue
        limit = max(limit, _SLACK * most(substituted(size, now)))
        while most(substituted(size, highs)) > limit:
            guessed = [s for s in now if s in symbols_in(size) and s.name in assumed.growing]
            if not (loose := [symbol for symbol in guessed if highs[symbol] > now[symbol]]):
                break
            loosest = max(loose, key=lambda symbol: highs[symbol] / max(now[symbol], 1))
            highs[loosest] = max(highs[loosest] // 2, now[loosest])
    return assumed.bounded({s: high for s, high in highs.items() if high < s.high}).requiring()
