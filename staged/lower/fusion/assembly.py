"""Builds each group's kernel from the index rules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from staged.errors.source import SourceLine
from staged.ir import scalar
from staged.ir.dtypes import INT32
from staged.ir.graph import Graph, Node, Var
from staged.ir.index import Axis, Coords, ravel
from staged.ir.primitive import Kind, Operand
from staged.lower.fusion.group import Group
from staged.lower.fusion.placement import Placement
from staged.lower.integers.words import in_words
from staged.lower.kernel import (
    Buffer,
    Kernel,
    Store,
    extremes_in_memory_order,
    merge_axes,
    verify_kernel,
)
from staged.lower.looped import Launched
from staged.lower.measuring import Measures
from staged.lower.probe import NodeElement
from staged.ops.guard import watch


@dataclass(frozen=True, eq=False)
class Fused:
    """A kernel, with the tensors that it is launched on."""

    kernel: Launched
    buffers: tuple[Var, ...]
    #: Why each tensor that it writes is stored, and not computed where it is read.
    reasons: Mapping[Var, str]
    sources: tuple[SourceLine, ...]
    #: For an update, the one of `buffers` that becomes its result.
    overwrites: Var | None = None
    #: Whether it may run at the same time as the launch before it.
    joins: bool = False

    @property
    def reads(self) -> list[Var]:
        return [var for var in self.buffers if var not in self.reasons]


def move(source: Var, destination: Var, reason: str) -> Fused:
    """A launch that copies one row-major tensor into another."""
    axis, buffer = Axis("i0", source.type.size), Buffer(source.type.dtype, source.type.size)
    store = Store(1, axis.index, scalar.load(0, buffer.dtype, axis.index))
    kernel = Kernel((axis,) if axis.moves else (), (), (buffer, buffer), (store,))
    return Fused(kernel, (source, destination), {destination: reason}, ())


def assemble(graph: Graph, placement: Placement, measures: Measures) -> list[Fused]:
    producers = {n.output: n for n in graph.nodes if n.primitive.kind is not Kind.CONTROL}
    groups = dict.fromkeys(placement.owners[var] for var in producers if var in placement.owners)
    launches = (_Assembler(group, producers, placement).fused() for group in groups)
    return [_with_measures(fused, measures) for fused in launches]


def _with_measures(fused: Fused, measures: Measures) -> Fused:
    """The launch, with a buffer for each measured size that its kernel mentions."""
    kernel, symbols = fused.kernel, measures.symbols_in(fused.kernel)
    if not symbols:
        return fused
    assert isinstance(kernel, Kernel)
    more = tuple(measures.buffers[symbol] for symbol in symbols)
    kernel = replace(
        kernel,
        buffers=kernel.buffers + tuple(Buffer(var.type.dtype, 1) for var in more),
        measured=tuple(enumerate(symbols, len(kernel.buffers))),
    )
    return replace(fused, kernel=kernel, buffers=fused.buffers + more)


class _Assembler:
    """Builds one group's kernel, following index rules back from its stores to its loads."""

    def __init__(self, group: Group, producers: Mapping[Var, Node], placement: Placement) -> None:
        self._group, self._producers, self._placement = group, producers, placement
        self._buffers: dict[Var, int] = {}
        self._as_words: set[Var] = set()
        self._sources: dict[SourceLine | None, None] = {}
        self._built: dict[tuple[Var, Coords], scalar.Expr] = {}

    def fused(self) -> Fused:
        group = self._group
        values = {var: self._element(var, coords) for var, coords in group.stores.items()}
        stores = [self._store(var, value) for var, value in values.items()]
        in_rows = any(expr.op in ("reduce", "update") for expr in scalar.walk(values.values()))
        rank = group.row_rank if in_rows and group.row_rank is not None else len(group.axes)
        buffers = tuple(map(self._as_buffer, self._buffers))
        kernel = Kernel(group.axes[:rank], group.axes[rank:], buffers, tuple(stores), group.panel)
        kernel = merge_axes(extremes_in_memory_order(kernel))
        verify_kernel(kernel)
        reasons = {var: self._placement.reasons[var] for var in group.stores}
        sources = tuple(filter(None, self._sources))
        return Fused(kernel, tuple(self._buffers), reasons, sources, group.overwrites)

    def _as_buffer(self, var: Var) -> Buffer:
        type = in_words.infer(var.type) if var in self._as_words else var.type
        return Buffer(type.dtype, type.size)

    def _store(self, var: Var, value: scalar.Expr) -> Store:
        if value.op == "update":
            old = value.args[2]
            assert old.index is not None
            return Store(old.detail, old.index, value)
        offset = self._placement.layouts.offset(var, self._group.stores[var])
        return Store(self._buffer(var), offset, value)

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
            elif node.primitive is in_words:
                self._as_words.add(stored := node.inputs[0])
                expr = scalar.load(self._buffer(stored), INT32, ravel(coords, var.type.shape))
            else:
                operands = [Operand(x.type, partial(self._element, x)) for x in node.inputs]
                expr = NodeElement(node, coords, self._group.pool).expression(operands)
                if node.primitive is watch:
                    number = self._buffer(expr.detail)
                    expr = scalar.make(
                        "watch", expr.dtype, *expr.args, index=expr.index, detail=number
                    )
                if node.primitive.kind is not Kind.CONSTANT:
                    self._sources[node.source] = None
            self._built[var, coords] = expr
        return self._built[var, coords]
