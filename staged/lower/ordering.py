"""Puts launches in order, and within the loops and branches that need them.

A kernel goes into the innermost region that holds all of its readers, so a branch not taken costs
nothing. It then leaves every loop that its values do not depend on. A small read of a
buffer runs before the update that overwrites it, if it can.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from staged.ir.graph import Graph, Node, Var
from staged.lower import flattening
from staged.lower.fusion import Fused, move
from staged.lower.overwriting import Overwrites
from staged.ops import views


@dataclass(frozen=True, eq=False)
class Label:
    """A place among the steps that a `Goto` can jump to."""


@dataclass(frozen=True)
class Goto:
    """A jump to a label."""

    label: Label
    #: Jumps only where this int32 is 0. None jumps always.
    unless: Var | None = None
    trips: int | None = None


Step: TypeAlias = Fused | Goto | Label
_Unit: TypeAlias = Fused | Node


@dataclass(eq=False)
class _Region:
    """A run of steps: the whole program, one side of a branch, or a loop's test or body."""

    parent: _Region | None = None
    #: The place of its loop or branch in the order of all units.
    position: int = 0
    #: If this region is a loop's test, that loop's number. The body is a region inside the test.
    loop: int | None = None
    #: What runs in it, last first.
    units: list[_Unit] = field(default_factory=list)

    def path(self) -> list[_Region]:
        """This region and those around it, from the inside out."""
        return [self, *(self.parent.path() if self.parent else ())]


def order_steps(
    graph: Graph, launches: Sequence[Fused], overwrites: Overwrites
) -> tuple[list[Step], list[tuple[Var, ...]]]:
    """The steps, and the sets of values that must be one buffer."""
    markers = [
        node for node in graph.nodes if node.primitive in (flattening.loop, flattening.branch)
    ]
    position = {var: at for at, node in enumerate(graph.nodes) for var in node.outputs}
    units: list[_Unit] = [*launches, *markers]
    units.sort(key=lambda unit: min(position[var] for var in _written(unit)))
    loops = flattening.loops_around(graph)
    precedes = _reads_before_updates(_in_dependency_order(units, {}), overwrites, loops)
    placer = _Placer(graph, loops)
    for at, unit in reversed(list(enumerate(_in_dependency_order(units, precedes)))):
        placer.place(unit, at, precedes.get(unit, ()))
    shared: list[tuple[Var, ...]] = [
        (result, *parts)
        for node in markers
        for result, parts in zip(node.outputs, flattening.parts(node), strict=True)
    ]
    shared += [
        (var, fused.overwrites) for fused in launches if fused.overwrites for var in fused.reasons
    ]
    return list(placer.steps(placer.top)), shared


def _read(unit: _Unit) -> Sequence[Var]:
    return unit.inputs if isinstance(unit, Node) else unit.reads


def _written(unit: _Unit) -> Sequence[Var]:
    return unit.outputs if isinstance(unit, Node) else list(unit.reasons)


def _reads_before_updates(
    units: list[_Unit], overwrites: Overwrites, loops: Mapping[Var, frozenset[int]]
) -> dict[_Unit, list[Var]]:
    """For each small read, the copies that it should precede since they are then updated.

    It precedes only those that come after every such copy, loop and watch that it depends on. So no
    cycle can form, and nothing that may hang or raise an alarm is drawn out of its branch.
    """
    reads = set(overwrites.reads)
    copies = {copy for found in overwrites.copies.values() for copy in found}
    latest: dict[Var, int] = {}
    for at, unit in enumerate(units):
        stays = unit.primitive is flattening.loop if isinstance(unit, Node) else unit.kernel.watched
        inherited = max((latest.get(var, -1) for var in _read(unit)), default=-1)
        counts = stays or not copies.isdisjoint(_written(unit))
        latest.update(dict.fromkeys(_written(unit), at if counts else inherited))
    return {
        unit: [
            copy
            for buffer in _read(unit)
            for copy in overwrites.copies.get(buffer, ())
            if latest[var] < latest.get(copy, -1) and loops[var] <= loops[buffer]
        ]
        for unit in units
        for var in reads.intersection(_written(unit))
    }


