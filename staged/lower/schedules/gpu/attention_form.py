"""Attention's weights as one expression of a score, so that no row of scores need be kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from staged.ir import scalar
from staged.ir.dtypes import BOOL, FLOAT32
from staged.ir.index import Axis, Index
from staged.ir.scalar import Expr
from staged.lower.kernel import Blocked, Kernel, Store, reindexed


class Weights(NamedTuple):
    """The second product's left operand, at each `row` of a block and each `key`."""

    row: Axis
    key: Axis
    value: Expr
    #: The first product, which `value` is a function of.
    score: Expr
    #: Whether the key is no padding, which a schedule must tell it.
    exists: Expr

    @property
    def reductions(self) -> list[Expr]:
        """Those along the keys, each after those that it reads."""
        exprs = scalar.walk([self.value])
        return [expr for expr in exprs if expr.op == "reduce" and expr is not self.score]


def weights_of(blocked: Blocked) -> Weights | None:
    """None unless every stage reads the one before at its own row and key alone."""
    first, *middle, last = blocked.stages
    (_, row, key), (score,), (total,) = first.axes, first.reductions, last.reductions
    if score.dtype != FLOAT32 or total.dtype != FLOAT32 or len(total.bound) != 1:
        return None
    stored: dict[tuple[int, Index | None], Expr | None] = {}
    exists = scalar.make("within", BOOL, index=key.index, detail=key.size)

    def inlined(root: Expr) -> Expr | None:
        new: dict[Expr, Expr] = {}
        for x in scalar.walk([root]):
            if x.op == "watch":
                seen = scalar.make(
                    "select", x.dtype, exists, new[x.args[0]], scalar.constant(0, x.dtype)
                )
                new[x] = scalar.remade(x, [seen, *x.args[1:]])
            elif x.op != "load" or x.detail < blocked.shared:
                new[x] = scalar.remade(x, map(new.__getitem__, x.args))
            elif value := stored.get((x.detail, x.index)):
                new[x] = value
            else:
                return None
        return new[root]

    def store(stores: Sequence[Store]) -> bool:
        values = {(x.buffer, x.index): inlined(x.value) for x in stores}
        stored.update(values.items())
        return None not in values.values()

    store(first.stores)
    for stage in middle:
        bounds = [expr.bound for expr in stage.reductions]
        along = {*stage.axes, *stage.inner, *(axis for its in bounds for axis in its)} - {row}
        if (
            any(axis.size != key.size for axis in along)
            or len({*stage.axes, *stage.inner} - {row}) > 1
            or any(len(x.bound) != 1 or x.dtype != FLOAT32 for x in stage.reductions)
            or any(not along.isdisjoint(x.free_axes) for x in stage.reductions)
            or not store(_along(stage, along, key).stores)
        ):
            return None
    (total,) = _along(last, set(total.bound), key).reductions
    value = inlined(total.args[0].args[0])
    return None if value is None else Weights(row, key, value, score, exists)


def _along(stage: Kernel, axes: set[Axis], key: Axis) -> Kernel:
    values = dict.fromkeys(axes, key.index)
    return reindexed(stage, values, lambda nest: tuple(key if x in axes else x for x in nest))


def is_softmax(peak: Expr, total: Expr) -> bool:
    """Whether `peak` is the maximum of some x, and `total` the sum of exp(x - peak)."""
    (term,) = total.args
    return (peak.detail, total.detail, term.op) == ("max", "add", "exp") and (
        term.args[0] is scalar.make("sub", FLOAT32, peak.args[0], peak)
    )
