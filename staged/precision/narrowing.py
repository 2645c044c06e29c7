"""Writes out the rule's decisions as `convert` nodes."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from staged.ir.dtypes import FLOAT32
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ir.scope import OUTERMOST, Decision
from staged.ops import contractions, control
from staged.passes.rewrite import Rewriter
from staged.passes.split import static_values
from staged.precision.rule import decision_of


def row_axes(node: Node, position: int) -> tuple[int, ...]:
    """The axes along which an operand's rows run: for a convolution, a sample or a filter."""
    rank = len(node.inputs[position].type.shape)
    if node.primitive is contractions.conv:
        return tuple(range(rank - 1) if position else range(1, rank))
    return (node.params["batch"] if node.primitive is contractions.dot and position else rank - 1,)


def is_narrowed_operand(var: Var) -> bool:
    """Scalars stay wide: they cost no memory, and are often masks or epsilons."""
    return var.type.dtype == FLOAT32 and bool(var.type.shape)


class Narrowing:
    """The graph that comes out has no scopes left. The guard changes how a value is narrowed."""

    #: How many branches enclose the site that is being rewritten.
    branches = 0

    def graph(self, graph: Graph, frozen: Collection[Var] = ()) -> Graph:
        static = static_values(graph, frozen)

        def rule(new: Rewriter, node: Node, operands: list[Var]) -> Sequence[Var]:
            new.scope = OUTERMOST
            if (decision := decision_of(node)) and node.output.type.size:
                fixed = [var in static for var in node.inputs]
                return [self.site(new, node, operands, decision, fixed)]
            self.branches += node.primitive is control.cond
            nested = {
                name: self.graph(body, _frozen_inputs(node, body, static))
                for name, body in node.subgraphs.items()
            }
            self.branches -= node.primitive is control.cond
            return new.emit_all(node.primitive, *operands, **{**node.params, **nested})

        new = Rewriter()
        return new.finish(graph.inputs, new.apply(graph, graph.inputs, rule))

    def site(
        self, new: Rewriter, node: Node, operands: list[Var], decision: Decision, static: list[bool]
    ) -> Var:
        if not decision.narrows:
            return new.copy(node, operands)[0]
        narrow = [
            self.narrow(new, var, row_axes(node, at), node, static[at])
            if is_narrowed_operand(var)
            else var
            for at, var in enumerate(operands)
        ]
        if node.primitive.kind is Kind.CONTRACTION:
            return new.copy(node, narrow)[0]
        # Computed in float32 and then rounded, as narrow arithmetic is, where the guard can see it.
        wide = [new.convert(var, old.type.dtype) for var, old in zip(narrow, operands, strict=True)]
        (result,) = new.copy(node, wide)
        if not is_narrowed_operand(result):
            return result
        last = len(result.type.shape) - 1
        return new.convert(self.narrow(new, result, (last,), node, all(static)), FLOAT32)

    def narrow(
        self, new: Rewriter, var: Var, axes: tuple[int, ...], site: Node, static: bool
    ) -> Var:
        assert site.scope.decision is not None
        return new.convert(var, site.scope.decision.dtype)


def _frozen_inputs(node: Node, body: Graph, static: set[Var]) -> list[Var]:
    """Those inputs of a nested graph that are the same in every trip of every call."""
    if node.primitive is control.cond:
        pairs = list(zip(node.inputs[1:], body.inputs, strict=True))
    else:
        changing = node.params.get("carried", len(node.outputs)) + node.params.get("sliced", 0)
        pairs = list(zip(node.inputs, body.inputs, strict=True))[changing:]
    return [inner for outer, inner in pairs if outer in static]
