"""The one way that passes rebuild a graph: node by node, sharing equal nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from staged.errors.source import SourceLine
from staged.ir.dtypes import DType, Shape
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import Literal, literal
from staged.ir.primitive import Kind, Primitive
from staged.ir.scope import OUTERMOST, Scope
from staged.ir.sizes import varies
from staged.ir.tensor_type import broadcast_shapes
from staged.ops import elementwise, views
from staged.ops.constants import size_value
from staged.ops.runs import Run


class Rewriter:
    """Collects the new graph. New nodes take the source and scope of the node being rewritten."""

    def __init__(self) -> None:
        self.producers: dict[Var, Node] = {}
        self.source: SourceLine | None = None
        self.scope = OUTERMOST
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def emit_all(self, primitive: Primitive, *inputs: Var, **params: Any) -> tuple[Var, ...]:
        return self._emit(primitive, inputs, params)

    def _emit(
        self,
        primitive: Primitive,
        inputs: tuple[Var, ...],
        params: Mapping[str, Any],
        like: Node | None = None,
    ) -> tuple[Var, ...]:
        """`like` is a node with this primitive and these params, which saves inferring types."""
        key: tuple[Any, ...] = (primitive, inputs, tuple(params.items()), self.scope)
        key += (len(self._nodes),) * (primitive.kind is Kind.EFFECT)
        node = self._nodes.get(key)
        if node is None:
            if like and [var.type for var in inputs] == [var.type for var in like.inputs]:
                outputs = tuple([Var(var.type) for var in like.outputs])
                node = Node(primitive, inputs, params, outputs, self.source, self.scope)
            else:
                node = Node.create(primitive, inputs, params, self.source, self.scope)
            self._nodes[key] = node
            self.producers.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def emit(self, primitive: Primitive, *inputs: Var, **params: Any) -> Var:
        (only,) = self.emit_all(primitive, *inputs, **params)
        return only

    def copy(
        self, node: Node, inputs: Sequence[Var], nested: Mapping[str, Graph] | None = None
    ) -> tuple[Var, ...]:
        """The node on other operands, and perhaps with other nested graphs."""
        if nested:
            return self.emit_all(node.primitive, *inputs, **{**node.params, **nested})
        return self._emit(node.primitive, tuple(inputs), node.params, node)

    def constant(self, value: Any, dtype: DType) -> Var:
        if varies(value):
            return self.emit(size_value, size=value, dtype=dtype)
        return self.emit(literal, value=Literal.of(np.asarray(value, dtype)))

    def convert(self, var: Var, dtype: DType) -> Var:
        return var if var.type.dtype == dtype else self.emit(elementwise.convert, var, dtype=dtype)

    def reshape(self, var: Var, shape: Shape) -> Var:
        return var if var.type.shape == shape else self.emit(views.reshape, var, shape=shape)

    def transpose(self, var: Var, axes: Sequence[int]) -> Var:
        unchanged = list(axes) == sorted(axes)
        return var if unchanged else self.emit(views.transpose, var, axes=tuple(axes))

    def slice(self, var: Var, axis: int, run: Run) -> Var:
        whole = tuple(map(Run.whole, var.type.shape))
        runs = (*whole[:axis], run, *whole[axis + 1 :])
        return var if runs == whole else self.emit(views.strided_slice, var, runs=runs)

    def pad_end(self, var: Var, axis: int, size: int, fill: Any) -> Var:
        """Lengthens `axis` to `size`."""
        shape = var.type.shape
        if shape[axis] == size:
            return var
        widths = tuple((0, size - n if at == axis else 0) for at, n in enumerate(shape))
        return self.emit(views.pad, var, self.constant(fill, var.type.dtype), widths=widths)

    def spread(self, var: Var, shape: Shape) -> Var:
        return var if var.type.shape == shape else self.emit(views.broadcast, var, shape=shape)

    def combine(self, primitive: Primitive, *operands: Var | float) -> Var:
        """An elementwise op that broadcasts as NumPy's do. Numbers take the last array's dtype."""
        arrays = [x for x in operands if isinstance(x, Var)]
        shape = broadcast_shapes(*(var.type.shape for var in arrays))
        assert shape is not None
        dtype = arrays[-1].type.dtype
        inputs = [x if isinstance(x, Var) else self.constant(x, dtype) for x in operands]
        return self.emit(primitive, *(self.spread(x, shape) if x.type.shape else x for x in inputs))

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
                results = self.copy(node, operands, nested)
            replaced.update(zip(node.outputs, results, strict=True))
        return [replaced[var] for var in graph.outputs]

    def finish(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Graph:
        return Graph.pruned(inputs, list(self._nodes.values()), outputs)


#: (rewriter, old node, its new operands) -> its new results, or None to keep the node and
#: rewrite its nested graphs.
Rule: TypeAlias = Callable[[Rewriter, Node, list[Var]], Sequence[Var] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Rebuilds `graph` by `rule`. It keeps the same input variables, so facts about them hold."""
    rewriter = Rewriter()
    return rewriter.finish(graph.inputs, rewriter.apply(graph, graph.inputs, rule))
