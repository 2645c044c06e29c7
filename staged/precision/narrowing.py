"""Writes out the rule's decisions as `convert` nodes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from staged.ir.dtypes import FLOAT32
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ir.scope import OUTERMOST, Decision
from staged.ops import contractions, control, elementwise
from staged.ops.guard import range_of
from staged.ops.quantised import coded
from staged.passes.rewrite import Rewriter
from staged.passes.simplify import views_before, widened_from
from staged.passes.split import invariant_values
from staged.precision import rows
from staged.precision.quantising import on_given_codes, quantised
from staged.precision.rule import decision_of
from staged.precision.unrolling import with_layers_unrolled
from staged.precision.weights import unchanging_inputs


def is_narrowed_operand(var: Var) -> bool:
    """Scalars stay wide: they cost no memory, and are often masks or epsilons."""
    return var.type.dtype == FLOAT32 and bool(var.type.shape)


class Narrowing:
    """Rewrites a decided graph with conversions, and without scopes. The guard overrides how.

    With `scales_weights`, near-dead rows of frozen operands are scaled into range, as under the
    guard.
    """

    quantises = True

    def __init__(self, scales_weights: bool = False) -> None:
        self._scales_weights = scales_weights
        #: How many branches enclose the site that is being rewritten.
        self.branches = 0

    def graph(self, graph: Graph, frozen: Collection[Var] = ()) -> Graph:
        graph = with_layers_unrolled(graph, frozen) if self.quantises else graph
        invariant = invariant_values(graph, frozen)

        def rule(new: Rewriter, node: Node, operands: list[Var]) -> Sequence[Var]:
            new.scope = OUTERMOST
            if (decision := decision_of(node)) and node.output.type.size:
                fixed = [var in invariant for var in node.inputs]
                return [self.site(new, node, operands, decision, fixed)]
            self.branches += node.primitive is control.cond
            nested = {
                name: self.graph(body, unchanging_inputs(node, body, invariant))
                for name, body in node.subgraphs.items()
            }
            self.branches -= node.primitive is control.cond
            return new.copy(node, operands, nested)

        new = Rewriter()
        return new.finish(graph.inputs, new.apply(graph, graph.inputs, rule))

    def site(
        self,
        new: Rewriter,
        node: Node,
        operands: list[Var],
        decision: Decision,
        invariant: list[bool],
    ) -> Var:
        if node.primitive is contractions.dot and (given := new.producer(operands[1], coded)):
            return on_given_codes(new, node, operands[0], given, decision)
        if decision.bits:
            return quantised(new, node, operands, decision)
        if not decision.narrows:
            return new.copy(node, operands)[0]
        if node.primitive.kind is Kind.CONTRACTION:
            return self._product(new, node, operands, decision, invariant)
        if decision.watches_result:  # The graph itself rounds that.
            return new.copy(node, operands)[0]

        # Computed in float32 and then rounded, as narrow arithmetic is, where the guard can see it.
        def rounded(var: Var, is_invariant: bool) -> Var:
            if not is_narrowed_operand(var):
                return var
            axes = (len(var.type.shape) - 1,)
            return new.convert(self.narrow(new, var, axes, node, is_invariant), FLOAT32)

        (result,) = new.copy(node, list(map(rounded, operands, invariant)))
        return rounded(result, all(invariant))

    def _product(
        self,
        new: Rewriter,
        node: Node,
        operands: list[Var],
        decision: Decision,
        invariant: list[bool],
    ) -> Var:
        narrow, inverses, low = list(operands), [], range_of(decision.dtype).low
        for at, operand in enumerate(operands if operands[0].type.dtype == FLOAT32 else ()):
            shape, axes = rows.of_operand(node, at)
            var = new.reshape(operand, shape)
            source = [var, *(view.inputs[0] for view in views_before(new, var))][-1]
            fits = widened_from(new, source, decision.dtype) is not None
            if low and not fits and (decision.scales or (invariant[at] and self._scales_weights)):
                var, peaks = rows.with_peaks(new, var, axes)
                peaks = self.checked_peaks(new, peaks, node)
                var, inverse = rows.scaled(new, var, peaks, 1 if decision.scales else low)
                inverses.append(rows.along_result(new, inverse, node, at))
                var = self.converted(new, new.spread(var, shape), node)
            else:
                var = self.narrow(new, var, axes, node, invariant[at])
            narrow[at] = new.reshape(var, operand.type.shape)
        (result,) = new.copy(node, narrow)
        for inverse in inverses:
            result = new.emit(elementwise.mul, result, inverse)
        return result

    def checked_peaks(self, new: Rewriter, peaks: Var, site: Node) -> Var:
        """The largest magnitude in each row of an operand that is about to be scaled."""
        return peaks

    def converted(self, new: Rewriter, var: Var, site: Node) -> Var:
        """`var` in the site's dtype, which it is known to fit."""
        assert site.scope.decision is not None
        return new.convert(var, site.scope.decision.dtype)

    def narrow(
        self, new: Rewriter, var: Var, axes: tuple[int, ...], site: Node, invariant: bool
    ) -> Var:
        """`var` in the site's dtype. Its rows run along `axes`."""
        return self.converted(new, var, site)


class Unnarrowed(Narrowing):
    """Leaves every site as wide as it was written."""

    quantises = False

    def site(self, new: Rewriter, node: Node, operands: list[Var], *_: Any, **__: Any) -> Var:
        return new.copy(node, operands)[0]
