"""Winograd's F(4 x 4, 3 x 3): a convolution as 36 matrix products, with a quarter of the work.

All of it is in float32, on operands that have been rounded and guarded already, so no narrowing
moves. The filters must be frozen, since their transform is four times their size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from staged.ir import scalar
from staged.ir.dtypes import FLOAT32, DType
from staged.ir.graph import Graph, Node, TensorType, Var
from staged.ir.index import ZERO, Index, ceil_div
from staged.ir.literal import Literal, literal
from staged.ir.primitive import Element, Kind, Operand, Primitive, no_meaning
from staged.ir.scalar import Expr
from staged.lower.layout import Layouts
from staged.ops import contractions, views
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.split import static_values

_OUT, _IN = 4, 6
# The points are 0, these and their negatives, and infinity. They round less than 1 and 2 do.
_NEAR, _FAR = 0.625, 1.5
# In multiply-adds: the time to fetch one weight from memory, and to transform one element.
_FETCH, _TRANSFORM = 20, 30

#: Gives a line's elements, which are made only if they are asked for.
_Line = Callable[[int], Expr]


def _plus(total: Expr, factor: float, x: Expr) -> Expr:
    if abs(factor) == 1:
        return scalar.make("add" if factor > 0 else "sub", FLOAT32, total, x)
    return scalar.make("fma", FLOAT32, x, scalar.constant(factor, FLOAT32), total)


def _spread(d: _Line, at: int) -> Expr:
    """The product, over the other points p, of (x - p), with `d` for the powers of x."""
    if at in (0, _IN - 1):
        first = min(at, 1)
        upper = _plus(d(first + 4), -(_NEAR**2 + _FAR**2), d(first + 2))
        return _plus(upper, (_NEAR * _FAR) ** 2, d(first))
    own, other = (_NEAR, _FAR) if at < 3 else (_FAR, _NEAR)
    even, odd = _plus(d(4), -(other**2), d(2)), _plus(d(3), -(other**2), d(1))
    return _plus(even, own if at % 2 else -own, odd)


def _gathered(m: _Line, at: int) -> Expr:
    """The sum of each point's value times that point to the power `at`."""
    near, far = (_plus(m(k), (-1) ** at, m(k + 1)) for k in (1, 3))
    if at in (0, _OUT - 1):
        return _plus(_plus(m(_IN - 1 if at else 0), _NEAR**at, near), _FAR**at, far)
    return _plus(
        scalar.make("mul", FLOAT32, near, scalar.constant(_NEAR**at, FLOAT32)), _FAR**at, far
    )


def _filter_transform() -> Any:
    points = [0, _NEAR, -_NEAR, _FAR, -_FAR]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    line = np.array([*rows, [0, 0, 1]])
    return np.kron(line, line).astype(FLOAT32)


def _in_two_passes(
    transform: Callable[[_Line, int], Expr], read: Callable[[int, int], Expr], *place: Index
) -> Expr:
    row, column = (index.constant for index in place)
    return transform(lambda j: transform(lambda i: read(i, j), row), column)


def _input_index(element: Element, x: Operand) -> Expr:
    sample, down, across, row, column, channel = element.coords

    def read(i: int, j: int) -> Expr:
        value = x.at((sample, down * _OUT + i, across * _OUT + j, channel))
        return scalar.convert(value, FLOAT32)

    return _in_two_passes(_spread, read, row, column)


def _output_index(element: Element, x: Operand) -> Expr:
    sample, down, row, across, column, feature = element.coords
    return _in_two_passes(
        _gathered,
        lambda i, j: x.at((sample, down, across, ZERO + i, ZERO + j, feature)),
        row,
        column,
    )


def _input_type(x: TensorType) -> TensorType:
    count, height, width, channels = x.shape
    return TensorType((count, height // _OUT, width // _OUT, _IN, _IN, channels), FLOAT32)


def _output_type(x: TensorType) -> TensorType:
    count, down, across, _, _, features = x.shape
    return TensorType((count, down, _OUT, across, _OUT, features), FLOAT32)


_input = Primitive("winograd_input", Kind.TILE, _input_type, no_meaning, _input_index, tile=(3, 4))
_output = Primitive(
    "winograd_output", Kind.TILE, _output_type, no_meaning, _output_index, tile=(2, 4)
)


def use_winograd(graph: Graph, frozen: Collection[Var], dtypes: Collection[DType]) -> Graph:
    """Where it pays, for operands of these dtypes."""
    candidates = {n for n in graph.nodes if _pays(n) and n.inputs[0].type.dtype in dtypes}
    if not candidates:
        return graph
    static, layouts = static_values(graph, frozen), Layouts(graph)

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
        if node not in candidates or node.inputs[1] not in static or node.output in static:
            return None
        x, filters = inputs
        if not layouts.is_row_major(node.inputs[0]):
            x = new.emit(views.store, x, reason="laid out for a contraction")
        return [_convolve(new, x, filters, node.output.type.shape)]

    return rewrite(graph, rule)


def _pays(node: Node) -> bool:
    plain = {"strides": (1, 1), "dilations": (1, 1), "groups": 1}
    if node.primitive is not contractions.conv or node.params != plain:
        return False
    *window, channels, features = node.inputs[1].type.shape
    count, height, width, _ = node.output.type.shape
    if window != [3, 3] or not channels * features * count:
        return False
    tiles = count * ceil_div(height, _OUT) * ceil_div(width, _OUT)
    transforms = tiles * _TRANSFORM * (channels + features) / (channels * features)
    return _IN**2 * (max(tiles, _FETCH) + transforms) < 0.7 * 9 * max(
        count * height * width, _FETCH
    )


def _convolve(new: Rewriter, x: Var, filters: Var, shape: tuple[int, ...]) -> Var:
    count, height, width, features = shape
    down, across, channels = ceil_div(height, _OUT), ceil_div(width, _OUT), x.type.shape[-1]
    for axis, tiles in (1, down), (2, across):
        x = new.pad_end(x, axis, tiles * _OUT + _IN - _OUT, 0)
    # A tile's points lie together, as each transform takes them together.
    points = new.reshape(new.emit(_input, x), (count * down * across, _IN**2, channels))
    weights = new.emit(
        contractions.dot,
        new.emit(literal, value=Literal.of(_filter_transform())),
        new.reshape(new.convert(filters, FLOAT32), (9, channels, features)),
        batch=0,
    )
    products = new.emit(contractions.dot, new.transpose(points, (1, 0, 2)), weights, batch=1)
    products = new.reshape(
        new.transpose(products, (1, 0, 2)), (count, down, across, _IN, _IN, features)
    )
    y = new.emit(_output, new.emit(views.store, products, reason="read by a Winograd transform"))
    y = new.reshape(y, (count, down * _OUT, across * _OUT, features))
    if y.type.shape == shape:
        return y
    return new.emit(views.strided_slice, y, ranges=tuple(map(range, shape)))
