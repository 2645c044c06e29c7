"""Traces a function on symbolic sizes, again and again until its assumptions are enough."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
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


def capture_varying(
    wanted: Wanted,
    is_auto: bool,
    roomy: Callable[[], int],
    function: Callable[..., Any],
    arguments: Arguments,
    asks: bool = True,
) -> Capture:
    """The most general trace that is right for this call.

    If it has a `failure`, the sizes that it has reached must be found before it is tried again.
    A bound that was only guessed is lowered until no tensor has more than `roomy()` bytes.
    Unless it `asks`, no size may depend on data.
    """
    at_fixed_sizes = functools.cache(
        lambda: capture_varying(NONE, True, roomy, function, arguments, asks)
    )
    assumed = wanted.assumptions
    if wanted.axes:
        assumed = _within_limits(assumed, _sizes_of_arguments(wanted, arguments, roomy()))
    while True:
        questions, shapes = Questions(assumed, is_auto), wanted.shapes(arguments, assumed)
        if not (is_general := varies(*assumed.sizes)) and wanted.axes:
            return at_fixed_sizes()
        captured: Capture | None
        error: Exception | None
        try:
            with questions.answering():
                captured = traced = capture(
                    function, arguments, shapes, Asked(arguments, questions) if asks else None
                )
        except Exception as caught:
            if not (is_general or questions.assumed.values):
                raise
            captured, error = None, questions.refusal or caught
        else:
            if any(isinstance(leaf, str) for leaf in traced.results.static.values()):
                questions.fix_what_was_spelled()
            error = traced.failure and (questions.refusal or traced.failure)
        if revised := questions.revised():
            assumed = revised
            continue
        if error is not None:
            # A mistake of the user's is reported with this call's own sizes.
            fixed = at_fixed_sizes() if is_general and not captured else None
            if error is not questions.refusal and (weaker := questions.after_failure()):
                assumed = weaker
                continue
            if is_general:
                fixed = fixed or at_fixed_sizes()
                if is_auto or fixed.failure:
                    return fixed
                if not captured or not _has_guesses(captured, arguments):
                    raise error
            if not captured:
                raise error
            if (symbols := questions.assumed.values) and not _has_guesses(captured, arguments):
                assumed = questions.assumed.fixing(symbols).requiring()
                continue
        assert captured is not None
        assumed = questions.concluded()
        if assumed.values:
            assumed = _within_limits(assumed, _limits(captured.graph, roomy()))
        if assumed.values == questions.assumed.values:
            return _with_conditions(captured, shapes, assumed.conditions)


def _has_guesses(captured: Capture, arguments: Arguments) -> bool:
    return bool(captured.findings and captured.findings.sizes.keys() - arguments.found.keys())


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
