"""The one way that passes rebuild a graph: node by node, sharing equal nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from staged.ir.dtypes import DType, Shape
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import Literal, literal
from staged.ir.primitive import Primitive
from staged.ir.scope import OUTERMOST, Scope
from staged.ops import elementwise, views
from staged.source import SourceLine


class Rewriter:
    """Collects the new graph. New nodes take the source and scope of the node being rewritten."""

    def __init__(self) -> None:
        self.producers: dict[Var, Node] = {}
        self.source: SourceLine | None = None
        self.scope = OUTERMOST
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def emit_all(self, primitive: Primitive, *inputs: Var, **params: Any) -> tuple[Var, ...]:
        key = (primitive, inputs, tuple(params.items()), self.scope)
        node = self._nodes.get(key)
        if node is None:
            node = Node.create(primitive, inputs, params, self.source, self.scope)
            self._nodes[key] = node
            self.producers.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def emit(self, primitive: Primitive, *inputs: Var, **params: Any) -> Var:
        (only,) = self.emit_all(primitive, *inputs, **params)
        return only

    def copy(self, node: Node, inputs: Sequence[Var]) -> tuple[Var, ...]:
        return self.emit_all(node.primitive, *inputs, **node.params)

    def constant(self, value: Any, dtype: DType) -> Var:
        return self.emit(literal, value=Literal.of(np.asarray(value, dtype)))

    def convert(self, var: Var, dtype: DType) -> Var:
        return var if var.type.dtype == dtype else self.emit(elementwise.convert, var, dtype=dtype)

    def reshape(self, var: Var, shape: Shape) -> Var:
        return var if var.type.shape == shape else self.emit(views.reshape, var, shape=shape)

    def transpose(self, var: Var, axes: Sequence[int]) -> Var:
        unchanged = list(axes) == sorted(axes)
        return var if unchanged else self.emit(views.transpose, var, axes=tuple(axes))

    def pad_end(self, var: Var, axis: int, size: int, fill: Any) -> Var:
        """Lengthens `axis` to `size`."""
        shape = var.type.shape
        if shape[axis] == size:
            return var
        widths = tuple((0, size - n if at == axis else 0) for at, n in enumerate(shape))
        return self.emit(views.pad, var, self.constant(fill, var.type.dtype), widths=widths)

    def producer(self, var: Var, primitive: Primitive) -> Node | None:
        node = self.producers.get(var)
        return node if node is not None and node.primitive is primitive else None

    def apply(
        self, graph: Graph, inputs: Sequence[Var], rule: Rule, within: Scope = OUTERMOST
    ) -> list[Var]:
        """Rewrites the nodes of `graph` onto `inputs`, and returns its outputs."""
        replaced = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            self.source, self.scope = node.source, within.around(node.scope)
            operands = [replaced[var] for var in node.inputs]
            results = rule(self, node, operands)
            if results is None:
                nested = {name: rewrite(body, rule) for name, body in node.subgraphs.items()}
                results = self.emit_all(node.primitive, *operands, **{**node.params, **nested})
            replaced.update(zip(node.outputs, results, strict=True))
        return [replaced[var] for var in graph.outputs]

    def finish(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Graph:
        return Graph.pruned(inputs, list(self._nodes.values()), outputs)


#: (rewriter, old node, its new operands) -> its new results, or None to keep the node and
#: rewrite its nested graphs.
Rule: TypeAlias = Callable[[Rewriter, Node, list[Var]], Sequence[Var] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """The result has the very same input variables, so facts about them carry over."""
    rewriter = Rewriter()
    return rewriter.finish(graph.inputs, rewriter.apply(graph, graph.inputs, rule))
