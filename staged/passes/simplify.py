"""Rewrites that change no bit of any result.

There is no algebra here: `x * 0` is not 0 for NaN, and `(x + a) + b` rounds differently from
`x + (a + b)`. Equal nodes are shared and dead ones dropped by the rewriter itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from staged.ir import dtypes
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ir.tensor_type import broadcast_shapes
from staged.ops import elementwise, views
from staged.ops.guard import watch
from staged.ops.quantised import coded
from staged.passes.rewrite import Rewriter, rewrite

_LONGEST_HOIST = 16  # The most views that a conversion is moved ahead of.


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _simplify_node)


def _simplify_node(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
    if node.primitive in (elementwise.stop_gradient, coded):
        return inputs[:1]
    if node.primitive is elementwise.convert and _narrows(inputs[0], node.output):
        passed = views_before(new, inputs[0])
        source = passed[-1].inputs[0] if passed else inputs[0]
        return [convert_before(new, source, passed, node.output.type.dtype)]
    if node.primitive.kind is Kind.ELEMENTWISE and node.primitive is not watch:
        return _before_broadcast(new, node, inputs)
    earlier = new.producer(inputs[0], node.primitive) if inputs else None
    if node.primitive is views.reshape:
        return [new.reshape((earlier.inputs if earlier else inputs)[0], node.params["shape"])]
    if earlier and node.primitive is views.transpose:
        axes = [earlier.params["axes"][axis] for axis in node.params["axes"]]
        return [new.transpose(earlier.inputs[0], axes)]
    if earlier and node.primitive is views.broadcast:
        return new.copy(node, earlier.inputs)
    return None


def _narrows(source: Var, result: Var) -> bool:
    return result.type.dtype.itemsize < source.type.dtype.itemsize


def views_before(new: Rewriter, var: Var) -> list[Node]:
    """The views that led to `var` and dropped no element, the last first."""
    passed: list[Node] = []
    while (view := new.producers.get(var)) and view.primitive.keeps_all:
        if len(passed) == _LONGEST_HOIST:
            break
        passed.append(view)
        var = view.inputs[0]
    return passed


def widened_from(new: Rewriter, var: Var, dtype: dtypes.DType) -> Var | None:
    """The value of `dtype` that `var` is an exact conversion of."""
    widening = new.producer(var, elementwise.convert)
    exact = dtypes.is_float(dtype) and dtypes.is_float(var.type.dtype)
    if widening and exact and widening.inputs[0].type.dtype == dtype:
        return widening.inputs[0] if dtype.itemsize < var.type.dtype.itemsize else None
    return None


def convert_before(new: Rewriter, var: Var, passed: list[Node], dtype: dtypes.DType) -> Var:
    """Converts `var` to `dtype`, and then applies the views in `passed` again.

    Converting ahead of the views lets the producer of `var` store it narrow.
    """
    var = widened_from(new, var, dtype) or new.convert(var, dtype)
    for view in reversed(passed):
        (var,) = new.copy(view, [var, *(new.convert(fill, dtype) for fill in view.inputs[1:])])
    return var


def _before_broadcast(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
    """Computes on broadcast operands before they are broadcast, and so on fewer elements."""
    sources = []
    for var in inputs:
        spread = new.producer(var, views.broadcast)
        sources.append(spread.inputs[0] if spread else var)
    shape = broadcast_shapes(*(var.type.shape for var in sources))
    if sources == inputs or shape is None:
        return None
    operands = [
        var if var.type.shape in ((), shape) else new.emit(views.broadcast, var, shape=shape)
        for var in sources
    ]
    (result,) = new.copy(node, operands)
    if shape != node.output.type.shape:
        result = new.emit(views.broadcast, result, shape=node.output.type.shape)
    return [result]
