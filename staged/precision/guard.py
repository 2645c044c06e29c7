"""The range guard: a `watch` before each narrowing."""

from __future__ import annotations

from dataclasses import dataclass, field

from staged.ir.dtypes import FLOAT32, INT32, DType
from staged.ir.graph import Node, Var
from staged.ir.index import ZERO, Coords, Index, ravel
from staged.ir.literal import literal_value
from staged.ir.scope import Decision
from staged.ir.sizes import maximum, room
from staged.ir.tensor_type import TensorType
from staged.ops import elementwise, views
from staged.ops.guard import Watch, element_axes, range_of, watch
from staged.passes.rewrite import Rewriter
from staged.passes.simplify import convert_before, views_before, widened_from
from staged.precision.narrowing import Narrowing

_LONGEST_ROW_INDEX = 200  # In characters. Reshapes between transposes double an index each time.


@dataclass
class Watched:
    """What one watch checks: the narrow dtype, and the sites that depend on it."""

    dtype: DType
    #: The ops that read the narrowed value.
    sites: list[Node] = field(default_factory=list)


class GuardedNarrowing(Narrowing):
    """Narrows as `Narrowing` does, with a `watch` before each conversion.

    With `probing`, each site's range is checked but nothing is narrowed. That finds every site that
    is out of range, as no alarm then hides or causes another.
    """

    def __init__(self, probing: bool = False) -> None:
        super().__init__(scales_weights=True)
        self._probing = probing
        #: By the name of each watch's `peaks`, in the order of the program.
        self.watches: dict[str, Watched] = {}
        self._shared: dict[tuple[Var, DType, Index], Var] = {}

    def site(
        self,
        new: Rewriter,
        node: Node,
        operands: list[Var],
        decision: Decision,
        invariant: list[bool],
    ) -> Var:
        result = super().site(new, node, operands, decision, invariant)
        return self._watch(new, result, ZERO, node) if decision.watches_result else result

    def checked_peaks(self, new: Rewriter, peaks: Var, site: Node) -> Var:
        """An overflow is an alarm, and so are weights whose rows are all too small."""
        assert site.scope.decision is not None
        if site.scope.decision.scales:
            ones = new.emit(elementwise.maximum, peaks, new.constant(1, FLOAT32))
            return new.emit(elementwise.minimum, peaks, self._watch(new, ones, ZERO, site))
        return self._watch(new, peaks, ZERO, site)

    def converted(self, new: Rewriter, var: Var, site: Node) -> Var:
        return var if self._probing else super().converted(new, var, site)

    def narrow(
        self, new: Rewriter, var: Var, axes: tuple[int, ...], site: Node, invariant: bool
    ) -> Var:
        """Watches and converts ahead of the views that lead to `var`, so its producer does both."""
        dtype, passed = _dtype_of(site), []
        row = _row_of(var, axes) if range_of(dtype).low and not invariant else ZERO
        for view in views_before(new, var):
            earlier = _row_before(new, view, row)
            if earlier is None or len(earlier.key) > _LONGEST_ROW_INDEX:
                break
            passed.append(view)
            var, row = view.inputs[0], earlier
        if widened_from(new, var, dtype) is None:  # If it was narrow before, it fits.
            var = self._watch(new, var, row, site)
        return convert_before(new, var, passed, FLOAT32 if self._probing else dtype)

    def _watch(self, new: Rewriter, var: Var, row: Index, site: Node) -> Var:
        dtype = _dtype_of(site)
        fresh = Var(
            TensorType((room(maximum(row.high, 0)) + 2,), INT32), f"peaks{len(self._shared)}"
        )
        peaks = self._shared.setdefault((var, dtype, row), fresh)
        self.watches.setdefault(peaks.name, Watched(dtype)).sites.append(site)
        return new.emit(watch, var, fits=Watch(dtype, row, peaks, self.branches > 0))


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
        if fill is None or fill != 0:  # The fill must be checked with the rows.
            return None
        coords = tuple(i + pair[0] for i, pair in zip(coords, view.params["widths"], strict=True))
    else:
        assert view.primitive.place is not None
        coords = view.primitive.place(coords, source, **view.params)
    return row.substitute(dict(zip(element_axes(shape), coords, strict=True)))
