"""Puts a loop of small kernels into one launch, since a launch would cost more than its work.

A launch makes a bounded number of trips, so a loop of launches remains around it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from staged.ir.graph import Var
from staged.ir.sizes import ceil_div, most, symbols_in, varies
from staged.lower.coalescing import Buffers
from staged.lower.fusion import Fused, move
from staged.lower.fusion.blocks import kernel_of
from staged.lower.guarding import GuardBuffers
from staged.lower.kernel import Buffer, Kernel, reindexed
from staged.lower.looped import Body, Branch, Loop, Looped
from staged.lower.ordering import Goto, Label, Step

#: What one workgroup does in about the time that a launch takes.
_SMALL_WORK = 2**17
_SCRATCH_BYTES = 8192
_MOST_STAGES = 64
#: Fewer would not repay compiling a larger shader.
_FEWEST_TRIPS = 8


class _Nest(NamedTuple):
    """A loop's test and body, or a branch's two sides, with the jump that decides."""

    jump: Goto
    halves: tuple[list[Fused | _Nest], list[Fused | _Nest]]
    #: Its positions among the steps.
    span: range
    is_loop: bool


def fuse_small_loops(
    steps: Sequence[Step],
    buffers: Buffers,
    guard: GuardBuffers,
    most_turns: Callable[[Looped], int],
) -> list[Step]:
    """`most_turns` is given a launch of one turn, and is 0 if the target cannot run that."""
    uses, new = Counter(buffers[var] for step in steps for var in _used(step)), list(steps)

    def visit(parts: Sequence[Fused | _Nest]) -> None:
        for nest in (part for part in reversed(parts) if isinstance(part, _Nest)):
            inside = [steps[at] for at in nest.span]
            is_small = nest.is_loop and _is_small(nest, guard)
            merger = _Merger(nest, inside, buffers, guard, uses) if is_small else None
            if merger and merger.agrees and (turns := most_turns(merger.looped(1))):
                new[nest.span.start : nest.span.stop] = merger.steps(turns)
            else:
                visit(nest.halves[0] + nest.halves[1])

    visit(_nested(steps))
    return new


def _used(step: Step) -> Sequence[Var]:
    if isinstance(step, Fused):
        return step.buffers
    return [step.unless] if isinstance(step, Goto) and step.unless else []


def _nested(steps: Sequence[Step]) -> list[Fused | _Nest]:
    """Undoes the jumps that `staged.lower.ordering` wrote. Each label has just one."""
    labels = {step: at for at, step in enumerate(steps) if isinstance(step, Label)}
    jumps = {at: step for at, step in enumerate(steps) if isinstance(step, Goto)}
    origins = {labels[jump.label]: at for at, jump in jumps.items()}

    def parse(at: int, stop: int) -> list[Fused | _Nest]:
        parts: list[Fused | _Nest] = []
        while at < stop:
            if isinstance(step := steps[at], Fused):
                parts.append(step)
                end = at
            elif isinstance(step, Label):
                leave = origins[end := origins[at] + 1]
                halves = parse(at + 1, leave), parse(leave + 1, end - 1)
                parts.append(_Nest(jumps[leave], halves, range(at, end + 1), is_loop=True))
            else:
                end = labels[jumps[(middle := labels[step.label]) - 1].label]
                halves = parse(at + 1, middle - 1), parse(middle + 1, end)
                parts.append(_Nest(step, halves, range(at, end + 1), is_loop=False))
            at = end + 1
        return parts

    return parse(0, len(steps))


def _within(nest: _Nest) -> Iterator[Fused | _Nest]:
    for part in nest.halves[0] + nest.halves[1]:
        yield part
        if isinstance(part, _Nest):
            yield from _within(part)


def _is_small(loop: _Nest, guard: GuardBuffers) -> bool:
    if loop.jump.trips is not None and most(loop.jump.trips) < _FEWEST_TRIPS:
        return False
    parts = list(_within(loop))
    if any(isinstance(x, _Nest) and x.is_loop and x.jump.trips is None for x in parts):
        return False
    launches = [part for part in parts if isinstance(part, Fused)]
    if any(not isinstance(x.kernel, Kernel) or x.kernel.measured for x in launches):
        return False
    # The guard's launches are given other values for the sizes.
    if any(x in guard.launches and any(symbols_in(x.kernel)) for x in launches):
        return False
    works = [most(fused.kernel.work) for fused in launches]
    return len(works) <= _MOST_STAGES and sum(works) <= _SMALL_WORK * len(works)


class _Merger:
    """Numbers the buffers of one loop's launches together, with the small ones in scratch."""

    def __init__(
        self,
        loop: _Nest,
        steps: Sequence[Step],
        buffers: Buffers,
        guard: GuardBuffers,
        uses: Counter[Var],
    ) -> None:
        self._loop, self._steps, self._buffers = loop, steps, buffers
        self._launches = launches = [step for step in steps if isinstance(step, Fused)]
        seen = {
            (buffers[var], declared): None
            for fused in launches
            for var, declared in zip(fused.buffers, kernel_of(fused).buffers, strict=True)
        }
        declared = dict(seen.keys())
        #: Whether the kernels read each buffer as one type.
        self.agrees = len(declared) == len(seen)
        self._written = {buffers[v]: why for x in launches for v, why in x.reasons.items()}
        local = _fitting({var: declared[var] for var in self._written if var not in guard.parts})
        inside = Counter(buffers[v] for x in steps if x is not loop.jump for v in _used(x))
        # What lives from trip to trip was written before the loop, so this finds it.
        temporary = {v for v in local if inside[v] == uses[v] and v not in buffers.external}
        self._bound = [var for var in declared if var not in temporary]
        self._declared = tuple(declared[var] for var in (*self._bound, *local))
        self._numbers = {var: at for at, var in enumerate([*self._bound, *local])}
        self._kept = [var for var in local if var not in temporary]

    def _renumbered(self, kernel: Kernel, numbers: Sequence[int]) -> Kernel:
        moved = reindexed(kernel, {}, access=lambda buffer, index: (numbers[buffer], index))
        return replace(moved, buffers=self._declared)

    def _number(self, var: Var | None) -> int:
        assert var is not None
        return self._numbers[self._buffers[var]]

    def _body(self, parts: Sequence[Fused | _Nest]) -> Body:
        body: list[Kernel | Loop | Branch] = []
        for part in parts:
            if isinstance(part, Fused):
                body.append(
                    self._renumbered(kernel_of(part), list(map(self._number, part.buffers)))
                )
                continue
            (first, second), flag = map(self._body, part.halves), self._number(part.jump.unless)
            turns = most(part.jump.trips or 0) + 1
            body.append(
                Loop(first, flag, second, turns) if part.is_loop else Branch(first, flag, second)
            )
        return tuple(body)

    def _copies(self, order: int) -> Iterator[Kernel]:
        """Into scratch, or with an `order` of -1 back out of it."""
        for var in self._kept:
            kernel = kernel_of(move(var, var, ""))
            yield self._renumbered(kernel, [self._bound.index(var), self._numbers[var]][::order])

    def looped(self, turns: int) -> Looped:
        (loop,), trips = self._body([self._loop]), self._loop.jump.trips
        assert isinstance(loop, Loop)
        body: Body = (*self._copies(1), Loop(*loop[:3], turns), *self._copies(-1))
        made = 0 if trips is None or varies(trips) else trips
        return Looped(body, len(self._bound), Fraction(made, (made // turns + 1) * turns))

    def steps(self, turns: int) -> list[Step]:
        (top, *_, back, end), jump = self._steps, self._loop.jump
        if jump.trips is not None:  # The last turn finds that the loop is over.
            turns = ceil_div(needed := most(jump.trips) + 1, ceil_div(needed, turns))
            jump = replace(jump, trips=jump.trips // turns)
        reasons = {var: self._written[var] for var in self._bound if var in self._written}
        sources = tuple(dict.fromkeys(line for fused in self._launches for line in fused.sources))
        launch = Fused(self.looped(turns), tuple(self._bound), reasons, sources)
        return [launch] if jump.trips == 0 else [top, launch, jump, back, end]


def _fitting(candidates: dict[Var, Buffer]) -> list[Var]:
    """The smallest, for as long as there is room."""
    found, room = [], _SCRATCH_BYTES
    for var in sorted(candidates, key=lambda var: most(candidates[var].size)):
        buffer = candidates[var]
        room -= most(buffer.size) * max(buffer.dtype.itemsize, 4)
        if room >= 0 and not varies(buffer.size) and buffer.size:
            found.append(var)
    return found
