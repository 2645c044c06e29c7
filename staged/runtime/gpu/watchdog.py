"""Cuts launches into submissions so short that no driver takes them for a hang.

Windows resets a GPU after two seconds. Time is not measured, as the first call must be safe too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

#: The operations in one submission, by the kind of device: a fraction of a second on a slow one.
MOST_WORK = {"discrete": 2**36, "software": 2**31}
_MOST_WORK_ELSEWHERE = 2**33
#: The instructions that may follow one another, since more invocations do not hasten those.
MOST_STEPS = 2**24


class Cost(NamedTuple):
    """What one launch takes in one call."""

    work: int
    steps: int
    groups: tuple[int, int, int]


class Piece(NamedTuple):
    """A launch, or those of its workgroups that have these numbers along the first axis."""

    #: Its position among the launches that were divided.
    launch: int
    part: range | None = None


def most_work(kind: str) -> int:
    return MOST_WORK.get(kind, _MOST_WORK_ELSEWHERE)


def submissions(costs: Sequence[Cost], budget: int) -> list[list[Piece]]:
    """Keeps the order, and divides only a launch that is past the budget. There is at least one."""
    found: list[list[Piece]] = [[]]
    used = 0.0
    for launch, (work, steps, groups) in enumerate(costs):
        whole = range(groups[0])
        each = max(len(whole) // math.ceil(work / budget), 1) if work > budget else 0
        for part in [whole[at : at + each] for at in whole[::each]] if each else [None]:
            share = len(part) / len(whole) if part else 1
            cost = max(share * work / budget, min(steps, work) / MOST_STEPS)
            if found[-1] and used + cost > 1:
                found.append([])
                used = 0
            found[-1].append(Piece(launch, part))
            used += cost
    return found