def _in_dependency_order(units: list[_Unit], precedes: Mapping[_Unit, list[Var]]) -> list[_Unit]:
    """Program order, except that what reads only inputs waits until it is needed."""
    writers = {var: at for at, unit in enumerate(units) for var in _written(unit)}
    needs = [[writers[var] for var in _read(unit) if var in writers] for unit in units]
    for at, unit in enumerate(units):
        for var in precedes.get(unit, ()):
            needs[writers[var]].append(at)
    order: dict[int, None] = {}
    stack = sorted(range(len(units)), key=lambda at: (not needs[at], at), reverse=True)
    while stack:
        waiting = [at for at in needs[stack[-1]] if at not in order]
        if waiting:
            stack += sorted(waiting, reverse=True)
        else:
            order[stack.pop()] = None
    return [units[at] for at in order]


class _Placer:
    """Assigns launches and markers to regions, last first, so that readers are placed already."""

    def __init__(self, graph: Graph, loops: Mapping[Var, frozenset[int]]) -> None:
        self.top = _Region()
        self._loops = loops
        self._placed: dict[Var, tuple[_Region, int]] = {}
        self._pinned = {node.output for node in graph.nodes if node.primitive is views.copy}
        self._read_in: dict[Var, set[_Region]] = defaultdict(set)
        for var in graph.outputs:
            self._read_in[var].add(self.top)
        self._inside: dict[Node, tuple[_Region, _Region]] = {}

    def _ahead_of(self, var: Var, region: _Region) -> _Region:
        """`region`, or if that runs after `var` is written, the innermost region around both."""
        theirs, position = self._placed[var]
        ours, around = region.path(), theirs.path()
        common = next(outer for outer in ours if outer in around)
        if common is not theirs:
            position = around[around.index(common) - 1].position
        is_later = common is not region and ours[ours.index(common) - 1].position > position
        return common if is_later else region

    def place(self, unit: _Unit, position: int, precedes: Sequence[Var]) -> None:
        written = _written(unit)
        paths = [region.path() for var in written for region in self._read_in[var]]
        if not paths:  # Its readers were all empty.
            return
        region = next(region for region in paths[0] if all(region in path for path in paths))
        for var in precedes:
            region = self._ahead_of(var, region) if var in self._placed else region
        if self._pinned.isdisjoint(written):
            for outer in region.path():
                if outer.loop in self._loops[written[0]]:
                    break
                if outer.loop is not None and outer.parent is not None:
                    region = outer.parent
        region.units.append(unit)
        self._placed.update(dict.fromkeys(written, (region, position)))

        count = len(written)
        if isinstance(unit, Fused):
            regions = [region] * len(unit.reads)
        elif unit.primitive is flattening.loop:
            test = _Region(region, position, unit.params["loop"])
            self._inside[unit] = test, body = test, _Region(test, position)
            regions = [region] * 2 * count + [body] * count + [test]
        else:
            self._inside[unit] = first, second = (
                _Region(region, position),
                _Region(region, position),
            )
            regions = [first] * count + [second] * count + [region]
        for var, where in zip(_read(unit), regions, strict=True):
            self._read_in[var].add(where)

    def steps(self, region: _Region) -> Iterator[Step]:
        for unit in reversed(region.units):
            if isinstance(unit, Fused):
                yield unit
                continue
            (first, second), other, end = self._inside[unit], Label(), Label()
            if unit.primitive is flattening.branch:
                yield Goto(other, unless=unit.inputs[-1])
                yield from [*self.steps(first), Goto(end), other, *self.steps(second), end]
                continue
            count = len(unit.outputs)
            pairs = zip(unit.inputs[2 * count : -1], unit.inputs[count : 2 * count], strict=True)
            yield other
            yield from self.steps(first)
            yield Goto(end, unless=unit.inputs[-1], trips=unit.params["trips"])
            yield from self.steps(second)
            # The carried values change only now, as each new one may have read any old one.
            yield from (move(new, old, "carried by a loop") for new, old in pairs if new.type.size)
            yield Goto(other)
            yield end
