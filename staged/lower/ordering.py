"""Puts launches in order, and within the loops and branches that need them.

A kernel goes into the innermost region that holds all of its readers, so a branch not taken costs
nothing. It then leaves every loop that its values do not depend on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from staged.ir.graph import Graph, Node, Var
from staged.lower import flattening
from staged.lower.fusion import Fused, move
from staged.ops import views


@dataclass(frozen=True, eq=False)
class Label:
    pass


@dataclass(frozen=True)
class Goto:
    label: Label
    #: Jumps only where this int32 is 0. None jumps always.
    unless: Var | None = None
    trips: int | None = None


Step: TypeAlias = Fused | Goto | Label
_Unit: TypeAlias = Fused | Node


@dataclass(eq=False)
class _Region:
    parent: _Region | None = None
    #: The loop, if this is its test. Its body is a region within that.
    loop: int | None = None
    #: In reverse order.
    units: list[_Unit] = field(default_factory=list)

    def path(self) -> list[_Region]:
        """From here outwards."""
        return [self, *(self.parent.path() if self.parent else ())]


def order_steps(
    graph: Graph, launches: Sequence[Fused]
) -> tuple[list[Step], list[tuple[Var, ...]]]:
    """The steps, and the sets of values that must be one buffer."""
    markers = [
        node for node in graph.nodes if node.primitive in (flattening.loop, flattening.branch)
    ]
    position = {var: at for at, node in enumerate(graph.nodes) for var in node.outputs}
    units: list[_Unit] = [*launches, *markers]
    units.sort(key=lambda unit: min(position[var] for var in _written(unit)))
    placer = _Placer(graph)
    for unit in reversed(_in_dependency_order(units)):
        placer.place(unit)
    shared = [
        (result, *placer.parts(node)[at])
        for node in markers
        for at, result in enumerate(node.outputs)
    ]
    shared += [
        (var, fused.overwrites) for fused in launches if fused.overwrites for var in fused.reasons
    ]
    return list(placer.steps(placer.top)), shared


def _written(unit: _Unit) -> Sequence[Var]:
    return unit.outputs if isinstance(unit, Node) else list(unit.reasons)


def _in_dependency_order(units: list[_Unit]) -> list[_Unit]:
    """Program order, except that what reads only inputs waits until it is needed."""
    writers = {var: at for at, unit in enumerate(units) for var in _written(unit)}
    reads = [unit.inputs if isinstance(unit, Node) else unit.reads for unit in units]
    needs = [[writers[var] for var in variables if var in writers] for variables in reads]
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
    """Takes the units last first, so that each one's readers have their regions already."""

    def __init__(self, graph: Graph) -> None:
        self.top = _Region()
        self._loops = flattening.loops_around(graph)
        self._pinned = {node.output for node in graph.nodes if node.primitive is views.copy}
        self._read_in: dict[Var, set[_Region]] = defaultdict(set)
        for var in graph.outputs:
            self._read_in[var].add(self.top)
        self._inside: dict[Node, tuple[_Region, _Region]] = {}

    @staticmethod
    def parts(node: Node) -> list[tuple[Var, ...]]:
        """For each result, a loop's initial and carried values, or a branch's two."""
        count = len(node.outputs)
        return list(zip(node.inputs[:count], node.inputs[count : 2 * count], strict=True))

    def place(self, unit: _Unit) -> None:
        written = _written(unit)
        paths = [region.path() for var in written for region in self._read_in[var]]
        if not paths:  # Its readers were all empty.
            return
        region = next(region for region in paths[0] if all(region in path for path in paths))
        if self._pinned.isdisjoint(written):
            for outer in region.path():
                if outer.loop in self._loops[written[0]]:
                    break
                if outer.loop is not None and outer.parent is not None:
                    region = outer.parent
        region.units.append(unit)

        if isinstance(unit, Fused):
            reads = [(var, region) for var in unit.reads]
        elif unit.primitive is flattening.loop:
            test = _Region(region, unit.params["loop"])
            self._inside[unit] = test, body = test, _Region(test)
            count = len(written)
            reads = list(
                zip(unit.inputs, [region] * 2 * count + [body] * count + [test], strict=True)
            )
        else:
            self._inside[unit] = first, second = _Region(region), _Region(region)
            count = len(written)
            reads = list(
                zip(unit.inputs, [first] * count + [second] * count + [region], strict=True)
            )
        for var, where in reads:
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
            # Only after all of them are computed, as each may read any carried value.
            yield from (move(new, old, "carried by a loop") for new, old in pairs if new.type.size)
            yield Goto(other)
            yield end
