"""The precision rule: narrow the operands of contractions, and leave all else in float32.

It looks at primitives only, never at a composite's name, so it commutes with inlining.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staged.errors import ArgumentError
from staged.ir import dtypes
from staged.ir.dtypes import FLOAT32, FLOAT64, DType
from staged.ir.graph import Graph, Node, TensorType, Var
from staged.ir.literal import Literal, literal, literal_value
from staged.ir.primitive import Kind
from staged.ops import contractions, elementwise
from staged.passes.rewrite import Rewriter

_PRECISIONS = {"float32": FLOAT32, "float16": dtypes.FLOAT16, "bfloat16": dtypes.BFLOAT16}


def parse_precision(precision: Any) -> DType | None:
    if precision is None:
        return None
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        choices = ", ".join(map(repr, _PRECISIONS))
        raise ArgumentError(
            f"unknown precision {precision!r}", f"The choices are None (as written), {choices}."
        )
    return _PRECISIONS[precision]


def apply_precision(graph: Graph, narrow: DType | None) -> Graph:
    """Inputs and results keep their dtypes. In between, float64 is computed as float32."""
    if narrow is None:
        return graph
    new = Rewriter()
    inputs = [new.convert(var, _computed_in(var.type.dtype)) for var in graph.inputs]
    results = zip(_rewrite_nodes(new, graph, inputs, narrow), graph.outputs, strict=True)
    return new.finish(graph.inputs, [new.convert(var, old.type.dtype) for var, old in results])


def _computed_in(dtype: DType) -> DType:
    return FLOAT32 if dtype == FLOAT64 else dtype


def _rewrite_nested(graph: Graph, narrow: DType) -> Graph:
    inputs = [
        Var(TensorType(var.type.shape, _computed_in(var.type.dtype)), var.name)
        for var in graph.inputs
    ]
    new = Rewriter()
    return new.finish(inputs, _rewrite_nodes(new, graph, inputs, narrow))


def _rewrite_nodes(new: Rewriter, graph: Graph, inputs: list[Var], narrow: DType) -> list[Var]:
    def rule(new: Rewriter, node: Node, operands: list[Var]) -> Sequence[Var]:
        if node.primitive is elementwise.convert:
            return [new.convert(operands[0], _computed_in(node.params["dtype"]))]
        if (value := literal_value(node)) is not None:
            value = dtypes.cast(value, _computed_in(value.dtype))
            return [new.emit(literal, value=Literal.of(value))]
        if _is_narrowed(node, operands):
            operands = [new.convert(var, narrow) for var in operands]
        nested = {name: _rewrite_nested(body, narrow) for name, body in node.subgraphs.items()}
        return new.emit_all(node.primitive, *operands, **{**node.params, **nested})

    return new.apply(graph, inputs, rule)


def _is_narrowed(node: Node, operands: list[Var]) -> bool:
    if node.primitive.kind is not Kind.CONTRACTION or operands[0].type.dtype != FLOAT32:
        return False
    _, rows, columns, depth = contractions.extents(node)
    # Outer and inner products gain nothing, and often carry positions or variances.
    return depth > 1 and (rows > 1 or columns > 1)
