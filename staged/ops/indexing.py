"""Reading and writing at run-time positions along one axis.

With x[*batch, *before, n, *after] and positions[*batch, *picks], the elements read or written
have the shape [*batch, *before, *picks, *after]. `batch` counts the shared axes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.errors import DTypeError, ShapeError
from staged.ir import dtypes, scalar
from staged.ir.dtypes import NDArray, Shape
from staged.ir.index import Axis
from staged.ir.primitive import Element, Kind, Operand, Primitive
from staged.ir.scalar import Expr
from staged.ir.sizes import fits, indicator, maximum, minimum, most, varies
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind
from staged.ops import views
from staged.ops.rules import Batched, all_batched, product_of_others, replaced

_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_SMALL_PART = 16


def is_small_part(part: TensorType, whole: TensorType) -> bool:
    """Whether `part` is worth handling by itself, to avoid a pass over `whole`."""
    return 0 < most(part.size) * _SMALL_PART <= most(whole.size)


def _picked_shape(x: Any, positions: Any, axis: int, batch: int) -> Shape:
    return replaced(x.shape, axis, *positions.shape[batch:])


def _picked_type(x: TensorType, positions: TensorType, axis: int, batch: int) -> TensorType:
    if not dtypes.is_integer(positions.dtype):
        raise DTypeError(f"cannot index with {positions}", "Indices must be integers.")
    if positions.shape[:batch] != x.shape[:batch]:
        raise ShapeError(f"cannot index {x} with {positions}")
    return TensorType(_picked_shape(x, positions, axis, batch), x.dtype)


def _in_four_axes(array: NDArray, like: Shape, axis: int, batch: int, count: int) -> NDArray:
    """`array` viewed as [batch, the indexed axis or the picks, before, after]."""
    shared, before, after = map(math.prod, (like[:batch], like[batch:axis], like[axis + 1 :]))
    return array.reshape(shared, before, count, after).swapaxes(1, 2)


def _in_rows(positions: NDArray, batch: int) -> NDArray:
    return positions.reshape(math.prod(positions.shape[:batch]), math.prod(positions.shape[batch:]))


def _at_position(
    element: Element, x: Operand, positions: Operand, axis: int, batch: int
) -> tuple[Expr, Expr, tuple[Axis]]:
    """For one picked element: its position, the element of `x` there, and the axis between them."""
    coords, stop = element.coords, axis + len(positions.type.shape) - batch
    taken = element.lookup_axis(x.type.shape[axis])
    value = x.at((*coords[:axis], taken.index, *coords[stop:]))
    return positions.at((*coords[:batch], *coords[axis:stop])), value, (taken,)


# take: positions out of range clamp.


def _take_type(x: TensorType, positions: TensorType, axis: int, batch: int) -> TensorType:
    result = _picked_type(x, positions, axis, batch)
    size, taken = x.shape[axis], indicator(result.size)
    if size not in result.shape and not fits(taken, indicator(size) if varies(taken) else size):
        raise ShapeError(f"cannot take elements from the empty axis {axis} of {x}")
    return result


def _last_position(x: Any, positions: Any, axis: int) -> int:
    return maximum(minimum(x.shape[axis] - 1, int(np.iinfo(positions.dtype).max)), 0)


def _take(x: NDArray, positions: NDArray, axis: int, batch: int) -> NDArray:
    shape = _picked_shape(x, positions, axis, batch)
    if not math.prod(shape):
        return np.empty(shape, x.dtype)
    last = _last_position(x, positions, axis)
    rows = np.clip(_in_rows(positions, batch), 0, last).astype(np.intp)
    table = _in_four_axes(x, x.shape, axis, batch, x.shape[axis])
    picked: NDArray = table[np.arange(len(rows))[:, None], rows]
    return picked.swapaxes(1, 2).reshape(shape)


def _take_index(element: Element, x: Operand, positions: Operand, axis: int, batch: int) -> Expr:
    position, value, bound = _at_position(element, x, positions, axis, batch)
    return scalar.make("lookup", value.dtype, position, value, bound=bound)


def picks_one(positions: Any, batch: int) -> bool:
    """Whether each member of the batch has one position, so that none can repeat."""
    return math.prod(positions.shape[batch:]) == 1


def add_where_taken(
    xp: Any, total: Array, positions: Array, t: Array, axis: int, batch: int, unique: bool = False
) -> Array:
    """`total`, with `t` added to the elements that `take` reads. Repeats are summed unnarrowed."""
    unique = unique or picks_one(positions, batch)
    dtype = total.dtype if unique else dtypes.accumulator(total.dtype)
    clamped = xp.clip(positions, 0, _last_position(total, positions, axis))
    params = {"axis": axis, "batch": batch, "combiner": "add", "unique": unique}
    summed = bind(scatter, total.astype(dtype), clamped, t.astype(dtype), **params)
    return summed.astype(total.dtype)


def _take_pullback(
    xp: Any, at: int, t: Array, out: Array, x: Array, positions: Array, axis: int, batch: int
) -> Array:
    return add_where_taken(xp, xp.zeros(x.shape, t.dtype), positions, t, axis, batch)


def _take_batch(
    xp: Any, batched: Batched, x: Array, positions: Array, axis: int, batch: int
) -> Array:
    if batched[0] or batch:
        return bind(take, *all_batched(xp, batched, x, positions), axis=axis + 1, batch=batch + 1)
    return xp.moveaxis(bind(take, x, positions, axis=axis, batch=0), axis, 0)


take: Primitive = Primitive(
    "take",
    Kind.VIEW,
    _take_type,
    _take,
    _take_index,
    cost=0,
    derivative=lambda xp, at, t, out, x, positions, **params: bind(take, t, positions, **params),
    pullback=_take_pullback,
    batching=_take_batch,
)

#: The views that indexing is made of. Each element of a result is one of the first operand.
PICKING_VIEWS = frozenset({take, views.strided_slice, views.reshape, views.transpose})


# scatter: updates are applied in order, and those out of range are dropped. `combiner` is an
# elementwise op, or None to replace. `unique` promises that no position repeats.


def _scatter_type(
    x: TensorType, positions: TensorType, updates: TensorType, axis: int, batch: int, **params: Any
) -> TensorType:
    if dtypes.is_complex(x.dtype) and params["combiner"] not in (None, "add"):
        raise DTypeError(f"an update of {x} can only set, add or subtract")
    if updates != _picked_type(x, positions, axis, batch):
        raise ShapeError(f"cannot write {updates} into {x} at {positions}")
    return x


def _scatter(
    x: NDArray, positions: NDArray, updates: NDArray, axis: int, batch: int, combiner: str | None,
    unique: bool,
) -> NDArray:  # fmt: skip
    scatter_into(result := np.array(x, order="C"), positions, updates, axis, batch, combiner)
    return result


def scatter_into(
    x: NDArray, positions: NDArray, updates: NDArray, axis: int, batch: int, combiner: str | None
) -> None:
    """`scatter` in place, on a row-major array."""
    rows, target = _in_rows(positions, batch), _in_four_axes(x, x.shape, axis, batch, x.shape[axis])
    valid = np.nonzero((rows >= 0) & (rows < x.shape[axis]))
    places = valid[0], rows[valid].astype(np.intp)
    values = _in_four_axes(updates, x.shape, axis, batch, rows.shape[1])[valid]
    if combiner is None:
        target[places] = values
    else:
        _UFUNCS[combiner].at(target, places, values)


def _scatter_index(
    element: Element, x: Operand, positions: Operand, updates: Operand, axis: int, batch: int,
    combiner: str | None, unique: bool,
) -> Expr:  # fmt: skip
    position, old, bound = _at_position(element, x, positions, axis, batch)
    new = updates.at(element.coords)
    return scalar.make("update", new.dtype, position, new, old, bound=bound, detail=combiner)


class _Scattered:
    """The partial derivatives of one scatter. Each multiplies a tangent or a cotangent."""

    def __init__(self, xp: Any, out: Array, *operands: Array, **params: Any) -> None:
        self._xp, self._out, self._params = xp, out, params
        self._x, self._positions, self._updates = operands
        self._combiner = params["combiner"]

    def spread(self, start: Array, values: Array, combiner: str | None) -> Array:
        """`values` scattered at the same positions, into an array like `x` that holds `start`."""
        start = self._xp.broadcast_to(self._xp.asarray(start, values.dtype), self._x.shape)
        return bind(
            scatter, start, self._positions, values, **{**self._params, "combiner": combiner}
        )

    def gather(self, values: Array) -> Array:
        """`values` at each update's position, and 0 for an update that is dropped."""
        axis, batch = self._params["axis"], self._params["batch"]
        positions, size = self._positions, self._x.shape[axis]
        valid = (positions >= 0) & (positions <= minimum(size - 1, np.iinfo(positions.dtype).max))
        ones = [
            *range(batch, axis),
            *range(self._updates.ndim + axis + 1 - self._x.ndim, self._updates.ndim),
        ]
        taken = bind(take, values, positions, axis=axis, batch=batch)
        return self._xp.where(self._xp.expand_dims(valid, ones), taken, 0)

    def weighted(self, position: int, t: Array) -> Array:
        """`t` times the partial derivatives for `x` (`position` 0) or for the updates (2)."""
        xp, x, updates = self._xp, self._x, self._updates
        if self._combiner == "add":
            return t
        if self._combiner is None:
            if position == 0:
                return self.spread(t, xp.zeros_like(updates), None)
            if self._params["unique"]:
                return t
            order = xp.arange(1, updates.size + 1).reshape(updates.shape)
            return xp.where(self.gather(self.spread(0, order, None)) == order, t, 0)
        if self._combiner == "mul":
            if position == 0:
                return self.spread(t, updates, "mul")
            if self._params["unique"]:
                return t * self.gather(x)
            rest = self.spread(x, xp.where(updates == 0, 1, updates), "mul")
            zeros = self.spread(0, (updates == 0).astype(int), "add")
            return t * product_of_others(xp, updates, self.gather(rest), self.gather(zeros))
        if self._params["unique"]:  # Only the updated elements are touched.
            old, new = self.gather(x), self.gather(self._out)
            own, other, part = (updates, old, t) if position else (old, updates, self.gather(t))
            part = xp.where(own == new, xp.where(other == new, part / 2, part), 0)
            return part if position else self.spread(t, part, None)
        kept, chosen = x == self._out, updates == self.gather(self._out)
        ties = xp.maximum(self.spread(kept, chosen.astype(int), "add"), 1)
        if position == 0:
            return xp.where(kept, t / ties, 0)
        return xp.where(chosen, t / xp.maximum(self.gather(ties), 1), 0)


