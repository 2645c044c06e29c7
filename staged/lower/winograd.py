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
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import Literal, literal
from staged.ir.primitive import Element, Kind, Operand, Primitive, Role, no_meaning
from staged.ir.sizes import ceil_div, indicator, maximum, varies
from staged.ir.tensor_type import TensorType
from staged.ops import contractions, views
from staged.ops.runs import Run
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.split import invariant_values

#: The sides of a tile of results, and of the inputs that it needs.
OUT, IN = 4, 6
#: The interpolation points are 0, +-NEAR, +-FAR and infinity. These round less than 1 and 2 do.
NEAR, FAR = 0.625, 1.5
# In multiply-adds: the time to fetch one weight from memory, and to transform one element.
_FETCH, _TRANSFORM = 30, 14
_SAVING = 70  # Winograd is worth its memory below this percentage of the direct form's time.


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
    """Replaces each 3 x 3 convolution that is expected to be faster by Winograd's algorithm.

    `speeds` has the direct form's relative speed, by the name of each dtype that may use it.
    """
    candidates = {node: pays for node in graph.nodes if (pays := _pays(node, speeds))}
    if not candidates:
        return graph
    invariant = invariant_values(graph, frozen)

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
        if node not in candidates or node.inputs[1] not in invariant or node.output in invariant:
            return None
        x, filters = inputs
        taps = new.reshape(new.convert(filters, FLOAT32), (9, *filters.type.shape[2:]))
        transform = new.emit(literal, value=Literal.of(_filter_transform()))
        points = new.emit(contractions.dot, transform, taps, batch=0)
        if not varies(candidates[node]):
            return [new.emit(winograd, x, points)]
        # Each call's sizes decide. One of the two forms gets all the samples, and the other none.
        count = x.type.shape[0]
        fast, direct = (
            new.slice(x, 0, Run(0, count * n)) for n in (candidates[node], 1 - candidates[node])
        )
        parts = new.emit(winograd, fast, points), *new.copy(node, [direct, filters])
        return [new.emit(views.concatenate, *parts, axis=0)]

    return rewrite(graph, rule)


def _pays(node: Node, speeds: Mapping[str, float]) -> int:
    """1 where Winograd's algorithm is the faster, and 0 elsewhere. That may vary with the sizes."""
    plain = {"strides": (1, 1), "dilations": (1, 1), "groups": 1, "members": 1}
    if node.primitive is not contractions.conv or node.params != plain:
        return 0
    *window, channels, features = node.inputs[1].type.shape
    count, height, width, _ = node.output.type.shape
    speed, weights = speeds.get(dtypes.name(node.inputs[0].type.dtype)), channels * features
    if window != [3, 3] or varies(weights) or not speed or not weights * count:
        return 0
    # Both times are multiplied by the speed in percent, so that they are integers.
    tiles, percent = count * ceil_div(height, OUT) * ceil_div(width, OUT), round(100 * speed)
    transforms = tiles * _TRANSFORM * (channels + features)
    ours = IN**2 * (maximum(tiles, _FETCH) * weights + transforms) * percent
    direct = 9 * maximum(100 * count * height * width, _FETCH * percent) * weights
    return indicator(_SAVING * direct - 100 * ours)
