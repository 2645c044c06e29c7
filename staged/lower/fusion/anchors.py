"""The forward pass of fusion: grows epilogues, and measures the chain behind each value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from staged.ir.graph import Graph, Node, Var
from staged.ir.index import Coords, ravel, unravel
from staged.ir.primitive import Kind, Role
from staged.ir.sizes import most
from staged.lower.few_rows import MOST_ROWS
from staged.lower.flattening import loops_around
from staged.lower.fusion.bindings import Bindings
from staged.lower.fusion.group import Group
from staged.lower.kernel import Panel
from staged.lower.measuring import Measures, measure
from staged.lower.probe import AxisPool
from staged.ops import contractions, elementwise, views
from staged.ops.guard import must_stay, watch

# These bound a kernel's compile time and recursion.
_LONGEST_CHAIN = 48
_MOST_BUFFERS = 14
_COST_CEILING = 1000


@dataclass(frozen=True)
class Chain:
    """What computing one element of a value would take, if nothing more were stored."""

    length: int
    cost: int
    reads: frozenset[Var]
    has_reduction: bool = False

    @staticmethod
    def load(var: Var) -> Chain:
        return Chain(0, 0, frozenset({var}))


@dataclass
class Anchors:
    """What the forward pass found out about each value, for `Placement` to decide with."""

    measures: Measures
    #: For each value that an epilogue could compute, that contraction's group.
    groups: dict[Var, Group] = field(default_factory=dict)
    #: Values that must be stored, and why.
    forced: dict[Var, str] = field(default_factory=dict)
    chains: dict[Var, Chain] = field(default_factory=dict)
    #: Values that every kernel computes for itself.
    constants: set[Var] = field(default_factory=set)
    #: Broadcasts along their last axis.
    repeated: set[Var] = field(default_factory=set)

    def needs(self, node: Node) -> set[Var]:
        """What computing `node` may take from buffers."""
        return {var for var in node.inputs if var not in self.constants} | self.own_buffers(node)

    def cost(self, node: Node) -> int:
        """Of computing one element of `node`. A mask that is repeated is computed seldom."""
        is_masked = node.primitive is elementwise.select and node.inputs[0] in self.repeated
        return node.primitive.cost + sum(self.chains[var].cost for var in node.inputs[is_masked:])

    def own_buffers(self, node: Node) -> frozenset[Var]:
        """The buffers that `node` uses besides its operands: for the guard, and measured sizes."""
        peaks = [node.params["fits"].peaks] if node.primitive is watch else []
        return frozenset([*peaks, *self.measures.needed_by(node)])


def find_anchors(
    graph: Graph,
    panels: Mapping[Var, Panel],
    bindings: Bindings,
    early_reads: Collection[Var],
    joins: bool,
) -> Anchors:
    search = _Search(graph, bindings, joins)
    for var in early_reads:
        search.anchors.forced.setdefault(var, "read before an update in place")
    for node in graph.nodes:
        search.visit(node, panels.get(node.outputs[0]))
    return search.anchors


def only_moves(node: Node) -> bool:
    """Whether `node` is a view of one array, which costs nothing but addresses."""
    return node.primitive.kind is Kind.VIEW and not any(var.type.shape for var in node.inputs[1:])


class _Search:
    """The forward pass's state. It visits the nodes in order, and fills in `anchors`."""

    def __init__(self, graph: Graph, bindings: Bindings, joins: bool) -> None:
        self._bindings, self._joins = bindings, joins
        #: For each group of few rows, what its product's left operand is read from.
        self._shared: dict[Group, set[Var]] = {}
        self.anchors = Anchors(Measures(graph), forced=dict.fromkeys(graph.outputs, "result"))
        self.anchors.chains.update((var, Chain.load(var)) for var in graph.inputs)
        self._uses = Counter([*(v for n in graph.nodes for v in set(n.inputs)), *graph.outputs])
        self._uses_outside = self._uses.copy()
        self._loops = loops_around(graph)
        self._groups: list[Group] = []
        self._views: dict[Var, Node] = {}
        self._buffers: dict[Group, int] = {}
        # The number of the last contraction that a value depends on. A node joins only that
        # one's epilogue, so two kernels can never wait for each other.
        self._latest = dict.fromkeys(graph.inputs, -1)

    def visit(self, node: Node, panel: Panel | None) -> None:
        needed = *node.inputs, *self.anchors.measures.needed_by(node)
        latest = max((self._latest[operand] for operand in needed), default=-1)
        self._latest.update(dict.fromkeys(node.outputs, latest))
        if node.primitive.kind is Kind.CONTROL:
            self.anchors.chains.update((var, Chain.load(var)) for var in node.outputs)
            return
        var = node.output
        if node.primitive is views.store or node.primitive is views.copy:
            self.anchors.forced.setdefault(var, node.params["reason"])
        elif node.primitive.kind is Kind.UPDATE:
            self.anchors.forced.setdefault(var, "updated in place")
        elif node.primitive is measure:
            self.anchors.forced.setdefault(var, "a size that is measured")
        elif node.primitive.kind is Kind.LINE:
            self.anchors.forced.setdefault(var, "computed a line at a time")
        elif node.primitive.kind is Kind.MIXING:
            self.anchors.forced.setdefault(var, "rotated")
        elif node.primitive.kind is Kind.CONSTANT and var not in self.anchors.forced:
            self.anchors.constants.add(var)
        if node.primitive is views.broadcast and node.inputs[0].type.shape[-1:] in ((), (1,)):
            self.anchors.repeated.add(var)
        if panel:
            self._start_group(node, panel)
        elif self._latest[var] >= 0 and not must_stay(node) and node.primitive is not measure:
            self._join(node, self._groups[self._latest[var]])
        joined = var in self.anchors.groups or var in self.anchors.forced
        chain = self._chain(node)
        self.anchors.chains[var] = Chain.load(var) if joined else chain
        if only_moves(node) and not joined:
            self._views[var] = node

    def _behind_views(self, variables: Iterable[Var]) -> set[Var]:
        found, pending = set(), list(variables)
        while pending:
            var = pending.pop()
            if var in self._views and var not in self.anchors.forced:
                pending += self.anchors.needs(self._views[var])
            else:
                found.add(var)
        return found

    def _start_group(self, node: Node, panel: Panel) -> None:
        assert node.primitive.factors is not None
        factors = node.primitive.factors(*(var.type for var in node.inputs), **node.params)
        pool = AxisPool()
        axes = tuple(map(pool.new, "bmn", contractions.extents(node)))
        parts = {
            role: iter(unravel(axis.index, [size for size, its in factors if its is role]))
            for role, axis in zip(Role, axes, strict=True)
        }
        position = ravel([next(parts[role]) for _, role in factors], [n for n, _ in factors])
        group = Group(
            axes, pool, panel, touched={*self._behind_views(self.anchors.needs(node)), node.output}
        )
        self._latest[node.output] = len(self._groups)
        self._groups.append(group)
        if self._joins and most(axes[1].size) <= MOST_ROWS:
            self._shared[group] = self._behind_views(node.inputs[:1])
        self._buffers[group] = len(node.inputs) + 1
        self._add_member(group, node.output, unravel(position, node.output.type.shape))

    def _add_member(self, group: Group, var: Var, coords: Coords) -> None:
        group.members[var] = coords
        self.anchors.groups[var] = group
        self._buffers[group] += self._uses[var] - 1  # Each further reader may need a store.

    def _join(self, node: Node, group: Group) -> None:
        """Adds `node` to a contraction's epilogue, if it reads one element of it and fits."""
        members = {var for var in node.inputs if var in group.members}
        inside = {group.members[var] for var in members}
        outside = [var for var in node.inputs if var not in members]
        if len(inside) != 1 or any(self._latest[v] == self._latest[node.output] for v in outside):
            return
        if any(self._loops[var] != self._loops[node.output] for var in members):
            return
        # Reading a sibling's result, as a gated layer's product would, puts a barrier between them.
        others = (self.anchors.groups.get(var) for var in outside)
        if group in self._shared and any(
            other and self._shared.get(other) == self._shared[group] for other in others
        ):
            return
        coords = inside.pop()
        if node.primitive.place is not None:
            coords = node.primitive.place(coords, node.inputs[0].type, **node.params)
        elif node.primitive.kind is not Kind.ELEMENTWISE:
            return
        reads = sum(len(self.anchors.chains[var].reads) for var in outside)
        buffers = self._buffers[group] + reads + len(self.anchors.own_buffers(node))
        unstored = {
            v for v in members if self._uses_outside[v] == 1 and v not in self.anchors.forced
        }
        touched = (group.touched | self.anchors.needs(node) | {node.output}) - unstored
        if (
            len(group.members) < _LONGEST_CHAIN
            and buffers + self._uses[node.output] <= _MOST_BUFFERS
            and self._bindings.hold(touched)
        ):
            self._buffers[group], group.touched = buffers, touched
            self._uses_outside.subtract(members)
            self._add_member(group, node.output, coords)

    def _chain(self, node: Node) -> Chain:
        """The chain behind `node`, after storing its largest operands until that is in bounds."""
        chains, kind = self.anchors.chains, node.primitive.kind
        while True:
            parts = [chains[var] for var in node.inputs]
            length = 1 + max((part.length for part in parts), default=0)
            reads = self.anchors.own_buffers(node).union(*(part.reads for part in parts))
            if length > _LONGEST_CHAIN:
                cut, why = max(node.inputs, key=lambda v: chains[v].length), "ends a long chain"
            elif len(reads) > _MOST_BUFFERS:
                cut = max(node.inputs, key=lambda v: len(chains[v].reads))
                why = "reads many buffers"
            else:
                break
            self.anchors.forced[cut], chains[cut] = why, Chain.load(cut)
        reduces = kind in (Kind.REDUCTION, Kind.CONTRACTION)
        cost = node.primitive.cost if reduces else self.anchors.cost(node)
        after_reduction = any(part.has_reduction for part in parts)
        after_reduction &= node.primitive is not views.broadcast
        return Chain(length, min(cost, _COST_CEILING), reads, reduces or after_reduction)
