"""The backward pass of fusion: decides which values are stored, and records why.

Each value collects demands: the elements of it that kernels read. A value that is computed in
place hands its demands on to its operands, through its index rule.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from staged.ir.dtypes import is_integer
from staged.ir.graph import Graph, Node, Var
from staged.ir.index import Coords, axes_of, volume
from staged.ir.primitive import Kind
from staged.ir.sizes import is_within, most
from staged.lower.fusion.anchors import Anchors, only_moves
from staged.lower.fusion.bindings import Bindings
from staged.lower.fusion.group import Group
from staged.lower.layout import Layouts
from staged.lower.probe import AxisPool, NodeElement
from staged.ops import contractions, elementwise
from staged.ops.guard import must_stay, watch

_CHEAP = 4  # Recomputing this many instructions costs less than a store and a load.
_MOST_COPIES = 8
_LONGEST_INDEX = 1000  # In characters. Reshapes between transposes double an index each time.


class Demand(NamedTuple):
    """One element of a value, at `coords`, that the kernel of `group` reads."""

    group: Group
    coords: Coords
    #: Whether a register tile reads it. That does so many times, so the value must be stored.
    feeds_tile: bool = False


class Placement:
    """For each value that is stored, the group that writes it and the reason."""

    def __init__(
        self, graph: Graph, anchors: Anchors, layouts: Layouts, bindings: Bindings
    ) -> None:
        self.layouts, self._bindings = layouts, bindings
        self.owners: dict[Var, Group] = {}
        self.reasons: dict[Var, str] = {}
        self._anchors = anchors
        self._demands: dict[Var, dict[Demand, None]] = defaultdict(dict)
        self._producers = {var: node for node in graph.nodes for var in node.outputs}
        self._in_epilogue: set[Var] = set()
        self._readers: dict[Var, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for var in node.inputs:
                self._readers[var].append(node)
        for node in reversed(graph.nodes):
            if node.primitive.kind is not Kind.CONTROL and node.output.type.size:
                self._place(node, list(self._demands.pop(node.output, ())))

    def _place(self, node: Node, demands: list[Demand]) -> None:
        var = node.output
        reason = self._anchors.forced.get(var)
        if not (demands or reason or var in self._in_epilogue):
            return
        group = self._anchors.groups.get(var)
        if group is not None and self._stays_in_epilogue(node, group, demands):
            self._place_in_epilogue(node, group, demands)
            return
        if group is not None:
            del group.members[var]
            group.touched = self._touched_if_computed(node, group)
        if node.primitive.kind is Kind.UPDATE:
            demands = [self._update(node)]
        elif reason := reason or self._why_store(node, demands):
            demands = [self._store(node, reason)]
            if node.primitive.kind in (Kind.REDUCTION, Kind.CONTRACTION, Kind.LINE, Kind.MIXING):
                demands[0].group.compute_per_row(demands[0].coords, var.type.size, _work(node))
            if node.primitive.kind is Kind.LINE:
                group, coords, _ = demands[0]
                (_, read), *_ = NodeElement(node, coords, group.pool).reads()
                group.within_line = frozenset(group.axes) - axes_of(read)
        for demand in demands:
            if not demand.feeds_tile:  # A tile has counted what lies behind its views.
                demand.group.touched = self._touched_if_computed(node, demand.group)
            for operand, coords in NodeElement(node, demand.coords, demand.group.pool).reads():
                self._demands[operand][demand._replace(coords=coords)] = None

    def _touched_if_computed(self, node: Node, group: Group) -> set[Var]:
        return (group.touched - {node.output}).union(group.stores, self._anchors.needs(node))

    def _stays_in_epilogue(self, node: Node, group: Group, demands: list[Demand]) -> bool:
        var, kind = node.output, node.primitive.kind
        if kind is Kind.CONTRACTION or var in self._in_epilogue or var in self._anchors.forced:
            return True
        feeds_tile = any(demand.feeds_tile for demand in demands)
        if kind is Kind.VIEW or (not feeds_tile and self._decodes_bytes(node, group)):
            return False
        # A cheap function of what is stored anyway, such as a norm's squares, saves no traffic.
        stored_anyway = all(
            any(reader.outputs[0] not in group.members for reader in self._readers[operand])
            for operand in node.inputs
            if operand.type.shape
        ) and all(operand in group.members for operand in node.inputs if operand.type.shape)
        return feeds_tile or node.primitive.cost > 1 or not stored_anyway

    def _decodes_bytes(self, node: Node, group: Group) -> bool:
        """Whether it is a cheap function of the epilogue's codes, which are less to store."""
        for _ in range(_CHEAP):
            arrays = [var for var in node.inputs if var.type.shape]
            if len(arrays) != 1 or arrays[0] not in group.members or node.primitive.cost > 1:
                break
            if is_integer(dtype := arrays[0].type.dtype) and dtype.itemsize == 1:
                return node.primitive is elementwise.convert and node.output.type.dtype.itemsize > 1
            node = self._producers[arrays[0]]
        return False

    def _place_in_epilogue(self, node: Node, group: Group, demands: list[Demand]) -> None:
        var, coords = node.output, group.members[node.output]
        if demands or var in self._anchors.forced:
            feeds_tile = any(demand.feeds_tile for demand in demands)
            reason = "operand of a contraction" if feeds_tile else "read after the epilogue"
            group.stores[var], self.owners[var] = coords, group
            self.reasons[var] = self._anchors.forced.get(var, reason)
        self._in_epilogue.update(operand for operand in node.inputs if operand in group.members)
        is_anchor = node.primitive.kind is Kind.CONTRACTION
        for operand, at in NodeElement(node, coords, group.pool).reads():
            if operand not in group.members:
                self._demands[operand][Demand(group, at, is_anchor)] = None

    def _why_store(self, node: Node, demands: list[Demand]) -> str | None:
        var, kind = node.output, node.primitive.kind
        if kind is Kind.CONSTANT:
            return None
        if any(len(index.key) > _LONGEST_INDEX for demand in demands for index in demand.coords):
            return "read through a complicated index"
        readers = {demand.group for demand in demands if not demand.feeds_tile}
        if not all(self._bindings.hold(self._touched_if_computed(node, its)) for its in readers):
            return "keeps a kernel within the device's bindings"
        if only_moves(node):
            return None
        if any(demand.feeds_tile for demand in demands):
            return "operand of a contraction"
        if len(demands) > _MOST_COPIES:
            return "read in many places"
        if kind is Kind.VIEW:
            return None
        group, coords, _ = demands[0]
        if kind is not Kind.ELEMENTWISE:
            if len(demands) == 1 and group.compute_per_row(coords, var.type.size, _work(node)):
                return None
            return "a reduction that is not read once per row"
        chain = self._anchors.chains[var]
        evaluations = sum(
            volume(axes_of(d.coords).union(d.group.axes) - d.group.within_line) for d in demands
        )
        if len(demands) > 1 and chain.has_reduction:
            return "follows a reduction and is reused"
        if is_within(evaluations, var.type.size) or self._anchors.cost(node) <= _CHEAP:
            return None
        if chain.has_reduction and group.compute_per_row(coords, var.type.size):
            return None
        return "costly and reused"

    def _store(self, node: Node, reason: str) -> Demand:
        """Gives a value a kernel of its own, which runs through it in the order of its memory."""
        var, pool, shape = node.output, AxisPool(), node.output.type.shape
        axes = {at: pool.new("i", shape[at]) for at in self.layouts.order(var)}
        coords = tuple(axes[at].index for at in range(len(shape)))
        group = Group(tuple(axis for axis in axes.values() if axis.moves), pool)
        self.reasons[var] = reason
        group.stores[var], self.owners[var] = coords, group
        for copy in self._narrow_copies(var):
            touched = self._touched_if_computed(node, group) | self.owners[copy].touched
            if self._bindings.hold(touched):
                group.stores[copy], self.owners[copy], group.touched = coords, group, touched
        return Demand(group, coords)

    def _update(self, node: Node) -> Demand:
        """A kernel over the updates. Positions that may repeat are its inner axes, run in order."""
        pool, (_, positions, updates), first = AxisPool(), node.inputs, node.params["axis"]
        axes = [pool.new("i", size) for size in updates.type.shape]
        picks = range(first, first + len(positions.type.shape) - node.params["batch"])
        ordered = () if node.params["unique"] else tuple(axes[at] for at in picks if axes[at].moves)
        parallel = tuple(axis for axis in axes if axis.moves and axis not in ordered)
        group = Group(parallel + ordered, pool, row_rank=len(parallel), overwrites=node.inputs[0])
        group.stores[node.output] = coords = tuple(axis.index for axis in axes)
        self.owners[node.output], self.reasons[node.output] = group, "updated in place"
        return Demand(group, coords)

    def _narrow_copies(self, var: Var) -> list[Var]:
        """Conversions of `var` that have a kernel to themselves, and can share that of `var`."""
        watched = [
            node.output
            for node in self._readers[var]
            if node.primitive is watch and node.output not in self.owners and not must_stay(node)
        ]
        return [
            copy
            for source in [var, *watched]
            for reader in self._readers[source]
            if reader.primitive is elementwise.convert
            and (copy := reader.output) in self.owners
            and len(self.owners[copy].stores) == 1
            and not self.owners[copy].panel
            and self.layouts.order(copy) == self.layouts.order(var)
        ]


def _work(node: Node) -> int:
    """How many terms go into one element of a reduction or a contraction."""
    if node.primitive.kind is Kind.CONTRACTION:
        return most(contractions.extents(node)[3])
    return most(node.inputs[0].type.size // node.output.type.size)
