"""Places every stored tensor. Temporaries share one arena, planned from their lifetimes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from staged.ir.graph import Var
from staged.ir.sizes import Symbol, maximum, most, room, round_up, varies
from staged.lower.coalescing import Buffers
from staged.lower.fusion import Fused
from staged.lower.guarding import GuardBuffers
from staged.lower.kernel import Kernel
from staged.lower.looped import Launched
from staged.lower.ordering import Goto, Label, Step
from staged.support.spans import Occupancy
from staged.targets.program import ALIGNMENT, Jump, Launch, Place, Program, Space


def plan_program(
    steps: Sequence[Step],
    external: Mapping[Space, Sequence[Var]],
    buffers: Buffers,
    numbers: Mapping[Launched, int],
    guard: GuardBuffers,
    symbols: Sequence[Symbol],
    works_in_place: bool,
) -> Program:
    """Gives each tensor a place, and turns the steps into launches and jumps."""
    parts = guard.parts
    places = {
        var: Place(space, position, var.type.nbytes)
        for space, variables in external.items()
        for position, var in enumerate(variables)
    }
    lifetimes = _lifetimes(steps, buffers)
    inside = {
        var: life for var, life in lifetimes.items() if var not in places and var not in parts
    }
    heirs = _in_place(steps, buffers, inside) if works_in_place else {}
    for heir, owner in heirs.items():
        inside[owner] = range(inside[owner].start, inside.pop(heir).stop)
    plan = _plan_in_slots if varies(*map(_room, inside)) else _plan_arena
    offsets, arena_bytes = plan(inside)
    offsets.update((heir, offsets[owner]) for heir, owner in heirs.items())
    offsets.update((var, offsets[whole] + at) for var, (whole, at) in parts.items())
    places.update((var, Place(Space.ARENA, at, _room(var))) for var, at in offsets.items())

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
            its = tuple(places[buffers[var]] for var in step.buffers)
            planned.append(Launch(numbers[step.kernel], its, step in guard.launches, step.joins))
    arguments, weights, results, donated = (
        tuple(var.type for var in external[space])
        for space in (Space.ARGUMENT, Space.WEIGHT, Space.RESULT, Space.DONATED)
    )
    return Program(
        arguments, weights, results, donated, arena_bytes, tuple(planned), tuple(symbols)
    )


def _lifetimes(steps: Sequence[Step], buffers: Buffers) -> dict[Var, range]:
    lifetimes: dict[Var, range] = {}
    passed: dict[Label, int] = {}
    first = 0  # Of the launches that run at the same time.
    uses: list[dict[Var, None]] = []
    for position, step in enumerate(steps):
        used: Iterable[Var] = ()
        if isinstance(step, Label):
            passed[step] = position
        elif isinstance(step, Fused):
            used = step.buffers
        elif step.unless is not None:
            used = [step.unless]
        elif step.label in passed:  # What a loop reads from before it, the next trip reads again.
            top = passed[step.label]
            used = [var for its in uses[top:] for var in its if top in lifetimes[var]]
        uses.append({buffers[var]: None for var in used})
        first = first if isinstance(step, Fused) and step.joins else position
        for var in uses[-1]:
            lifetimes[var] = range(
                lifetimes[var].start if var in lifetimes else first, position + 1
            )
    return lifetimes


def _in_place(
    steps: Sequence[Step], buffers: Buffers, lifetimes: Mapping[Var, range]
) -> dict[Var, Var]:
    """Each product's result that can take over a residual's memory, with that memory's first owner.

    The lines that it writes are then in the cache already.
    """
    heirs: dict[Var, Var] = {}
    for position, step in enumerate(steps):
        if not isinstance(step, Fused) or step.joins or not isinstance(step.kernel, Kernel):
            continue
        kernel, (store, *others) = step.kernel, step.kernel.stores
        result = buffers[step.buffers[store.buffer]]
        if others or not kernel.panel or kernel.panel.winograd or result not in lifetimes:
            continue
        places = defaultdict(set)
        for load in (expr for expr in kernel.exprs if expr.op == "load"):
            places[buffers[step.buffers[load.detail]]].add(load.index)
        for var, indices in places.items():
            if (
                indices == {store.index}
                and (var.type.size, var.type.dtype) == (result.type.size, result.type.dtype)
                and var in lifetimes
                and (lifetimes[var].stop - 1, lifetimes[result].start) == (position, position)
                and _room(var) == _room(result)
            ):
                heirs[result] = heirs.get(var, var)
                break
    return heirs


def _room(var: Var) -> int:
    """A temporary's bytes. `staged.lower.emptiness` says why no axis counts as 0."""
    sizes = (maximum(room(size), 1) if varies(size) else size for size in var.type.shape)
    return math.prod(sizes) * var.type.dtype.itemsize


def _plan_in_slots(lifetimes: Mapping[Var, range]) -> tuple[dict[Var, int], int]:
    """Offsets that follow the sizes of each call.

    Tensors that never live at once share a slot, which is as large as the largest of them. A slot
    is planned as one byte would be, the largest tensors at their bounds first.
    """
    occupancy = Occupancy(max(life.stop for life in lifetimes.values()))
    slots: dict[int, list[Var]] = defaultdict(list)
    for var in sorted(lifetimes, key=lambda var: -most(_room(var))):
        slots[_take_lowest(occupancy, lifetimes[var], 1)].append(var)
    offsets, total = {}, 0
    for members in slots.values():
        offsets.update(dict.fromkeys(members, total))
        total += maximum(*dict.fromkeys(round_up(_room(var), ALIGNMENT) for var in members))
    return offsets, total


def _take_lowest(occupancy: Occupancy, life: range, size: int) -> int:
    """Takes the lowest offset at which `size` is free throughout `life`."""
    offset = 0
    for start, stop in occupancy.taken(life):
        if offset + size <= start:
            break
        offset = max(offset, stop)
    occupancy.take(life, offset, offset + size)
    return offset


def _plan_arena(lifetimes: Mapping[Var, range]) -> tuple[dict[Var, int], int]:
    """Offsets and total bytes. Largest first, each takes the lowest offset free all its life."""
    occupancy = Occupancy(max((life.stop for life in lifetimes.values()), default=0))
    offsets: dict[Var, int] = {}
    total = 0
    for var in sorted(lifetimes, key=lambda var: -_room(var)):
        size = round_up(_room(var), ALIGNMENT)
        offsets[var] = _take_lowest(occupancy, lifetimes[var], size)
        total = max(total, offsets[var] + size)
    return offsets, total
