"""Divides what is too long for one work item: reductions, dots and scatters.

Parts run in parallel and round less. They also keep Mesa's lavapipe right, which silently ends
an invocation's loops after 65,535 iterations.
"""

from __future__ import annotations

import math

from staged.ir.dtypes import Shape, extremes
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Primitive
from staged.ir.sizes import ceil_div, minimum, most, varies
from staged.ir.tensor_type import TensorType
from staged.ops import contractions, control, elementwise, indexing, reductions
from staged.ops.rules import replaced
from staged.ops.runs import Run
from staged.passes.rewrite import Rewriter, rewrite

LONGEST_REDUCTION = 16384
_PART = 4096
_COMBINE = {
    "add": elementwise.add,
    "mul": elementwise.mul,
    "max": elementwise.maximum,
    "min": elementwise.minimum,
}


def divide_long_axes(graph: Graph) -> Graph:
    return rewrite(graph, _divide)


def _divide(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
    if node.primitive is indexing.scatter and not inputs[2].type.size:
        return inputs[:1]
    if any(not var.type.size for var in inputs):
        return None
    if node.primitive in reductions.COMBINERS:
        return [_reduce(new, node.primitive, inputs[0], node.params["axes"])]
    if node.primitive is contractions.dot and most(inputs[0].type.shape[-1]) > LONGEST_REDUCTION:
        return [_dot_in_parts(new, inputs[0], inputs[1], node.params["batch"])]
    if node.primitive is indexing.scatter and not node.params["unique"]:
        return _scatter_in_parts(new, node, inputs)
    return None


def _scatter_in_parts(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
    (x, positions, updates), axis, batch = inputs, node.params["axis"], node.params["batch"]
    count = math.prod(positions.type.shape[batch:])
    if most(count) <= LONGEST_REDUCTION:
        return None
    positions = new.reshape(positions, (*x.type.shape[:batch], count))
    updates = new.reshape(updates, replaced(x.type.shape, axis, count))
    if varies(count):
        return [_scatter_in_a_loop(new, node, x, positions, updates)]
    for start in range(0, count, LONGEST_REDUCTION):
        part = Run.of(count, start, start + LONGEST_REDUCTION)
        (x,) = new.copy(
            node, [x, new.slice(positions, batch, part), new.slice(updates, axis, part)]
        )
    return [x]


def _scatter_in_a_loop(new: Rewriter, node: Node, x: Var, positions: Var, updates: Var) -> Var:
    """A `scan` over the parts. The last is filled up with positions that are out of range."""
    count = positions.type.shape[-1]
    parts, length = ceil_div(count, LONGEST_REDUCTION), minimum(count, LONGEST_REDUCTION)

    def stacked(var: Var, axis: int, fill: int) -> Var:
        var, rank = new.pad_end(var, axis, parts * length, fill), len(var.type.shape)
        var = new.reshape(var, replaced(var.type.shape, axis, parts, length))
        return new.transpose(var, [axis, *(at for at in range(rank + 1) if at != axis)])

    outside = -1 if positions.type.dtype.kind == "i" else extremes(positions.type.dtype)[1]
    stacks = (
        stacked(positions, node.params["batch"], outside),
        stacked(updates, node.params["axis"], 0),
    )
    inputs = Var(x.type), *(Var(TensorType(v.type.shape[1:], v.type.dtype)) for v in stacks)
    step = Node.create(node.primitive, inputs, node.params, node.source)
    body, counts = (
        Graph(inputs, (step,), step.outputs),
        {"carried": 1, "sliced": 2, "length": parts},
    )
    return new.emit(control.scan, x, *stacks, body=body, **counts, reverse=False)


def _in_parts(new: Rewriter, var: Var, axis: int) -> tuple[Var, Var | None]:
    """`axis` as (parts, _PART), and whatever is left over."""
    shape = var.type.shape
    parts, left_over = divmod(shape[axis], _PART)
    whole = new.slice(var, axis, Run(0, parts * _PART))
    whole = new.reshape(whole, (*shape[:axis], parts, _PART, *shape[axis + 1 :]))
    return whole, new.slice(var, axis, Run(parts * _PART, left_over)) if left_over else None


def _reduce(new: Rewriter, primitive: Primitive, var: Var, axes: Shape) -> Var:
    sizes = [most(var.type.shape[axis]) for axis in axes]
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
