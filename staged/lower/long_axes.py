"""Divides what is too long for one work item: reductions, dot products and concatenations.

Parts run in parallel and round less. They also keep Mesa's lavapipe right, which silently ends
an invocation's loops after 65,535 iterations.
"""

from __future__ import annotations

import math

from staged.ir.dtypes import Shape
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Primitive
from staged.ops import contractions, elementwise, reductions, views
from staged.passes.rewrite import Rewriter, rewrite

LONGEST_REDUCTION = 16384
_PART = 4096
_WIDEST_CONCATENATION = 8
_COMBINE = {
    "add": elementwise.add,
    "mul": elementwise.mul,
    "max": elementwise.maximum,
    "min": elementwise.minimum,
}


def divide_long_axes(graph: Graph) -> Graph:
    return rewrite(graph, _divide)


def _divide(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
    if any(not var.type.size for var in inputs) and node.primitive is not views.concatenate:
        return None
    if node.primitive in reductions.COMBINERS:
        return [_reduce(new, node.primitive, inputs[0], node.params["axes"])]
    if node.primitive is contractions.dot and inputs[0].type.shape[-1] > LONGEST_REDUCTION:
        return [_dot_in_parts(new, inputs[0], inputs[1], node.params["batch"])]
    if node.primitive is views.concatenate:
        while len(inputs) > _WIDEST_CONCATENATION:
            starts = range(0, len(inputs), _WIDEST_CONCATENATION)
            inputs = [new.copy(node, inputs[at : at + _WIDEST_CONCATENATION])[0] for at in starts]
        return list(new.copy(node, inputs))
    return None


def _in_parts(new: Rewriter, var: Var, axis: int) -> tuple[Var, Var | None]:
    """`axis` as (parts, _PART), and whatever is left over."""
    shape = var.type.shape
    parts, left_over = divmod(shape[axis], _PART)

    def cut(taken: range) -> Var:
        ranges = tuple(taken if at == axis else range(size) for at, size in enumerate(shape))
        return new.emit(views.strided_slice, var, ranges=ranges)

    whole = cut(range(parts * _PART)) if left_over else var
    whole = new.reshape(whole, (*shape[:axis], parts, _PART, *shape[axis + 1 :]))
    return whole, cut(range(parts * _PART, shape[axis])) if left_over else None


def _reduce(new: Rewriter, primitive: Primitive, var: Var, axes: Shape) -> Var:
    sizes = [var.type.shape[axis] for axis in axes]
    if math.prod(sizes) <= LONGEST_REDUCTION:
        return new.emit(primitive, var, axes=axes) if axes else var
    if sizes[-1] <= LONGEST_REDUCTION:
        cut = min(at for at in range(len(axes)) if math.prod(sizes[at:]) <= LONGEST_REDUCTION)
        return _reduce(new, primitive, new.emit(primitive, var, axes=axes[cut:]), axes[:cut])
    whole, rest = _in_parts(new, var, axes[-1])
    total = _reduce(new, primitive, new.emit(primitive, whole, axes=(axes[-1] + 1,)), axes)
    if rest is None:
        return total
    combine = _COMBINE[reductions.COMBINERS[primitive]]
    return new.emit(combine, total, _reduce(new, primitive, rest, axes))


def _dot_in_parts(new: Rewriter, lhs: Var, rhs: Var, batch: int) -> Var:
    depth = len(lhs.type.shape) - 1
    lhs, lhs_rest = _in_parts(new, lhs, depth)
    rhs, rhs_rest = _in_parts(new, rhs, batch)
    lhs = new.transpose(lhs, [*range(batch), depth, *range(batch, depth), depth + 1])
    partial_sums = new.emit(contractions.dot, lhs, rhs, batch=batch + 1)
    total = _reduce(new, reductions.reduce_sum, partial_sums, (batch,))
    if lhs_rest is None or rhs_rest is None:
        return total
    rest = new.emit(contractions.dot, lhs_rest, rhs_rest, batch=batch)
    return new.emit(elementwise.add, total, rest)
