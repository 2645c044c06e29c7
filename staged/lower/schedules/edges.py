"""A kernel's padding, and the simpler kernel that serves the points which are clear of it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from staged.ir import dtypes, scalar
from staged.ir.index import Axis, Clamp, Index
from staged.ir.scalar import Expr
from staged.lower.kernel import Kernel, rewritten_stores


def edges_of(kernel: Kernel, axes: Collection[Axis]) -> list[Clamp]:
    """The clamps in its indices that move with any of these axes."""
    atoms = (atom for expr in kernel.exprs if expr.index for atom, _ in expr.index.terms)
    return [x for x in dict.fromkeys(atoms) if isinstance(x, Clamp) and not x.axes.isdisjoint(axes)]


def clear_of(kernel: Kernel, edge: Clamp) -> Kernel:
    """The kernel as it is where the clamp has no effect."""

    def rule(expr: Expr, args: list[Expr]) -> Expr:
        if (index := expr.index) and (factor := dict(index.terms).get(edge)):
            index += (edge.inner - Index([(edge, 1)])) * factor
        if (
            expr.op == "within"
            and index == edge.inner
            and Index([(edge, 1)]).is_inside(expr.detail)
        ):
            return scalar.constant(True, dtypes.BOOL)
        return scalar.make(
            expr.op, expr.dtype, *args, index=index, bound=expr.bound, detail=expr.detail
        )

    return replace(kernel, stores=rewritten_stores(kernel, rule))
