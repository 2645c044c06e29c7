"""One launch as hashable data. It names no tensor, so equal layers compile once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from staged.errors import InternalError
from staged.ir import dtypes, scalar
from staged.ir.dtypes import DType
from staged.ir.index import ZERO, Axis, Index, volume
from staged.ir.scalar import Expr


@dataclass(frozen=True)
class Buffer:
    dtype: DType
    size: int


@dataclass(frozen=True)
class Store:
    buffer: int
    index: Index
    value: Expr


@dataclass(frozen=True, repr=False)
class Kernel:
    """Performs `stores` at every point of `axes` and `inner`.

    Reductions depend on `axes` alone, so each is computed once for all of `inner`: a row.
    If `panel` is not 0, `axes` is (batch, row, column), and the one reduction is a contraction
    whose right operand is packed in panels of that many columns.
    """

    axes: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    buffers: tuple[Buffer, ...]
    stores: tuple[Store, ...]
    panel: int = 0

    @cached_property
    def exprs(self) -> list[Expr]:
        return scalar.walk(store.value for store in self.stores)

    @cached_property
    def reductions(self) -> list[Expr]:
        """Each comes after those that it reads."""
        return [expr for expr in self.exprs if expr.op == "reduce"]

    @cached_property
    def watched(self) -> list[int]:
        """The buffers in which it records peaks for the range guard."""
        return [expr.detail for expr in self.exprs if expr.op == "watch"]

    @property
    def summary(self) -> str:
        def sizes(axes: tuple[Axis, ...]) -> str:
            return "x".join(str(axis.size) for axis in axes if axis.size > 1) or "1"

        if self.panel:
            return f"product {sizes(self.axes)} over {sizes(self.reductions[0].bound)}"
        kind = "update" if self.is_update else "reduction" if self.reductions else "pointwise"
        over = f" over {sizes(self.reductions[0].bound)}" if self.reductions else ""
        return f"{kind} {sizes(self.axes + self.inner)}{over}"

    @property
    def flops(self) -> int:
        """Each op on floats counts once at each point where it differs."""
        uncounted = ("constant", "load", "convert", "watch", "select", "lookup")
        return sum(
            volume(expr.free_axes) * volume(expr.bound)
            for expr in self.exprs
            if dtypes.is_float(expr.dtype) and expr.op not in uncounted
        )

    @property
    def nbytes(self) -> int:
        """What it must read and write at least once. A look-up reads only part of its table."""
        touched: dict[int, int] = {}
        accesses = [
            (store.buffer, store.value.free_axes | store.index.axes) for store in self.stores
        ]
        accesses += [(expr.detail, expr.free_axes) for expr in self.exprs if expr.op == "load"]
        chosen = {e.bound[0]: e.args[0] for e in self.exprs if e.op in ("lookup", "update")}
        for number, axes in accesses:
            moving = set[Axis]().union(*(chosen[a].free_axes if a in chosen else {a} for a in axes))
            touched[number] = touched.get(number, 0) + volume(moving)
        return sum(
            min(count, self.buffers[number].size) * self.buffers[number].dtype.itemsize
            for number, count in touched.items()
        )

    @property
    def is_update(self) -> bool:
        """Whether it changes a buffer in place, at each point of `inner` in order."""
        return self.stores[0].value.op == "update"

    @property
    def is_copy(self) -> bool:
        store, *others = self.stores
        same_place = store.value.op == "load" and store.value.index == store.index
        return not others and same_place and self.buffers[0] == self.buffers[-1]

    def __repr__(self) -> str:
        return "\n".join(_lines(self))


def merge_axes(kernel: Kernel) -> Kernel:
    """Joins neighbouring axes that every index runs through in order, for longer loops."""
    indices = {store.index for store in kernel.stores}
    indices.update(expr.index for expr in kernel.exprs if expr.index is not None)
    nests = [expr.bound for expr in kernel.reductions]
    if not kernel.panel:
        nests += [kernel.axes, kernel.inner]

    def can_join(pair: tuple[Axis, Axis]) -> bool:
        return all(
            pair in itertools.pairwise(nest) or set(nest).isdisjoint(pair) for nest in nests
        ) and all(index.runs_through(*pair) for index in indices)

    absorbed: set[Axis] = set()
    grown: dict[Axis, Axis] = {}
    for outer, inner in (pair for nest in nests for pair in itertools.pairwise(nest)):
        if outer not in absorbed and can_join((outer, inner)):
            absorbed.add(outer)
            grown[inner] = Axis(inner.name, grown.pop(outer, outer).size * inner.size)
    if not absorbed:
        return kernel
    values = {**dict.fromkeys(absorbed, ZERO), **{old: new.index for old, new in grown.items()}}

    def renamed(nest: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(grown.get(axis, axis) for axis in nest if axis not in absorbed)

    rebuilt: dict[Expr, Expr] = {}
    for expr in kernel.exprs:
        rebuilt[expr] = scalar.make(
            expr.op,
            expr.dtype,
            *(rebuilt[arg] for arg in expr.args),
            index=None if expr.index is None else expr.index.substitute(values),
            bound=renamed(expr.bound),
            detail=expr.detail,
        )
    stores = [Store(s.buffer, s.index.substitute(values), rebuilt[s.value]) for s in kernel.stores]
    return replace(
        kernel, axes=renamed(kernel.axes), inner=renamed(kernel.inner), stores=tuple(stores)
    )


def verify_kernel(kernel: Kernel) -> None:
    """Proves, from the ranges of its indices, that no access leaves its buffer."""
    accesses = [(store.buffer, store.index, store.value.dtype) for store in kernel.stores]
    accesses += [(e.detail, e.index, e.dtype) for e in kernel.exprs if e.op == "load" and e.index]
    accesses += [
        (e.detail, e.index, dtypes.INT32) for e in kernel.exprs if e.op == "watch" and e.index
    ]
    for number, index, dtype in accesses:
        buffer = kernel.buffers[number]
        if index.low < 0 or index.high >= buffer.size or dtype != buffer.dtype:
            raise InternalError(f"b{number}[{index}] does not fit its buffer in\n{kernel}")
    loops = {*kernel.axes, *kernel.inner}
    for store in kernel.stores:
        covered = kernel.is_update or volume(loops) == kernel.buffers[store.buffer].size
        if not store.value.free_axes <= loops or not covered:
            raise InternalError(f"the axes do not cover b{store.buffer} in\n{kernel}")
    if any(not expr.free_axes <= set(kernel.axes) for expr in kernel.reductions):
        raise InternalError(f"a reduction varies within a row in\n{kernel}")


def _declare(axes: tuple[Axis, ...]) -> str:
    return ", ".join(f"{axis} < {axis.size}" for axis in axes)


def _lines(kernel: Kernel) -> Iterator[str]:
    row = f" in rows of [{_declare(kernel.inner)}]" if kernel.inner else ""
    panels = f" in panels of {kernel.panel}" if kernel.panel else ""
    yield f"over [{_declare(kernel.axes)}]{row}{panels}:"
    names: dict[Expr, str] = {}
    numbers = itertools.count()
    for expr in kernel.exprs:
        args = [names[arg] for arg in expr.args]
        if expr.op == "constant":
            names[expr] = str(expr.value)
            continue
        text = {
            "load": f"b{expr.detail}[{expr.index}]",
            "watch": f"{''.join(args[:1])}, watched in b{expr.detail}[{expr.index}]",
            "position": f"{expr.index}",
            "within": f"0 <= {expr.index} < {expr.detail}",
            "reduce": f"{expr.detail} of {''.join(args)} over [{_declare(expr.bound)}]",
            "lookup": f"{''.join(args[1:])} where [{_declare(expr.bound)}] is {''.join(args[:1])}",
            "update": f"update({', '.join(args)}) by {expr.detail or 'replacing'}",
        }.get(expr.op, f"{expr.op}({', '.join(args)})")
        names[expr] = f"v{next(numbers)}"
        yield f"  {names[expr]}: {dtypes.name(expr.dtype)} = {text}"
    for store in kernel.stores:
        yield f"  b{store.buffer}[{store.index}] = {names[store.value]}"
