"""Invocations of one workgroup that share a job, and add up what each found."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from staged.ir.dtypes import BOOL, FLOAT32, INT32, UINT32, DType
from staged.ir.index import Index, unravel
from staged.ir.sizes import ceil_div
from staged.lower.builder import Builder, carrying_nothing
from staged.lower.loops import Memory, Opcode
from staged.lower.numerics import operations
from staged.lower.numerics.bits import is_nan
from staged.lower.schedules.evaluation import Writer
from staged.lower.values import Value

#: The usual size of a workgroup: within every device's limit, and a multiple of most subgroups.
WORKGROUP = 64
_RADIX = 8
_SMALLEST_WORKGROUP = 16
_Combine = Callable[[list[Value], list[Value]], list[Value]]


class _Slots(NamedTuple):
    """Shared memory with room for some `vectors` from each invocation."""

    builder: Builder
    memory: Memory
    lanes: int
    vectors: int

    def _places(self, slot: Index) -> list[Index]:
        return [(slot + at * self.builder.workgroup) * self.lanes for at in range(self.vectors)]

    def load(self, slot: Index) -> list[Value]:
        return [self.builder.load(self.memory, at, self.lanes) for at in self._places(slot)]

    def store(self, slot: Index, values: Sequence[Value]) -> None:
        for at, value in zip(self._places(slot), values, strict=True):
            self.builder.store(self.memory, at, value)


def workgroup_for(team: int, by_subgroups: bool) -> int:
    """A team that is large enough gets a workgroup to itself, which subgroup operations need."""
    return team if by_subgroups and team >= _SMALLEST_WORKGROUP else WORKGROUP


class Team:
    """`size` invocations of a workgroup that share one of `jobs`. Each has a `rank` in its team.

    `size` divides `workgroup`, or the launch's own if it has one. A team's members are neighbours,
    unless teams are `interleaved`.
    """

    def __init__(
        self, writer: Writer, jobs: int, size: int, workgroup: int, interleaved: bool = False
    ) -> None:
        self._builder = builder = writer.builder
        workgroup = builder.workgroup or workgroup
        self._half, self.size, teams = writer.machine.half, size, workgroup // size
        first = builder.workgroups(ceil_div(jobs, teams), workgroup) * teams
        order = -1 if interleaved else 1
        team, self.rank = unravel(builder.member, (teams, size)[::order])[::order]
        self._stride = teams if interleaved else 1
        # A team with no job repeats the last job, since it must reach every barrier.
        self.job = (first + team).clamp(0, jobs - 1)
        self.has_job = builder.within(first + team, jobs)
        self._slots: dict[tuple[DType, int, int], _Slots] = {}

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

    def combined(
        self, own: Sequence[Value], combiner: str, dtype: DType, by_subgroups: bool
    ) -> list[Value]:
        """Combines each of the members' `own` values. The whole workgroup must call it together."""
        builder = self._builder
        if dtype == BOOL:
            extreme = "max" if combiner in ("add", "max") else "min"
            numbers = [x.as_number(UINT32) for x in own]
            return [x.ne(0) for x in self.combined(numbers, extreme, UINT32, by_subgroups)]

        def combine(a: list[Value], b: list[Value]) -> list[Value]:
            return [
                operations.apply(combiner, x, dtype, self._half) for x in zip(a, b, strict=True)
            ]

        key = own[0].dtype, own[0].lanes, len(own)
        if key not in self._slots:
            memory = builder.scratch(key[0], builder.workgroup * key[1] * key[2], True)
            self._slots[key] = _Slots(builder, memory, *key[1:])
        # Vulkan does not say which members form a subgroup, so the team must be all of them.
        if by_subgroups and self.size == builder.workgroup and dtype in (FLOAT32, INT32, UINT32):
            partial = [_across_subgroup(x, combiner) for x in own]
            totals = self._by_subgroups(partial, self._slots[key], combine)
        else:
            totals = self._by_tree(own, self._slots[key], combine)
        builder.barrier()  # Before the slots are used again.
        return totals

    def _by_subgroups(self, partial: list[Value], slots: _Slots, combine: _Combine) -> list[Value]:
        """Combines the subgroups' results, whatever their size: Intel's vary between shaders."""
        builder = self._builder
        own = builder.as_index(builder.emit(Opcode.SUBGROUP, INT32, 1), self.size)
        others = builder.as_index(builder.emit(Opcode.SUBGROUPS, INT32, 1) - 1, self.size)
        with builder.when(builder.emit(Opcode.LEADS, BOOL, 1)):
            slots.store(own, partial)
        builder.barrier()
        return builder.fold(
            others, slots.load(Index()), lambda at, so_far: combine(so_far, slots.load(at + 1))
        )

    def _by_tree(self, own: Sequence[Value], slots: _Slots, combine: _Combine) -> list[Value]:
        builder, left = self._builder, self.size

        def slot(rank: Index | int) -> Index:
            return builder.member + (rank - self.rank) * self._stride

        def gathered(ranks: Sequence[Index | int]) -> list[Value]:
            return functools.reduce(combine, (slots.load(slot(rank)) for rank in ranks))

        slots.store(slot(self.rank), own)
        builder.barrier()
        while left > _RADIX:
            left //= _RADIX
            with builder.when(builder.within(self.rank, left)):
                slots.store(
                    slot(self.rank), gathered([self.rank + n * left for n in range(_RADIX)])
                )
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
