"""Divides what is too long for one work item: reductions, dots, scatters, concatenations.

Parts run in parallel and round less. They also keep Mesa's lavapipe right, which silently ends
an invocation's loops after 65,535 iterations.
"""

from __future__ import annotations

import math
from functools import partial

from staged.ir.dtypes import Shape
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Primitive
from staged.ops import contractions, elementwise, indexing, reductions, views
from staged.ops.rules import replaced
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


def divide_long_axes(graph: Graph, most_buffers: int) -> Graph:
    return rewrite(graph, partial(_divide, min(_WIDEST_CONCATENATION, most_buffers - 1)))


def _divide(widest: int, new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
    if node.primitive is indexing.scatter and not inputs[2].type.size:
        return inputs[:1]
    if any(not var.type.size for var in inputs) and node.primitive is not views.concatenate:
        return None
    if node.primitive in reductions.COMBINERS:
        return [_reduce(new, node.primitive, inputs[0], node.params["axes"])]
    if node.primitive is contractions.dot and inputs[0].type.shape[-1] > LONGEST_REDUCTION:
        return [_dot_in_parts(new, inputs[0], inputs[1], node.params["batch"])]
    if node.primitive is indexing.scatter and not node.params["unique"]:
        return _scatter_in_parts(new, node, inputs)
    if node.primitive is views.concatenate:
        while len(inputs) > widest:
            starts = range(0, len(inputs), widest)
            inputs = [new.copy(node, inputs[at : at + widest])[0] for at in starts]
        return list(new.copy(node, inputs))
    return None


def _cut(new: Rewriter, var: Var, axis: int, taken: range) -> Var:
    ranges = replaced(tuple(map(range, var.type.shape)), axis, taken)
    return new.emit(views.strided_slice, var, ranges=ranges)


def _scatter_in_parts(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
    (x, positions, updates), axis, batch = inputs, node.params["axis"], node.params["batch"]
    count = math.prod(positions.type.shape[batch:])
    if count <= LONGEST_REDUCTION:
        return None
    positions = new.reshape(positions, (*x.type.shape[:batch], count))
    updates = new.reshape(updates, replaced(x.type.shape, axis, count))
    for start in range(0, count, LONGEST_REDUCTION):
        part = range(count)[start : start + LONGEST_REDUCTION]
        (x,) = new.copy(
            node, [x, _cut(new, positions, batch, part), _cut(new, updates, axis, part)]
        )
    return [x]


def _in_parts(new: Rewriter, var: Var, axis: int) -> tuple[Var, Var | None]:
    """`axis` as (parts, _PART), and whatever is left over."""
    shape = var.type.shape
    parts, left_over = divmod(shape[axis], _PART)
    whole = _cut(new, var, axis, range(parts * _PART)) if left_over else var
    whole = new.reshape(whole, (*shape[:axis], parts, _PART, *shape[axis + 1 :]))
    return whole, _cut(new, var, axis, range(parts * _PART, shape[axis])) if left_over else None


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
