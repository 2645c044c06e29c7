"""Winograd's F(4 x 4, 3 x 3): a convolution as 36 matrix products, with a quarter of the work.

This chooses the convolutions and transforms their filters; `schedules.winograd_tile` does the rest.
All of it is in float32, on operands that have been rounded and guarded already, so no narrowing
moves. The filters must be frozen, since their transform is four times their size.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from staged.ir import dtypes, scalar
from staged.ir.dtypes import FLOAT32
from staged.ir.graph import Graph, Node, TensorType, Var
from staged.ir.index import ceil_div
from staged.ir.literal import Literal, literal
from staged.ir.primitive import Element, Kind, Operand, Primitive, Role, no_meaning
from staged.ops import contractions
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.split import static_values

#: The sides of a tile of results, and of the inputs that it needs.
OUT, IN = 4, 6
#: The points are 0, these and their negatives, and infinity. They round less than 1 and 2 do.
NEAR, FAR = 0.625, 1.5
# In multiply-adds: the time to fetch one weight from memory, and to transform one element.
_FETCH, _TRANSFORM = 30, 14
_SAVING = 0.7  # The share of the direct time that it must come within, to be worth its memory.


def _factors(x: TensorType, points: TensorType) -> list[tuple[int, Role]]:
    count, height, width, _ = x.shape
    rows = [(size, Role.ROW) for size in (count, height - 2, width - 2)]
    return [*rows, (points.shape[-1], Role.COLUMN)]


def _index(element: Element, x: Operand, points: Operand) -> scalar.Expr:
    """The convolution, but with nine of the transformed filters standing for the nine taps.

    So this gives the schedule its operands and its epilogue, and is not to be evaluated as it is.
    """
    sample, down, across, feature = element.coords
    i, j, channel = depth = element.reduction_axes((3, 3, x.type.shape[-1]))
    value = x.at((sample, down + i.index, across + j.index, channel.index))
    weight = points.at((i.index * 3 + j.index, channel.index, feature))
    product = scalar.make("mul", FLOAT32, scalar.convert(value, FLOAT32), weight)
    return scalar.reduce("add", depth, product)


#: x[n, height, width, channels], padded already, with points[36, channels, features].
winograd = Primitive(
    "winograd",
    Kind.CONTRACTION,
    lambda *types: TensorType(tuple(size for size, _ in _factors(*types)), FLOAT32),
    no_meaning,
    _index,
    factors=_factors,
)


def _filter_transform() -> Any:
    points = [0, NEAR, -NEAR, FAR, -FAR]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    line = np.array([*rows, [0, 0, 1]])
    return np.kron(line, line).astype(FLOAT32)


def use_winograd(graph: Graph, frozen: Collection[Var], speeds: Mapping[str, float]) -> Graph:
    """Where it pays. `speeds` has the direct form's speed by each usable dtype's name."""
    candidates = {n for n in graph.nodes if _pays(n, speeds)}
    if not candidates:
        return graph
    static = static_values(graph, frozen)

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
        if node not in candidates or node.inputs[1] not in static or node.output in static:
            return None
        x, filters = inputs
        taps = new.reshape(new.convert(filters, FLOAT32), (9, *filters.type.shape[2:]))
        transform = new.emit(literal, value=Literal.of(_filter_transform()))
        return [new.emit(winograd, x, new.emit(contractions.dot, transform, taps, batch=0))]

    return rewrite(graph, rule)


def _pays(node: Node, speeds: Mapping[str, float]) -> bool:
    plain = {"strides": (1, 1), "dilations": (1, 1), "groups": 1}
    if node.primitive is not contractions.conv or node.params != plain:
        return False
    *window, channels, features = node.inputs[1].type.shape
    count, height, width, _ = node.output.type.shape
    speed = speeds.get(dtypes.name(node.inputs[0].type.dtype))
    if window != [3, 3] or not speed or not channels * features * count:
        return False
    tiles = count * ceil_div(height, OUT) * ceil_div(width, OUT)
    transforms = tiles * _TRANSFORM * (channels + features) / (channels * features)
    direct = 9 * max(count * height * width / speed, _FETCH)
    return IN**2 * (max(tiles, _FETCH) + transforms) < _SAVING * direct
