"""Lets products that share their left operand run as one launch, with no barrier between them.

Each keeps its own kernel, weights and epilogue, and their tasks are dealt out together. So the
queries, keys and values of one token keep every thread busy, though each has only a few tasks.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from staged.ir.graph import Var
from staged.lower.coalescing import Buffers
from staged.lower.fusion import Fused
from staged.lower.fusion.blocks import left_operand
from staged.lower.kernel import Kernel
from staged.lower.ordering import Step


def join_products(steps: Sequence[Step], buffers: Buffers) -> list[Step]:
    """The steps, reordered so that such products are neighbours, and marked."""
    done: list[Step] = []
    pending = list(reversed(steps))
    while pending:
        step = pending.pop()
        done += _with_siblings(step, pending, buffers) if _operand(step) else [step]
    return done


def _operand(step: Step) -> list[Var]:
    is_product = isinstance(step, Fused) and isinstance(step.kernel, Kernel) and step.kernel.panel
    return left_operand(step) if is_product and isinstance(step, Fused) else []


def _with_siblings(first: Step, pending: list[Step], buffers: Buffers) -> list[Fused]:
    """The group, after the launches between its members that need not wait for it.

    They are taken from `pending`, whose last is the next.
    """
    assert isinstance(first, Fused)
    group, before, after = [first], list[Fused](), list[Fused]()
    read, written = set[Var](), set[Var]()

    def hold(launch: Fused) -> None:
        read.update(buffers[var] for var in launch.reads)
        written.update(buffers[var] for var in launch.reasons)

    def must_wait(launch: Fused) -> bool:
        is_written = any(buffers[var] in written for var in (*launch.buffers, *launch.reasons))
        return is_written or any(buffers[var] in read for var in launch.reasons)

    hold(first)
    taken = 0, 0, 0
    launches = (step if isinstance(step, Fused) else None for step in reversed(pending))
    for count, launch in enumerate(itertools.takewhile(bool, launches), 1):
        assert launch is not None
        if not _operand(launch):
            (after if (waits := must_wait(launch)) else before).append(launch)
            if waits:
                hold(launch)
        elif _operand(launch) == _operand(first) and not must_wait(launch):
            group.append(replace(launch, joins=True))
            hold(launch)
            taken = count, len(before), len(after)
        else:
            break
    pending[len(pending) - taken[0] :] = reversed(after[: taken[2]])
    return [*before[: taken[1]], *group]