def scatter_tangent(xp: Any, tangents: Sequence[Array], *values: Array, **params: Any) -> Array:
    """The derivative for all operands at once, so that it too is an update. None is zero."""
    scattered, (of_x, _, of_updates) = _Scattered(xp, *values, **params), tangents
    if of_updates is None:
        return scattered.weighted(0, of_x)
    if params["combiner"] is None:
        return scattered.spread(0 if of_x is None else of_x, of_updates, None)
    start = 0 if of_x is None else scattered.weighted(0, of_x)
    return scattered.spread(start, scattered.weighted(2, of_updates), "add")


def _scatter_pullback(xp: Any, at: int, t: Array, *values: Array, **params: Any) -> Array:
    scattered = _Scattered(xp, *values, **params)
    return scattered.weighted(at, t if at == 0 else scattered.gather(t))


def _scatter_batch(
    xp: Any, batched: Batched, *operands: Array, axis: int, batch: int, **params: Any
) -> Array:
    operands = tuple(all_batched(xp, batched, *operands))
    return bind(scatter, *operands, axis=axis + 1, batch=batch + 1, **params)


scatter = Primitive(
    "scatter",
    Kind.UPDATE,
    _scatter_type,
    _scatter,
    _scatter_index,
    pullback=_scatter_pullback,
    batching=_scatter_batch,
)
