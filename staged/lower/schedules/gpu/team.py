"""Invocations of one workgroup that share a job, and add up what each found."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from staged.ir.dtypes import BOOL, FLOAT32, INT32, UINT32, DType
from staged.ir.index import Index, unravel
from staged.ir.sizes import ceil_div
from staged.lower.builder import carrying_nothing
from staged.lower.loops import Memory, Opcode
from staged.lower.numerics import operations
from staged.lower.numerics.bits import is_nan
from staged.lower.schedules.evaluation import Writer
from staged.lower.values import Value

#: The usual size of a workgroup: within every device's limit, and a multiple of most subgroups.
WORKGROUP = 64
_RADIX = 8


class Team:
    """`size` invocations of a workgroup that share one of `jobs`. Each has a `rank` in its team.

    `size` divides `workgroup`. A team's members are neighbours, unless teams are `interleaved`.
    """

    def __init__(
        self, writer: Writer, jobs: int, size: int, workgroup: int, interleaved: bool = False
    ) -> None:
        self._builder = builder = writer.builder
        self._half, self.size, teams = writer.machine.half, size, workgroup // size
        first = builder.workgroups(ceil_div(jobs, teams), workgroup) * teams
        order = -1 if interleaved else 1
        team, self.rank = unravel(builder.member, (teams, size)[::order])[::order]
        self._stride = teams if interleaved else 1
        # A team with no job repeats the last job, since it must reach every barrier.
        self.job = (first + team).clamp(0, jobs - 1)
        self.has_job = builder.within(first + team, jobs)
        self._slots: dict[tuple[DType, int], Memory] = {}

    @property
    def leads(self) -> Value:
        return self._builder.all_of(self.has_job, self._builder.within(self.rank, 1))

    def fold(
        self,
        count: int,
        initial: Sequence[Value],
        step: Callable[[Index, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """Folds over this member's share of `count` items. Neighbours get neighbouring items."""
        builder = self._builder

        def turn(number: Index, values: list[Value]) -> Sequence[Value]:
            item = builder.value_of(number * self.size + self.rank)
            return step(builder.as_index(item, count), values)

        return builder.fold((count + self.size - 1 - self.rank) // self.size, initial, turn)

    def each(self, count: int, body: Callable[[Index], None]) -> None:
        self.fold(count, [], carrying_nothing(body))

    def combined(self, own: Value, combiner: str, dtype: DType, by_subgroups: bool) -> Value:
        """Combines the members' `own` values for all. The whole workgroup must call it together."""
        builder = self._builder
        if dtype == BOOL:
            extreme = "max" if combiner in ("add", "max") else "min"
            return self.combined(own.as_number(UINT32), extreme, UINT32, by_subgroups).ne(0)

        def combine(a: Value, b: Value) -> Value:
            return operations.apply(combiner, (a, b), dtype, self._half)

        key = own.dtype, own.lanes
        if key not in self._slots:
            self._slots[key] = builder.scratch(own.dtype, builder.workgroup * own.lanes, True)
        # Vulkan does not say which members form a subgroup, so the team must be all of them.
        if by_subgroups and self.size == builder.workgroup and dtype in (FLOAT32, INT32, UINT32):
            total = self._by_subgroups(_across_subgroup(own, combiner), self._slots[key], combine)
        else:
            total = self._by_tree(own, self._slots[key], combine)
        builder.barrier()  # Before the slots are used again.
        return total

    def _by_subgroups(
        self, partial: Value, slots: Memory, combine: Callable[[Value, Value], Value]
    ) -> Value:
        """Combines the subgroups' results, whatever their size: Intel's vary between shaders."""
        builder, lanes = self._builder, partial.lanes
        own = builder.as_index(builder.emit(Opcode.SUBGROUP, INT32, 1), self.size)
        others = builder.as_index(builder.emit(Opcode.SUBGROUPS, INT32, 1) - 1, self.size)
        with builder.when(builder.emit(Opcode.LEADS, BOOL, 1)):
            builder.store(slots, own * lanes, partial)
        builder.barrier()
        (total,) = builder.fold(
            others,
            [builder.load(slots, Index(), lanes)],
            lambda at, so_far: [combine(so_far[0], builder.load(slots, (at + 1) * lanes, lanes))],
        )
        return total

    def _by_tree(
        self, own: Value, slots: Memory, combine: Callable[[Value, Value], Value]
    ) -> Value:
        builder, lanes, left = self._builder, own.lanes, self.size

        def slot(rank: Index | int) -> Index:
            return (builder.member + (rank - self.rank) * self._stride) * lanes

        def gathered(ranks: Sequence[Index | int]) -> Value:
            return functools.reduce(combine, (builder.load(slots, slot(r), lanes) for r in ranks))

        builder.store(slots, slot(self.rank), own)
        builder.barrier()
        while left > _RADIX:
            left //= _RADIX
            with builder.when(builder.within(self.rank, left)):
                partial = gathered([self.rank + at * left for at in range(_RADIX)])
                builder.store(slots, slot(self.rank), partial)
            builder.barrier()
        return gathered(range(left))


def _across_subgroup(x: Value, combiner: str) -> Value:
    if combiner == "min":
        return -_across_subgroup(-x, "max") if x.dtype == FLOAT32 else ~_across_subgroup(~x, "max")
    if combiner != "max" or x.dtype != FLOAT32:
        return x.builder.emit_here(Opcode.ACROSS_SUBGROUP, x, x, detail=combiner)

    # The device's own maximum loses NaN, so floats become integers in the same order.
    def flipped(bits: Value) -> Value:
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    ordered = is_nan(x).select(0x7FFFFFFF, flipped(x.bitcast(INT32)))
    return flipped(_across_subgroup(ordered, "max")).bitcast(FLOAT32)
