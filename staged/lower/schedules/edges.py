"""A kernel's padding, and the simpler kernel that serves the points which are clear of it."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace

from staged.ir import dtypes, scalar
from staged.ir.index import Axis, Clamp, Index
from staged.ir.scalar import Expr
from staged.ir.sizes import most
from staged.lower.kernel import Kernel, rewritten_stores

_MOST_EDGES = 8


def edges_of(kernel: Kernel, axes: Collection[Axis]) -> list[Clamp]:
    """The clamps in its indices that move with any of these axes."""
    atoms = (atom for expr in kernel.exprs if expr.index for atom, _ in expr.index.terms)
    return [x for x in dict.fromkeys(atoms) if isinstance(x, Clamp) and not x.axes.isdisjoint(axes)]


def runs_along(kernel: Kernel, length: int) -> list[Clamp]:
    """The clamps that `length` neighbours on the last axis may be clear of, the widest first."""
    last = kernel.axes[-1]
    along = (x for x in edges_of(kernel, [last]) if x.inner.stride(last) == 1)
    wide = (x for x in along if most(x.high - x.low) + 1 >= length)
    return sorted(wide, key=lambda x: -most(x.high - x.low))


def interiors(kernel: Kernel, width: int) -> dict[tuple[Clamp, ...], Kernel]:
    """Sets of clamps that vectors of this width are often clear of, and the kernel for those."""
    last, edges = kernel.axes[-1], edges_of(kernel, kernel.axes)
    if width == 1 or any(expr.bound for expr in kernel.exprs):
        return {}
    along = [x for x in edges if last in x.axes]
    wide = runs_along(kernel, width)
    outer = sorted((x for x in edges if x not in along), key=lambda x: most(x.high - x.low))
    sets: list[tuple[Clamp, ...]] = [(edge,) for edge in (wide if along else outer)]
    if wide and outer:
        middle = {x.axes: x for x in outer}.values()
        sets.insert(0, (*middle, wide[0]))
    if len(along or outer) > _MOST_EDGES:
        return {}
    return {edges: functools.reduce(clear_of, edges, kernel) for edges in sets}


def clear_of(kernel: Kernel, edge: Clamp) -> Kernel:
    """The kernel where the clamp has no effect. Other parts of a concatenation drop out."""
    held = Index([(edge, 1)])

    def rule(expr: Expr, args: list[Expr]) -> Expr:
        if (index := expr.index) and (factor := dict(index.terms).get(edge)):
            index += (edge.inner - held) * factor
        if expr.op == "within" and index and not (gap := index - edge.inner).terms:
            is_inside = (held + gap).is_inside(expr.detail)
            if is_inside or (held + gap).is_outside(expr.detail):
                return scalar.constant(is_inside, dtypes.BOOL)
        if expr.op == "select" and args[0].op == "constant":
            return args[1 if args[0].value else 2]
        return scalar.make(
            expr.op, expr.dtype, *args, index=index, bound=expr.bound, detail=expr.detail
        )

    return replace(kernel, stores=rewritten_stores(kernel, rule))
