"""One launch as hashable data. It names no tensor, so equal layers compile once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from staged.errors import InternalError
from staged.ir import dtypes, scalar
from staged.ir.dtypes import DType, Shape
from staged.ir.index import ZERO, Axis, Index, unravel, volume
from staged.ir.scalar import Expr
from staged.ir.sizes import Symbol, ceil_div, minimum, most, varies
from staged.ops.elementwise import COSTS
from staged.support.locks import cached_property
from staged.targets.dots import PairDot

#: The operations in one element of each op, where that is more than one.
_COSTS = {**COSTS, "sorted": 64, "fourier": 16, "hadamard": 8, "dot": 8}
_LINE_OPS = {"sorted": "sort", "fourier": "Fourier transform"}


@dataclass(frozen=True)
class Buffer:
    """A flat array that a kernel reads or writes. `size` is in elements."""

    dtype: DType
    size: int


@dataclass(frozen=True)
class Store:
    """Writes `value` to the element `index` of the buffer numbered `buffer`."""

    buffer: int
    index: Index
    value: Expr


class Panel(NamedTuple):
    """How a contraction's right operand is packed: [batch, panel, depth, column in the panel]."""

    width: int
    #: Whether two steps of depth lie side by side, for an instruction that takes both.
    pairs: bool = False
    #: Set for Winograd's transformed filters, to the height and width of the result.
    winograd: tuple[int, int] | None = None
    #: The depth of a panel, where a product reads only a part of it.
    depth: int | None = None
    #: Whether its pairs are multiplied in matrix registers.
    matrices: bool = False
    #: The instruction that takes its pairs, if they are floats.
    dot: PairDot | None = None

    def arrangement(self, batch: int, depth: int, columns: int) -> tuple[Shape, list[int]]:
        """The reshape, and then the transpose, that pack [batch, depth, columns] once padded."""
        panels = ceil_div(columns, self.width)
        if self.pairs:
            together = self.dot.together if self.dot else 1
            shape = batch, depth // 2, 2, panels, self.width // together, together
            return shape, [0, 3, 1, 4, 2, 5]
        return (batch, depth, panels, self.width), [0, 2, 1, 3]

    def offset(self, depth: int, panel: Index, step: Index) -> Index:
        """Where a row of a panel starts within its matrix. With `pairs`, `step` must be even."""
        return (panel * (self.depth or depth) + step) * self.width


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
    #: Pairs of a buffer's number and the symbol whose value that buffer holds.
    measured: tuple[tuple[int, Symbol], ...] = ()

    @property
    def sizes(self) -> tuple[Any, ...]:
        """Whatever in it may hold a size, in nested tuples."""
        axes = *self.axes, *self.inner, *(axis for expr in self.exprs for axis in expr.bound)
        indices = *(s.index for s in self.stores), *((e.index, e.detail) for e in self.exprs)
        return *(axis.size for axis in axes), *(buffer.size for buffer in self.buffers), *indices

    @cached_property
    def exprs(self) -> list[Expr]:
        return scalar.walk(store.value for store in self.stores)

    @cached_property
    def reductions(self) -> list[Expr]:
        """Its reductions, each after those that it reads. Of a tile's, only the outermost."""
        found = [expr for expr in self.exprs if expr.op == "reduce"]
        return found[-1:] if self.codes else found

    @cached_property
    def codes(self) -> Any:
        """For a product of words of small integers, its `Codes`. Otherwise None."""
        return next((expr.detail for expr in self.exprs if expr.op == "dot"), None)

    @property
    def is_grouped(self) -> bool:
        """Whether it sums codes in groups, and scales each group's sum before it adds them."""
        return bool(self.codes) and self.reductions[0].args[0].op != "dot"

    @cached_property
    def watched(self) -> list[int]:
        """The buffers in which it records peaks for the range guard."""
        return [expr.detail for expr in self.exprs if expr.op == "watch"]

    def summary(self, now: Callable[[int], int] = most) -> str:
        """What kind of kernel it is, with the sizes that `now` gives for those that vary."""

        def sizes(axes: tuple[Axis, ...]) -> str:
            return "x".join(str(now(axis.size)) for axis in axes if now(axis.size) > 1) or "1"

        if self.panel:
            name = "winograd" if self.panel.winograd else "product"
            if self.codes:
                depth = now(self._integer_depth)
                return f"int{self.codes.bits} product {sizes(self.axes)} over {depth}"
            return f"{name} {sizes(self.axes)} over {sizes(self.reductions[0].bound)}"
        kind = "update" if self.is_update else "reduction" if self.reductions else "pointwise"
        kind = _LINE_OPS.get(self.line_op) or ("rotation" if self.mixes else kind)
        over = f" over {sizes(self.reductions[0].bound)}" if self.reductions else ""
        return f"{kind} {sizes(self.axes + self.inner)}{over}"

    @property
    def _integer_depth(self) -> int:
        words = volume(axis for expr in self.exprs if expr.op == "reduce" for axis in expr.bound)
        count: int = words * (32 // self.codes.bits)
        return count

    @property
    def flops(self) -> int:
        """Its float operations, each counted once at each point where its value differs.

        For a product of small integers, it is the operations on those.
        """
        if self.codes:
            return 2 * volume(self.axes) * self._integer_depth
        uncounted = ("constant", "load", "convert", "watch", "select", "lookup")
        own = {*self.axes, *self.inner, *(axis for expr in self.reductions for axis in expr.bound)}
        return sum(
            volume(expr.free_axes & own) * volume(expr.bound)
            for expr in self.exprs
            if dtypes.is_float(expr.dtype) and expr.op not in uncounted
        )

    @property
    def work(self) -> int:
        """Its operations of any dtype, with some for each byte that it moves."""
        own = {
            *self.axes,
            *self.inner,
            *(a for x in self.exprs if x.op == "reduce" for a in x.bound),
        }
        costly = (x for x in self.exprs if x.op not in ("constant", "load", "convert"))
        counts = (_COSTS.get(x.op, 1) * volume((x.free_axes | set(x.bound)) & own) for x in costly)
        return sum(counts) + 4 * self.nbytes

    @property
    def nbytes(self) -> int:
        """The bytes that it must read and write. A look-up reads only part of its table."""
        touched: dict[int, int] = {}
        accesses = [(s.buffer, s.value.free_axes | s.index.axes) for s in self.stores]
        accesses += [(expr.detail, expr.free_axes) for expr in self.exprs if expr.op == "load"]
        chosen = {e.bound[0]: e.args[0] for e in self.exprs if e.op in ("lookup", "update")}
        for number, axes in accesses:
            moving = set[Axis]().union(*(chosen[a].free_axes if a in chosen else {a} for a in axes))
            touched[number] = touched.get(number, 0) + volume(moving)
        return sum(
            minimum(count, self.buffers[number].size) * self.buffers[number].dtype.itemsize
            for number, count in touched.items()
        )

    @property
    def is_update(self) -> bool:
        """Whether it changes a buffer in place, at each point of `inner` in order."""
        return self.stores[0].value.op == "update"

    @property
    def line_op(self) -> str:
        """The op that it computes a whole line of at once, if it has one."""
        return next((expr.op for expr in self.exprs if expr.op in _LINE_OPS), "")

    @property
    def mixes(self) -> bool:
        """Whether it rotates each block along the last of `axes`."""
        return any(expr.op == "hadamard" for expr in self.exprs)

    @property
    def is_copy(self) -> bool:
        store, *others = self.stores
        same_place = store.value.op == "load" and store.value.index == store.index
        return (
            not others and same_place and not self.measured and self.buffers[0] == self.buffers[-1]
        )

    def __repr__(self) -> str:
        return "\n".join(_lines(self))


class Band(NamedTuple):
    """The keys that a block of attention works on: `length` of them, from `first` times `step`.

    They are the fewest that hold the keys between the two `ends` for each `row` of the block.
    """

    first: Symbol
    length: Symbol
    step: int
    row: Axis
    ends: tuple[Expr, ...]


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
    band: Band | None = None
    is_copy = False

    @property
    def blocks(self) -> int:
        """How many blocks a batch has. The last overlaps the one before, so that it is whole."""
        return ceil_div(self.start.size - 1, self.height) + 1

    @property
    def watched(self) -> list[int]:
        return [number for stage in self.stages for number in stage.watched]

    def summary(self, now: Callable[[int], int] = most) -> str:
        if not self.stages[-1].panel:
            first, rows = self.stages[0], now(self.start.size + self.height - 1)
            if not first.panel:
                return f"quantising {rows}x{now(volume(self.stages[-1].axes)) // now(self.height)}"
            whole = replace(first, axes=(first.axes[0], Axis("rows", rows), first.axes[2]))
            return f"{whole.summary(now)}, quantising"
        sizes = self.batch.size, self.start.size + self.height - 1, self.stages[0].axes[2].size
        return f"attention {'x'.join(str(now(size)) for size in sizes)}"

    @property
    def flops(self) -> int:
        return self.batch.size * self.blocks * sum(stage.flops for stage in self.stages)

    @property
    def work(self) -> int:
        return self.batch.size * self.blocks * sum(stage.work for stage in self.stages)

    @property
    def nbytes(self) -> int:
        return sum(b.size * b.dtype.itemsize for b in self.stages[0].buffers[: self.shared])

    def __repr__(self) -> str:
        title = f"for each batch < {self.batch.size}, and each {self.height} rows from start:"
        return "\n".join([title, *(f"  {line}" for stage in self.stages for line in _lines(stage))])


def positions_of(axes: Sequence[Axis], flat: Index) -> dict[Axis, Index]:
    """The position along each axis of the `flat`-th point, in row-major order."""
    return dict(zip(axes, unravel(flat, [axis.size for axis in axes]), strict=True))


def rewritten_stores(kernel: Kernel, rule: Callable[[Expr, list[Expr]], Expr]) -> tuple[Store, ...]:
    """The stores, with each expression replaced by `rule(expression, its new arguments)`."""
    new: dict[Expr, Expr] = {}
    for expr in kernel.exprs:
        new[expr] = rule(expr, [new[arg] for arg in expr.args])
    return tuple(Store(store.buffer, store.index, new[store.value]) for store in kernel.stores)


def reindexed(
    kernel: Kernel,
    values: Mapping[Axis, Index],
    renamed: Callable[[tuple[Axis, ...]], tuple[Axis, ...]] = tuple,
    access: Callable[[int, Index], tuple[int, Index]] = lambda buffer, index: (buffer, index),
) -> Kernel:
    """The kernel with `values` put into every index.

    `renamed` maps each of its nests of axes, and `access` each buffer and index that it uses.
    """

    def rule(expr: Expr, args: list[Expr]) -> Expr:
        detail, index = expr.detail, expr.index and expr.index.substitute(values)
        if index is not None and expr.op in ("load", "watch"):
            detail, index = access(detail, index)
        bound = renamed(expr.bound)
        return scalar.make(expr.op, expr.dtype, *args, index=index, bound=bound, detail=detail)

    stores = rewritten_stores(kernel, rule)
    stores = tuple(Store(*access(s.buffer, s.index.substitute(values)), s.value) for s in stores)
    return replace(kernel, axes=renamed(kernel.axes), inner=renamed(kernel.inner), stores=stores)


def extremes_in_memory_order(kernel: Kernel) -> Kernel:
    """Runs each maximum or minimum last along an axis that is contiguous, as any order will do."""

    def rule(expr: Expr, args: list[Expr]) -> Expr:
        bound = expr.bound
        if expr.op == "reduce" and expr.detail in ("max", "min") and len(bound) > 1:
            indices = [x.index for x in scalar.walk(args) if x.op == "load" and x.index]
            bound = tuple(sorted(bound, key=lambda a: all(x.stride(a) == 1 for x in indices)))
        detail = expr.detail
        return scalar.make(expr.op, expr.dtype, *args, index=expr.index, bound=bound, detail=detail)

    if all(len(expr.bound) < 2 or expr.detail not in ("max", "min") for expr in kernel.reductions):
        return kernel
    return replace(kernel, stores=rewritten_stores(kernel, rule))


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
    """Proves, from the ranges of its indices, that no access leaves its buffer.

    A range that varies may rest on what the trace assumed, and is left to the tests.
    """
    accesses = [(store.buffer, store.index, store.value.dtype) for store in kernel.stores]
    for expr in kernel.exprs:
        if expr.index and expr.op in ("load", "watch"):
            dtype = expr.dtype if expr.op == "load" else dtypes.INT32
            accesses.append((expr.detail, expr.index, dtype))
    for number, index, dtype in accesses:
        buffer = kernel.buffers[number]
        is_open = varies(index.low, index.high, buffer.size)
        if not (is_open or index.is_inside(buffer.size)) or dtype != buffer.dtype:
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
            "dot": f"dot({', '.join(args)}) in {expr.detail}",
            "position": f"{expr.index}",
            "within": f"0 <= {expr.index} < {expr.detail}",
            "reduce": f"{expr.detail} of {''.join(args)} over [{_declare(expr.bound)}]",
            "sorted": f"place {expr.index} in the order of {''.join(args)} over "
            f"[{_declare(expr.bound)}]",
            "fourier": f"part {expr.detail} of frequency {expr.index} of ({', '.join(args)}) over "
            f"[{_declare(expr.bound)}]",
            "lookup": f"{''.join(args[1:])} where [{_declare(expr.bound)}] is {''.join(args[:1])}",
            "update": f"update({', '.join(args)}) by {expr.detail or 'replacing'}",
        }.get(expr.op, f"{expr.op}({', '.join(args)})")
        names[expr] = f"v{next(numbers)}"
        yield f"  {names[expr]}: {dtypes.name(expr.dtype)} = {text}"
    for store in kernel.stores:
        yield f"  b{store.buffer}[{store.index}] = {names[store.value]}"
