"""Cuts a program into stretches that a device can run without asking the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from staged.targets.program import Jump, Launch, Place

_MOST_UNROLLED = 4096  # Launches.
#: Stands for step 0 at the start of a call, since a loop may come back to that step.
ENTRY = -1


class Stretch(NamedTuple):
    """Launches that follow one another whatever the data."""

    #: Positions among the program's steps.
    launches: list[int]
    #: The jump whose flag the host then reads, or else the number of steps.
    stop: int


def stretches(steps: Sequence[Launch | Jump]) -> dict[int, Stretch]:
    """Every stretch, by the step that it starts at. Short loops of known length are unrolled."""
    jumps = {at: s for at, s in enumerate(steps) if isinstance(s, Jump) and s.unless is not None}
    counted = _counted_loops(steps, jumps)
    asked = [(at + 1, jump.to) for at, jump in jumps.items() if at not in counted]
    starts = sorted({ENTRY, *(start for pair in asked for start in pair)})
    return {start: _follow(steps, max(start, 0), counted) for start in starts}


def visited(
    steps: Sequence[Launch | Jump], by_start: Mapping[int, Stretch], is_set: Callable[[Place], bool]
) -> Iterator[int]:
    """The start of each stretch of a call. It must have run before the next is asked for."""
    yield (start := ENTRY)
    while (stop := by_start[start].stop) < len(steps):
        jump = steps[stop]
        assert isinstance(jump, Jump) and jump.unless is not None
        yield (start := stop + 1 if is_set(jump.unless) else jump.to)


def _counted_loops(steps: Sequence[Launch | Jump], jumps: dict[int, Jump]) -> dict[int, int]:
    """The trips of each loop that can be unrolled, by the position of the jump out of it."""
    trips: dict[int, int] = {}
    lengths: dict[int, int] = {}
    for at, jump in sorted(jumps.items(), key=lambda pair: pair[1].to):  # Inner loops end first.
        if jump.trips is not None:
            back = steps[jump.to - 1]
            assert isinstance(back, Jump)
            inside = [step for step in range(back.to, jump.to) if step != at]
            length = (jump.trips + 1) * sum(lengths.get(step, 1) for step in inside)
            if length <= _MOST_UNROLLED and all(s in trips for s in inside if s in jumps):
                trips[at], lengths[at] = jump.trips, length
    return trips


def _follow(steps: Sequence[Launch | Jump], at: int, counted: dict[int, int]) -> Stretch:
    launches, visits = [], Counter[int]()
    while at < len(steps):
        step = steps[at]
        if isinstance(step, Launch):
            launches.append(at)
            at += 1
        elif step.unless is None:
            at = step.to
        elif at in counted:
            visits[at] += 1
            at = at + 1 if visits[at] % (counted[at] + 1) else step.to
        else:
            break
    return Stretch(launches, at)
