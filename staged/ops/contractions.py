"""Matrix products and convolution. The result has the accumulator's dtype."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.errors import DTypeError, ShapeError
from staged.ir import dtypes, scalar
from staged.ir.dtypes import DType, NDArray, Shape
from staged.ir.graph import Node
from staged.ir.index import Axis
from staged.ir.primitive import Element, Kind, Operand, Primitive, Role
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div, fits, most, varies
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind
from staged.ops.rules import Batched, all_batched, dilate, replaced
from staged.ops.views import window_count, windows

Factors = list[tuple[int, Role]]
_COLUMNS_AT_ONCE = 768  # So that the float64 values of a weight's transform stay in the cache.


def extents(node: Node) -> tuple[int, int, int, int]:
    """A contraction as a batch of matrix products: (batch, rows, columns, depth)."""
    assert node.primitive.factors is not None
    factors = node.primitive.factors(*(var.type for var in node.inputs), **node.params)
    batch, rows, columns = (math.prod(n for n, its in factors if its is role) for role in Role)
    right = node.inputs[1].type.shape
    shared = node.params.get("batch", 0)
    depth = right[shared] if node.primitive is dot else math.prod(right[shared:-1])
    return batch, rows, columns, depth


def _contraction(name: str, *basics: Any, **rules: Any) -> Primitive:
    def derivative(
        xp: Any, at: int, t: Array, out: Array, *operands: Array, **params: Any
    ) -> Array:
        return bind(primitive, *replaced(operands, at, t), **params)

    rules["derivative"] = derivative
    primitive = Primitive(name, Kind.CONTRACTION, *basics, **rules)
    return primitive


def _result_dtype(name: str, lhs: TensorType, rhs: TensorType) -> DType:
    if lhs.dtype != rhs.dtype or lhs.dtype == dtypes.BOOL:
        raise DTypeError(f"{name} needs numbers of one dtype, got {lhs} and {rhs}")
    return dtypes.accumulator(lhs.dtype)


def _sum_of_products(depth: Sequence[Axis], lhs: Expr, rhs: Expr) -> Expr:
    dtype = dtypes.accumulator(lhs.dtype)
    product = scalar.make("mul", dtype, scalar.convert(lhs, dtype), scalar.convert(rhs, dtype))
    return scalar.reduce("add", depth, product)


def _widened(array: NDArray, wide: DType) -> NDArray:
    # Any order of summation is allowed, so the oracle takes the most accurate result.
    if not dtypes.is_inexact(array.dtype):
        return array
    return array.astype(np.promote_types(wide, dtypes.accumulator(array.dtype)), copy=False)


def _as_floats_if_exact(lhs: NDArray, rhs: NDArray, depth: int) -> tuple[NDArray, NDArray]:
    """Integers whose sums cannot wrap, as floats, which NumPy multiplies a hundred times faster."""
    if not dtypes.is_integer(lhs.dtype):
        return lhs, rhs
    peaks = (max(int(x.max(initial=0)), -int(x.min(initial=0))) for x in (lhs, rhs))
    if depth * math.prod(peaks) > min(dtypes.extremes(lhs.dtype)[1], 2**53):
        return lhs, rhs
    return lhs.astype(dtypes.FLOAT64), rhs.astype(dtypes.FLOAT64)


# dot: lhs[*batch, *rows, k] with rhs[*batch, k, *columns], where `batch` counts the shared axes.


def _dot_factors(lhs: TensorType, rhs: TensorType, batch: int) -> Factors:
    return [
        *((size, Role.BATCH) for size in lhs.shape[:batch]),
        *((size, Role.ROW) for size in lhs.shape[batch:-1]),
        *((size, Role.COLUMN) for size in rhs.shape[batch + 1 :]),
    ]


def _dot_type(lhs: TensorType, rhs: TensorType, batch: int) -> TensorType:
    if lhs.shape[:batch] != rhs.shape[:batch] or lhs.shape[-1] != rhs.shape[batch]:
        raise ShapeError(f"dot cannot contract {lhs} with {rhs}")
    shape = tuple(size for size, _ in _dot_factors(lhs, rhs, batch))
    return TensorType(shape, _result_dtype("dot", lhs, rhs))


def _dot(lhs: NDArray, rhs: NDArray, batch: int, wide: DType = dtypes.FLOAT64) -> NDArray:
    shared, rows, columns = lhs.shape[:batch], lhs.shape[batch:-1], rhs.shape[batch + 1 :]
    dtype, (lhs, rhs) = dtypes.accumulator(lhs.dtype), _as_floats_if_exact(lhs, rhs, lhs.shape[-1])
    left = _widened(lhs, wide).reshape(*shared, math.prod(rows), lhs.shape[-1])
    right = rhs.reshape(*shared, lhs.shape[-1], math.prod(columns))
    product = np.empty((*left.shape[:-1], right.shape[-1]), dtype)
    for start in range(0, right.shape[-1], _COLUMNS_AT_ONCE):
        block = np.s_[..., start : start + _COLUMNS_AT_ONCE]
        product[block] = np.matmul(left, _widened(right[block], wide))
    return product.reshape((*shared, *rows, *columns))


def _dot_index(element: Element, lhs: Operand, rhs: Operand, batch: int) -> Expr:
    if not lhs.type.size:
        return scalar.constant(0, element.type.dtype)
    coords, split = element.coords, len(lhs.type.shape) - 1
    (depth,) = element.reduction_axes(lhs.type.shape[-1:])
    return _sum_of_products(
        [depth],
        lhs.at((*coords[:split], depth.index)),
        rhs.at((*coords[:batch], depth.index, *coords[split:])),
    )


def _dot_pullback(
    xp: Any, at: int, t: Array, out: Array, lhs: Array, rhs: Array, batch: int
) -> Array:
    shared, depth = lhs.shape[:batch], lhs.shape[-1]
    rows, columns = math.prod(lhs.shape[batch:-1]), math.prod(rhs.shape[batch + 1 :])
    t = t.reshape(*shared, rows, columns)
    if at == 0:
        return (t @ rhs.reshape(*shared, depth, columns).mT).reshape(lhs.shape)
    return (lhs.reshape(*shared, rows, depth).mT @ t).reshape(rhs.shape)


def _dot_batch(xp: Any, batched: Batched, lhs: Array, rhs: Array, batch: int) -> Array:
    if all(batched):
        return bind(dot, lhs, rhs, batch=batch + 1)
    if batched[0]:  # More rows, so that the weights are shared.
        return xp.moveaxis(bind(dot, xp.moveaxis(lhs, 0, batch), rhs, batch=batch), batch, 0)
    return xp.moveaxis(bind(dot, lhs, xp.moveaxis(rhs, 0, batch + 1), batch=batch), lhs.ndim - 1, 0)


dot = _contraction(
    "dot",
    _dot_type,
    _dot,
    _dot_index,
    factors=_dot_factors,
    pullback=_dot_pullback,
    batching=_dot_batch,
)


# conv: x[n, *space, channels] with filters[*window, channels / groups, features], unpadded.
# Padding and other layouts are views around it, which fold into its addresses. `members` says how
# many members of a `vmap` lie side by side in the channels, which only the range guard needs.


def _conv_factors(
    x: TensorType, filters: TensorType, strides: Shape, dilations: Shape, groups: int, **_: int
) -> Factors:
    space = map(window_count, x.shape[1:-1], filters.shape[:-2], strides, dilations)
    rows = [(size, Role.ROW) for size in (x.shape[0], *space)]
    return [*rows, (groups, Role.BATCH), (filters.shape[-1] // groups, Role.COLUMN)]


def _conv_type(
    x: TensorType, filters: TensorType, strides: Shape, dilations: Shape, groups: int, **_: int
) -> TensorType:
    if x.shape[-1] != filters.shape[-2] * groups or filters.shape[-1] % groups:
        raise ShapeError(f"conv cannot apply {filters} to {x} in {groups} groups")
    rows = [size for size, _ in _conv_factors(x, filters, strides, dilations, groups)[:-2]]
    if not all(fits(1, size) for size in (*rows[1:], *filters.shape[:-2])):
        raise ShapeError(
            f"conv's window {filters.shape[:-2]}, dilated by {dilations}, does not fit in "
            f"the padded input {x.shape[1:-1]}",
            "Use a larger input or more padding.",
        )
    return TensorType((*rows, filters.shape[-1]), _result_dtype("conv", x, filters))


def _conv(
    x: NDArray,
    filters: NDArray,
    strides: Shape,
    dilations: Shape,
    groups: int,
    members: int,
    wide: DType = dtypes.FLOAT64,
) -> NDArray:
    dtype = dtypes.accumulator(x.dtype)
    x, filters = _as_floats_if_exact(x, filters, math.prod(filters.shape[:-1]))
    x, filters = _widened(x, wide), _widened(filters, wide)
    *window, channels, features = filters.shape
    space = list(map(window_count, x.shape[1:-1], window, strides, dilations))
    rows = len(x) * math.prod(space)
    total = np.zeros((groups, rows, features // groups), x.dtype)
    for tap in itertools.product(*map(range, window)):
        sides = zip(tap, space, strides, dilations, strict=True)
        taken = x[:, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in sides)]
        weights = filters[tap].reshape(channels, groups, features // groups)
        total += taken.reshape(rows, groups, channels).swapaxes(0, 1) @ weights.swapaxes(0, 1)
    return total.swapaxes(0, 1).reshape(len(x), *space, features).astype(dtype)


def _conv_index(
    element: Element,
    x: Operand,
    filters: Operand,
    strides: Shape,
    dilations: Shape,
    groups: int,
    members: int,
) -> Expr:
    if not filters.type.size:
        return scalar.constant(0, element.type.dtype)
    sample, *space, feature = element.coords
    *_, channels, features = filters.type.shape
    depth = element.reduction_axes(filters.type.shape[:-1])
    *taps, channel = (axis.index for axis in depth)
    sides = zip(space, taps, strides, dilations, strict=True)
    position = [start * stride + tap * dilation for start, tap, stride, dilation in sides]
    return _sum_of_products(
        depth,
        x.at((sample, *position, feature // (features // groups) * channels + channel)),
        filters.at((*taps, channel, feature)),
    )


def conv_adjoint(
    xp: Any,
    y: Array,
    filters: Array,
    space: Shape,
    strides: Shape,
    dilations: Shape,
    groups: int,
    members: int = 1,
) -> Array:
    """The transpose of `conv` on inputs of the size `space`, applied to `y`."""
    *window, channels, features = filters.shape
    sides = zip(window, strides, dilations, strict=True)
    phases = [stride if gap == 1 and not varies(size) else 1 for size, stride, gap in sides]
    if math.prod(phases) > 1:
        return _adjoint_by_phases(
            xp, y, filters, space, strides, dilations, groups, members, phases
        )
    for axis, size in enumerate(space):
        reach = (window[axis] - 1) * dilations[axis]
        y = dilate(xp, y, axis + 1, strides[axis], reach, size + reach)
    flipped = xp.flip(filters, range(len(window)))
    grouped = flipped.reshape(*window, channels, groups, features // groups)
    swapped = grouped.swapaxes(-1, -3).reshape(*window, features // groups, groups * channels)
    params = {"strides": (1,) * len(window), "dilations": dilations, "groups": groups}
    return bind(conv, y, swapped.astype(y.dtype), **params, members=members)


def _adjoint_by_phases(
    xp: Any, y: Array, filters: Array, space: Shape, strides: Shape, dilations: Shape, groups: int,
    members: int, phases: list[int],
) -> Array:  # fmt: skip
    """Each position within a stride becomes a channel, so no zeros are put between the inputs.

    The window is filled up with zeros to whole strides, unless it is shorter than one.
    """
    (*window, channels, features), rank = filters.shape, len(phases)
    taps, coarse = (tuple(map(ceil_div, sizes, phases)) for sizes in (window, space))
    used = [min(most(size), phase) for size, phase in zip(window, phases, strict=True)]
    ends = [(0, count * part - size) for count, part, size in zip(taps, used, window, strict=True)]
    filters = xp.pad(filters, [*ends, (0, 0), (0, 0)])
    split = filters.reshape(*itertools.chain(*zip(taps, used, strict=True)), channels, features)
    split = xp.moveaxis(split, range(1, 2 * rank, 2), range(rank, 2 * rank))
    merged = split.reshape(*taps, math.prod(used) * channels, features)
    rest = tuple(map(operator.floordiv, strides, phases))
    x = conv_adjoint(xp, y, merged, coarse, rest, dilations, groups, members)
    x = x.reshape(y.shape[0], *coarse, groups, *used, channels)
    gaps = [(0, phase - part) for phase, part in zip(phases, used, strict=True)]
    x = xp.pad(x, [*[(0, 0)] * (rank + 2), *gaps, (0, 0)])
    x = xp.moveaxis(x, range(rank + 2, 2 * rank + 2), range(2, 2 * rank + 1, 2))
    x = x.reshape(y.shape[0], *map(operator.mul, coarse, phases), groups * channels)
    return x[:, *map(slice, space)]


def _conv_pullback(
    xp: Any, at: int, t: Array, out: Array, x: Array, filters: Array, strides: Shape,
    dilations: Shape, groups: int, members: int,
) -> Array:  # fmt: skip
    if at == 0:
        return conv_adjoint(xp, t, filters, x.shape[1:-1], strides, dilations, groups, members)
    *window, channels, features = filters.shape
    spans = tuple((size - 1) * gap + 1 for size, gap in zip(window, dilations, strict=True))
    patches = bind(windows, x, axes=tuple(range(1, x.ndim - 1)), window=spans, strides=strides)
    patches = patches[(..., *(slice(None, None, gap) for gap in dilations))]
    rows, taps = math.prod(t.shape[:-1]), math.prod(window)
    patches = patches.reshape(rows, groups, channels, taps)
    sums = xp.einsum("rgct,rgf->tcgf", patches, t.reshape(rows, groups, features // groups))
    return sums.reshape(filters.shape)


def _conv_batch(xp: Any, batched: Batched, x: Array, filters: Array, **params: Any) -> Array:
    if not batched[1]:
        samples = x.reshape(math.prod(x.shape[:2]), *x.shape[2:])
        y = bind(conv, samples, filters, **params)
        return y.reshape(*x.shape[:2], *y.shape[1:])
    # Each member of the batch becomes a group of channels.
    size, operands = filters.shape[0], all_batched(xp, batched, x, filters)
    merged = [xp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], size * a.shape[-1]) for a in operands]
    params.update(groups=params["groups"] * size, members=params["members"] * size)
    y = bind(conv, *merged, **params)
    return xp.moveaxis(y.reshape(*y.shape[:-1], size, filters.shape[-1]), -2, 0)


conv = _contraction(
    "conv",
    _conv_type,
    _conv,
    _conv_index,
    factors=_conv_factors,
    pullback=_conv_pullback,
    batching=_conv_batch,
)
