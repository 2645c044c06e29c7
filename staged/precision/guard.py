"""The range guard: a `watch` before each narrowing, and a scale on near-dead frozen rows."""

from __future__ import annotations

from dataclasses import dataclass, field

from staged.ir.dtypes import FLOAT32, INT32, DType
from staged.ir.graph import Node, TensorType, Var
from staged.ir.index import ZERO, Coords, Index, ravel
from staged.ir.literal import literal_value
from staged.ir.primitive import Kind
from staged.ir.scope import Decision
from staged.ops import contractions, elementwise, reductions, views
from staged.ops.guard import Watch, element_axes, range_of, watch
from staged.passes.rewrite import Rewriter
from staged.passes.simplify import convert_before, views_before, widened_from
from staged.precision.narrowing import Narrowing, row_axes

_LONGEST_ROW_INDEX = 200  # In characters. Reshapes between transposes double an index each time.
_LARGEST_SCALE_EXPONENT = 126  # Its inverse is still a normal float32.


@dataclass
class Watched:
    dtype: DType
    #: The ops that read the narrowed value.
    sites: list[Node] = field(default_factory=list)


class Guard(Narrowing):
    """With `probing`, values are watched but stay wide, so no alarm hides or causes another."""

    def __init__(self, probing: bool = False) -> None:
        self._probing = probing
        #: By the name of each watch's `peaks`, in the order of the program.
        self.watches: dict[str, Watched] = {}
        self._shared: dict[tuple[Var, DType, Index], Var] = {}

    def site(
        self, new: Rewriter, node: Node, operands: list[Var], decision: Decision, static: list[bool]
    ) -> Var:
        is_product = node.primitive.kind is Kind.CONTRACTION
        if not (is_product and decision.narrows and operands[0].type.dtype == FLOAT32):
            return super().site(new, node, operands, decision, static)
        narrow, inverses = [], []
        for at, var in enumerate(operands):
            axes = row_axes(node, at)
            if static[at] and range_of(decision.dtype).low:
                var, inverse = self._scaled(new, var, axes, node)
                inverses.append(_along_result(new, inverse, node, at))
                narrow.append(var if self._probing else new.convert(var, decision.dtype))
            else:
                narrow.append(self.narrow(new, var, axes, node, static[at]))
        (result,) = new.copy(node, narrow)
        for inverse in inverses:
            result = new.emit(elementwise.mul, result, inverse)
        return result

    def narrow(
        self, new: Rewriter, var: Var, axes: tuple[int, ...], site: Node, static: bool
    ) -> Var:
        """Before the views that lead to `var`, so that its producer checks and narrows it."""
        dtype, passed = _dtype_of(site), []
        row = _row_of(var, axes) if range_of(dtype).low and not static else ZERO
        for view in views_before(new, var):
            earlier = _row_before(new, view, row)
            if earlier is None or len(earlier.key) > _LONGEST_ROW_INDEX:
                break
            passed.append(view)
            var, row = view.inputs[0], earlier
        if widened_from(new, var, dtype) is None:  # Otherwise no bit is lost.
            var = self._watch(new, var, row, site)
        return convert_before(new, var, passed, FLOAT32 if self._probing else dtype)

    def _watch(self, new: Rewriter, var: Var, row: Index, site: Node) -> Var:
        dtype = _dtype_of(site)
        fresh = Var(TensorType((row.high + 2,), INT32), f"peaks{len(self._shared)}")
        peaks = self._shared.setdefault((var, dtype, row), fresh)
        self.watches.setdefault(peaks.name, Watched(dtype)).sites.append(site)
        return new.emit(watch, var, fits=Watch(dtype, row, peaks, self.branches > 0))

    def _scaled(
        self, new: Rewriter, var: Var, axes: tuple[int, ...], site: Node
    ) -> tuple[Var, Var]:
        """`var` with its tiny rows brought into range by a power of two, and each row's inverse.

        Other rows are multiplied by 1. Only an operand that is out of range as a whole, or
        overflows, raises an alarm.
        """
        shape, spread = var.type.shape, new.producer(var, views.broadcast)
        if spread:
            own = spread.inputs[0].type.shape
            var = new.reshape(spread.inputs[0], (1,) * (len(shape) - len(own)) + own)

        def apply(name: str, *operands: Var | float) -> Var:
            inputs = [x if isinstance(x, Var) else new.constant(x, FLOAT32) for x in operands]
            return new.emit(getattr(elementwise, name), *inputs)

        peaks = new.emit(reductions.reduce_max, apply("absolute", var), axes=axes)
        kept = tuple(1 if at in axes else size for at, size in enumerate(var.type.shape))
        peaks = self._watch(new, new.reshape(peaks, kept), ZERO, site)
        exponents = apply("maximum", apply("floor", apply("log2", peaks)), -_LARGEST_SCALE_EXPONENT)
        is_tiny = apply("less", peaks, range_of(_dtype_of(site)).low)
        is_tiny = apply("bitwise_and", is_tiny, apply("less", 0, peaks))
        inverse = apply("select", is_tiny, apply("power", 2, exponents), 1)
        scale = new.emit(views.broadcast, apply("div", 1, inverse), shape=var.type.shape)
        scaled = apply("mul", var, scale)
        return new.emit(views.broadcast, scaled, shape=shape) if spread else scaled, inverse


def _dtype_of(site: Node) -> DType:
    assert site.scope.decision is not None
    return site.scope.decision.dtype


def _row_of(var: Var, axes: tuple[int, ...]) -> Index:
    others = [axis for at, axis in enumerate(element_axes(var.type.shape)) if at not in axes]
    return ravel([axis.index for axis in others], [axis.size for axis in others])


def _row_before(new: Rewriter, view: Node, row: Index) -> Index | None:
    """The row of each element of a view's operand, given that of its result."""
    source, shape = view.inputs[0].type, view.output.type.shape
    coords: Coords = tuple(axis.index for axis in element_axes(source.shape))
    if not source.size:
        return None
    if view.primitive is views.broadcast:
        coords = (ZERO,) * (len(shape) - len(coords)) + coords
    elif view.primitive is views.pad:
        fill = literal_value(new.producers.get(view.inputs[1]))
        if fill is None or fill != 0:  # It belongs to the rows, and must be checked with them.
            return None
        coords = tuple(i + pair[0] for i, pair in zip(coords, view.params["widths"], strict=True))
    else:
        assert view.primitive.place is not None
        coords = view.primitive.place(coords, source, **view.params)
    return row.substitute(dict(zip(element_axes(shape), coords, strict=True)))


def _along_result(new: Rewriter, factors: Var, node: Node, position: int) -> Var:
    """One factor for each row of an operand, spread over the contraction's result."""
    shape, own = node.output.type.shape, factors.type.shape
    if node.primitive is contractions.dot:
        ones, batch = (1,) * (len(shape) + 1 - len(own)), node.params["batch"]
        own = own[:batch] + ones + own[batch + 1 :] if position else own[:-1] + ones
    return new.emit(views.broadcast, new.reshape(factors, own), shape=shape)
