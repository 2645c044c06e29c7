"""Places every stored tensor. Temporaries share one arena, planned from their lifetimes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from staged.ir.graph import Var
from staged.ir.index import ceil_div
from staged.lower.coalescing import Buffers
from staged.lower.fusion import Fused
from staged.lower.kernel import Blocked, Kernel
from staged.lower.ordering import Goto, Label, Step
from staged.program import ALIGNMENT, Jump, Launch, Place, Program, Space
from staged.spans import add_span


def plan_program(
    steps: Sequence[Step],
    external: Mapping[Space, Sequence[Var]],
    buffers: Buffers,
    numbers: Mapping[Kernel | Blocked, int],
    parts: Mapping[Var, tuple[Var, int]],
) -> Program:
    """Each of `parts` lies at a byte offset within a temporary that outlives it."""
    places = {
        var: Place(space, position, var.type.nbytes)
        for space, variables in external.items()
        for position, var in enumerate(variables)
    }
    lifetimes = _lifetimes(steps, buffers)
    offsets, arena_bytes = _plan_arena(
        {var: life for var, life in lifetimes.items() if var not in places and var not in parts}
    )
    offsets.update((var, offsets[whole] + at) for var, (whole, at) in parts.items())
    places.update((var, Place(Space.ARENA, at, var.type.nbytes)) for var, at in offsets.items())

    labels: dict[Label, int] = {}
    for position, step in enumerate(steps):
        if isinstance(step, Label):
            labels[step] = position - len(labels)
    planned: list[Launch | Jump] = []
    for step in steps:
        if isinstance(step, Goto):
            flag = places[buffers[step.unless]] if step.unless else None
            planned.append(Jump(labels[step.label], flag, step.trips))
        elif isinstance(step, Fused):
            planned.append(
                Launch(numbers[step.kernel], tuple(places[buffers[v]] for v in step.buffers))
            )
    arguments, weights, results, donated = (
        tuple(var.type for var in external[space])
        for space in (Space.ARGUMENT, Space.WEIGHT, Space.RESULT, Space.DONATED)
    )
    return Program(arguments, weights, results, donated, arena_bytes, tuple(planned))


def _lifetimes(steps: Sequence[Step], buffers: Buffers) -> dict[Var, range]:
    lifetimes: dict[Var, range] = {}
    passed: dict[Label, int] = {}
    for position, step in enumerate(steps):
        used: Iterable[Var] = ()
        if isinstance(step, Label):
            passed[step] = position
        elif isinstance(step, Fused):
            used = step.buffers
        elif step.unless is not None:
            used = [step.unless]
        elif step.label in passed:  # What a loop reads from before it, the next trip reads again.
            used = [var for var, life in lifetimes.items() if passed[step.label] in life]
        for var in (buffers[var] for var in used):
            lifetimes[var] = range(
                lifetimes[var].start if var in lifetimes else position, position + 1
            )
    return lifetimes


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
            add_span(taken[step], offset, offset + size)
        offsets[var], total = offset, max(total, offset + size)
    return offsets, total
