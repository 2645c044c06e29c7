"""Places every stored tensor. Temporaries share one arena, planned from their lifetimes."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence

from staged.ir.graph import Graph, Var
from staged.ir.index import ceil_div
from staged.lower.fusion import Fused
from staged.lower.kernel import Kernel
from staged.program import ALIGNMENT, Launch, Place, Program, Space


def plan_program(
    graph: Graph, weight_count: int, launches: Sequence[Fused], numbers: Mapping[Kernel, int]
) -> Program:
    """The last `weight_count` inputs of `graph` are prepared weights."""
    split = len(graph.inputs) - weight_count
    external = {
        Space.ARGUMENT: graph.inputs[:split],
        Space.WEIGHT: graph.inputs[split:],
        Space.RESULT: graph.outputs,
    }
    places = {
        var: Place(space, position, var.type.nbytes)
        for space, variables in external.items()
        for position, var in enumerate(variables)
    }
    lifetimes: dict[Var, range] = {}
    for step, fused in enumerate(launches):
        for var in fused.buffers:
            if var not in places:
                lifetimes[var] = range(lifetimes[var].start if var in lifetimes else step, step + 1)
    offsets, arena_bytes = _plan_arena(lifetimes)
    places.update((var, Place(Space.ARENA, at, var.type.nbytes)) for var, at in offsets.items())
    arguments, weights, results = (tuple(var.type for var in part) for part in external.values())
    planned = [Launch(numbers[f.kernel], tuple(places[var] for var in f.buffers)) for f in launches]
    return Program(arguments, weights, results, arena_bytes, tuple(planned))


def _plan_arena(lifetimes: Mapping[Var, range]) -> tuple[dict[Var, int], int]:
    """Largest first, each at the lowest offset that is free throughout its life."""
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    offsets: dict[Var, int] = {}
    total = 0
    for var in sorted(lifetimes, key=lambda var: -var.type.nbytes):
        size, offset = ceil_div(var.type.nbytes, ALIGNMENT) * ALIGNMENT, 0
        for start, stop in sorted({span for step in lifetimes[var] for span in taken[step]}):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        for step in lifetimes[var]:
            _occupy(taken[step], offset, offset + size)
        offsets[var], total = offset, max(total, offset + size)
    return offsets, total


def _occupy(spans: list[tuple[int, int]], start: int, stop: int) -> None:
    """Touching spans are joined, so that many live tensors do not make planning cubic."""
    at = bisect.bisect(spans, (start, stop))
    if at < len(spans) and spans[at][0] == stop:
        stop = spans.pop(at)[1]
    if at and spans[at - 1][1] == start:
        at -= 1
        start = spans.pop(at)[0]
    spans.insert(at, (start, stop))
