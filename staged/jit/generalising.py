"""Traces a function on symbolic sizes, again and again until its assumptions are enough."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from staged.ir.graph import Graph
from staged.ir.primitive import Kind
from staged.ir.sizes import most, substituted, symbols_in, varies
from staged.ir.sizes.assumptions import Assumptions, Questions
from staged.jit.arguments import Arguments
from staged.jit.capture import Capture, capture
from staged.jit.coverage import Coverage
from staged.jit.symbols import Wanted
from staged.lower.long_axes import LONGEST_REDUCTION
from staged.ops.contractions import extents

#: A size may always grow this many times, so that a stream of calls needs few compilations.
_SLACK = 4


def capture_varying(
    wanted: Wanted, is_auto: bool, roomy: int, function: Callable[..., Any], arguments: Arguments
) -> Capture:
    """The most general trace that is right for this call.

    A bound that was only guessed is lowered until no tensor has more than `roomy` bytes.
    """
    at_fixed_sizes = functools.cache(lambda: capture(function, arguments))
    assumed = _within_limits(wanted.assumptions, _sizes_of_arguments(wanted, arguments, roomy))
    while assumed.values:
        questions, shapes = Questions(assumed, is_auto), wanted.shapes(arguments, assumed)
        try:
            with questions.answering():
                captured = capture(function, arguments, shapes)
        except Exception as caught:
            error: Exception | None = questions.refusal or caught
        else:
            if any(isinstance(leaf, str) for leaf in captured.results.static.values()):
                questions.fix_what_was_spelled()
            error = None
        if revised := questions.revised():
            assumed = revised
            continue
        if error is None:
            concluded = _within_limits(questions.concluded(), _limits(captured.graph, roomy))
            if concluded.values == assumed.values:
                return replace(captured, coverage=Coverage(shapes, concluded.conditions))
            assumed = concluded
            continue
        fixed = at_fixed_sizes()  # A mistake of the user's is reported with this call's own sizes.
        if error is questions.refusal or not (weaker := questions.after_failure()):
            if is_auto:
                return fixed
            raise error
        assumed = weaker
    return at_fixed_sizes()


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
