"""Removes copies, by giving source and destination one buffer where neither disturbs the other.

Updates, loops and donation are all lowered with copies, and so are right by construction. This is
what makes them work in place. It is a register allocator's coalescing, on buffers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from staged.ir.graph import Var
from staged.lower.emptiness import MAY_BE_EMPTY
from staged.lower.fusion import Fused
from staged.lower.ordering import Goto, Label, Step


class Buffers:
    """Disjoint sets of values that share a buffer.

    Indexing gives the member that stands for a set. That is its external one, a result or a donated
    argument, if it has one.
    """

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
    launches = [step for step in steps if isinstance(step, Fused)]
    roomy = {var for fused in launches for var, why in fused.reasons.items() if why == MAY_BE_EMPTY}
    copies = [
        fused
        for fused in launches
        if fused.kernel.is_copy
        and fused.reads[0] not in read_only
        and roomy.isdisjoint(fused.buffers)
    ]
    if not copies:
        return steps
    pairs = [[buffers[var] for var in copy.buffers] for copy in copies]
    families = Buffers((), pairs)
    clashes = _clashes(steps, buffers, {v: families[v] for pair in pairs for v in pair}, results)

    def clash(*pair: Var) -> bool:
        first, second = sorted(pair, key=lambda var: len(clashes[var]))
        return any(buffers[other] is second for other in clashes[first])

    for copy in copies:
        first, second = (buffers[var] for var in copy.buffers)
        both_external = first in buffers.external and second in buffers.external
        if not both_external and not clash(first, second):
            buffers.join(first, second)
            fewer, more = sorted((clashes[first], clashes[second]), key=len)
            more |= fewer
            clashes[buffers[first]] = more

    def is_needless(step: Step) -> bool:
        if not isinstance(step, Fused) or not step.kernel.is_copy:
            return False
        return len({buffers[var] for var in step.buffers}) == 1

    return [step for step in steps if not is_needless(step)]


def _clashes(
    steps: list[Step], buffers: Buffers, families: Mapping[Var, Var], results: Collection[Var]
) -> dict[Var, set[Var]]:
    """For each buffer in `families`, those that it cannot be merged with.

    Two clash if one is written while the other is being read, or is still needed. A family is the
    buffers that copies connect. Only those could merge, so no other pair is looked at.
    """

    def among(variables: Iterable[Var]) -> set[Var]:
        return {buffer for var in variables if (buffer := buffers[var]) in families}

    def by_family(variables: Iterable[Var]) -> dict[Var, set[Var]]:
        found = defaultdict(set)
        for var in variables:
            found[families[var]].add(var)
        return found

    clashes: dict[Var, set[Var]] = defaultdict(set)
    needed_at: dict[Label, set[Var]] = defaultdict(set)
    changed = True
    while changed:
        changed, needed = False, by_family(among(results))
        for step in reversed(steps):
            if isinstance(step, Label):
                here = set[Var]().union(*needed.values())
                changed |= here != needed_at[step]
                needed_at[step] = here
            elif isinstance(step, Goto):
                onwards = [] if step.unless is None else [*needed.values(), among([step.unless])]
                needed = by_family(needed_at[step.label].union(*onwards))
            else:
                reads, writes = among(step.reads), among(step.reasons)
                for written in writes:
                    kin = needed[families[written]]
                    disturbed = kin - reads if step.kernel.is_copy else kin | reads | writes
                    for other in disturbed - {written}:
                        clashes[written].add(other)
                        clashes[other].add(written)
                for var in writes:
                    needed[families[var]].discard(var)
                for var in reads:
                    needed[families[var]].add(var)
    return clashes
