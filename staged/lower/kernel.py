"""One launch as hashable data. It names no tensor, so equal layers compile once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from staged.errors import InternalError
from staged.ir import dtypes, scalar
from staged.ir.dtypes import DType
from staged.ir.index import ZERO, Axis, Index, ceil_div, volume
from staged.ir.scalar import Expr
from staged.locks import cached_property


@dataclass(frozen=True)
class Buffer:
    dtype: DType
    size: int


@dataclass(frozen=True)
class Store:
    buffer: int
    index: Index
    value: Expr


class Panel(NamedTuple):
    """How a contraction's right operand is packed: [batch, panel, depth, column in the panel]."""

    width: int
    #: Whether two steps of depth lie side by side, for an instruction that takes bfloat16 pairs.
    pairs: bool = False
    #: For Winograd's transformed filters: the height and width of the result.
    winograd: tuple[int, int] | None = None


@dataclass(frozen=True, repr=False)
class Kernel:
    """Performs `stores` at every point of `axes` and `inner`.

    Reductions depend on `axes` alone, so each is computed once for all of `inner`: a row.
    If there is a `panel`, `axes` is (batch, row, column), and the one reduction is a contraction
    whose right operand is packed in such panels.
    """

    axes: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    buffers: tuple[Buffer, ...]
    stores: tuple[Store, ...]
    panel: Panel | None = None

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
            name = "winograd" if self.panel.winograd else "product"
            return f"{name} {sizes(self.axes)} over {sizes(self.reductions[0].bound)}"
        kind = "update" if self.is_update else "reduction" if self.reductions else "pointwise"
        kind = "sort" if self.is_sort else kind
        over = f" over {sizes(self.reductions[0].bound)}" if self.reductions else ""
        return f"{kind} {sizes(self.axes + self.inner)}{over}"

    @property
    def flops(self) -> int:
        """Each op on floats counts once at each point where it differs."""
        uncounted = ("constant", "load", "convert", "watch", "select", "lookup")
        own = {*self.axes, *self.inner, *(axis for expr in self.reductions for axis in expr.bound)}
        return sum(
            volume(expr.free_axes & own) * volume(expr.bound)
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
    def is_sort(self) -> bool:
        """Whether it orders each row along the last of `axes`."""
        return any(expr.op == "order" for expr in self.exprs)

    @property
    def is_copy(self) -> bool:
        store, *others = self.stores
        same_place = store.value.op == "load" and store.value.index == store.index
        return not others and same_place and self.buffers[0] == self.buffers[-1]

    def __repr__(self) -> str:
        return "\n".join(_lines(self))


@dataclass(frozen=True, repr=False)
class Blocked:
    """Kernels that run in turn on each block of `height` rows, from `start`, of each `batch`.

    Their indices use those two axes. Of their buffers, the first `shared` are the launch's, and the
    others are scratch that holds one block.
    """

    batch: Axis
    start: Axis
    height: int
    stages: tuple[Kernel, ...]
    shared: int
    is_copy = False

    @property
    def blocks(self) -> int:
        """The last one moves back to overlap the one before, so that it is whole."""
        return ceil_div(self.start.size - 1, self.height) + 1

    @property
    def watched(self) -> list[int]:
        return [number for stage in self.stages for number in stage.watched]

    @property
    def summary(self) -> str:
        rows, columns = self.start.size + self.height - 1, self.stages[0].axes[2].size
        return f"attention {self.batch.size}x{rows}x{columns}"

    @property
    def flops(self) -> int:
        return self.batch.size * self.blocks * sum(stage.flops for stage in self.stages)

    @property
    def nbytes(self) -> int:
        return sum(b.size * b.dtype.itemsize for b in self.stages[0].buffers[: self.shared])

    def __repr__(self) -> str:
        title = f"for each batch < {self.batch.size}, and each {self.height} rows from start:"
        return "\n".join([title, *(f"  {line}" for stage in self.stages for line in _lines(stage))])


def reindexed(
    kernel: Kernel,
    values: Mapping[Axis, Index],
    renamed: Callable[[tuple[Axis, ...]], tuple[Axis, ...]] = tuple,
    access: Callable[[int, Index], tuple[int, Index]] = lambda buffer, index: (buffer, index),
) -> Kernel:
    """With `values` put into every index, and then each use of a buffer passed through `access`."""
    rebuilt: dict[Expr, Expr] = {}
    for expr in kernel.exprs:
        detail, index = expr.detail, expr.index and expr.index.substitute(values)
        if index is not None and expr.op in ("load", "watch"):
            detail, index = access(detail, index)
        args = (rebuilt[arg] for arg in expr.args)
        rebuilt[expr] = scalar.make(
            expr.op, expr.dtype, *args, index=index, bound=renamed(expr.bound), detail=detail
        )
    stores = [
        Store(*access(s.buffer, s.index.substitute(values)), rebuilt[s.value])
        for s in kernel.stores
    ]
    return replace(
        kernel, axes=renamed(kernel.axes), inner=renamed(kernel.inner), stores=tuple(stores)
    )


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

    return reindexed(kernel, values, renamed)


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
    panels = f" in panels of {kernel.panel.width}" if kernel.panel else ""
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
            "order": f"place {expr.index} in the order of {''.join(args)} over "
            f"[{_declare(expr.bound)}]",
            "lookup": f"{''.join(args[1:])} where [{_declare(expr.bound)}] is {''.join(args[:1])}",
            "update": f"update({', '.join(args)}) by {expr.detail or 'replacing'}",
        }.get(expr.op, f"{expr.op}({', '.join(args)})")
        names[expr] = f"v{next(numbers)}"
        yield f"  {names[expr]}: {dtypes.name(expr.dtype)} = {text}"
    for store in kernel.stores:
        yield f"  b{store.buffer}[{store.index}] = {names[store.value]}"
