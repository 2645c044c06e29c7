"""Builds each group's kernel from the index rules, and puts the launches in order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from staged.ir import scalar
from staged.ir.graph import Graph, Node, Var
from staged.ir.index import Coords
from staged.ir.primitive import Kind, Operand
from staged.lower.fusion.group import Group
from staged.lower.fusion.placement import Placement
from staged.lower.kernel import Buffer, Kernel, Store, merge_axes, verify_kernel
from staged.lower.probe import NodeElement
from staged.source import SourceLine


@dataclass(frozen=True)
class Fused:
    """A kernel, with the tensors that it is launched on."""

    kernel: Kernel
    buffers: tuple[Var, ...]
    #: Why each tensor that it writes is stored, and not computed where it is read.
    reasons: Mapping[Var, str]
    sources: tuple[SourceLine, ...]

    @property
    def reads(self) -> list[Var]:
        return [var for var in self.buffers if var not in self.reasons]


def assemble(graph: Graph, placement: Placement) -> list[Fused]:
    producers = {node.output: node for node in graph.nodes}
    groups = dict.fromkeys(placement.owners[var] for var in producers if var in placement.owners)
    return _in_launch_order([_Assembler(group, producers, placement).fused() for group in groups])


class _Assembler:
    def __init__(self, group: Group, producers: Mapping[Var, Node], placement: Placement) -> None:
        self._group, self._producers, self._placement = group, producers, placement
        self._buffers: dict[Var, int] = {}
        self._sources: dict[SourceLine | None, None] = {}
        self._built: dict[tuple[Var, Coords], scalar.Expr] = {}

    def fused(self) -> Fused:
        group, layouts = self._group, self._placement.layouts
        values = {var: self._element(var, coords) for var, coords in group.stores.items()}
        stores = [
            Store(self._buffer(var), layouts.offset(var, group.stores[var]), value)
            for var, value in values.items()
        ]
        reduces = any(expr.op == "reduce" for expr in scalar.walk(values.values()))
        rank = group.row_rank if reduces and group.row_rank is not None else len(group.axes)
        buffers = tuple(Buffer(var.type.dtype, var.type.size) for var in self._buffers)
        kernel = Kernel(group.axes[:rank], group.axes[rank:], buffers, tuple(stores), group.panel)
        kernel = merge_axes(kernel)
        verify_kernel(kernel)
        reasons = {var: self._placement.reasons[var] for var in group.stores}
        return Fused(kernel, tuple(self._buffers), reasons, tuple(filter(None, self._sources)))

    def _buffer(self, var: Var) -> int:
        return self._buffers.setdefault(var, len(self._buffers))

    def _element(self, var: Var, coords: Coords) -> scalar.Expr:
        # An epilogue has only the one element of each member, however its index is spelled.
        coords = self._group.members.get(var, coords)
        if (var, coords) not in self._built:
            node = self._producers.get(var)
            if node is None or self._placement.owners.get(var, self._group) is not self._group:
                offset = self._placement.layouts.offset(var, coords)
                expr = scalar.load(self._buffer(var), var.type.dtype, offset)
            else:
                operands = [Operand(x.type, partial(self._element, x)) for x in node.inputs]
                expr = NodeElement(node, coords, self._group.pool).expression(operands)
                if node.primitive.kind is not Kind.CONSTANT:
                    self._sources[node.source] = None
            self._built[var, coords] = expr
        return self._built[var, coords]


def _in_launch_order(launches: list[Fused]) -> list[Fused]:
    """Program order, except that what reads only inputs waits until it is needed."""
    writers = {var: at for at, fused in enumerate(launches) for var in fused.reasons}
    needs = [[writers[var] for var in fused.reads if var in writers] for fused in launches]
    order: dict[int, None] = {}
    stack = sorted(range(len(launches)), key=lambda at: (not needs[at], at), reverse=True)
    while stack:
        waiting = [at for at in needs[stack[-1]] if at not in order]
        if waiting:
            stack += sorted(waiting, reverse=True)
        else:
            order[stack.pop()] = None
    return [launches[at] for at in order]
