"""Removes copies, by giving source and destination one buffer where neither disturbs the other.

Updates, loops and donation are all lowered with copies, and so are right by construction. This is
what makes them work in place. It is a register allocator's coalescing, on buffers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from staged.ir.graph import Var
from staged.lower.fusion import Fused
from staged.lower.ordering import Goto, Label, Step


class Buffers:
    """Which values share a buffer. Each set is known by one member: its external one, if any."""

    def __init__(self, external: Collection[Var], shared: Iterable[Sequence[Var]]) -> None:
        self.external = external
        self._parents: dict[Var, Var] = {}
        for first, *others in shared:
            for other in others:
                self.join(first, other)

    def __getitem__(self, var: Var) -> Var:
        root = var
        while root in self._parents:
            root = self._parents[root]
        while var is not root:
            self._parents[var], var = root, self._parents[var]
        return root

    def join(self, first: Var, second: Var) -> None:
        kept, absorbed = sorted(
            (self[first], self[second]), key=lambda var: var not in self.external
        )
        if absorbed is not kept:
            self._parents[absorbed] = kept


def remove_copies(
    steps: list[Step], buffers: Buffers, read_only: Collection[Var], results: Collection[Var]
) -> list[Step]:
    copies = [
        step
        for step in steps
        if isinstance(step, Fused) and step.kernel.is_copy and step.reads[0] not in read_only
    ]
    if not copies:
        return steps
    clashes = _clashes(steps, buffers, {buffers[v] for c in copies for v in c.buffers}, results)
    for copy in copies:
        first, second = (buffers[var] for var in copy.buffers)
        both_external = first in buffers.external and second in buffers.external
        if not both_external and not any(buffers[other] is second for other in clashes[first]):
            buffers.join(first, second)
            clashes[buffers[first]] = clashes[first] | clashes[second]

    def is_needless(step: Step) -> bool:
        if not isinstance(step, Fused) or not step.kernel.is_copy:
            return False
        return len({buffers[var] for var in step.buffers}) == 1

    return [step for step in steps if not is_needless(step)]


def _clashes(
    steps: list[Step], buffers: Buffers, candidates: set[Var], results: Collection[Var]
) -> dict[Var, set[Var]]:
    """Pairs of which one is written while the other is being read, or is still needed."""

    def among(variables: Iterable[Var]) -> set[Var]:
        return candidates.intersection(buffers[var] for var in variables)

    clashes: dict[Var, set[Var]] = defaultdict(set)
    needed_at: dict[Label, set[Var]] = defaultdict(set)
    changed = True
    while changed:
        changed, needed = False, among(results)
        for step in reversed(steps):
            if isinstance(step, Label):
                changed |= needed != needed_at[step]
                needed_at[step] = set(needed)
            elif isinstance(step, Goto):
                onwards = set() if step.unless is None else needed | among([step.unless])
                needed = onwards | needed_at[step.label]
            else:
                reads, writes = among(step.reads), among(step.reasons)
                disturbed = needed - reads if step.kernel.is_copy else needed | reads | writes
                for written in writes:
                    for other in disturbed - {written}:
                        clashes[written].add(other)
                        clashes[other].add(written)
                needed = needed - writes | reads
    return clashes
