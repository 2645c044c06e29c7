"""Unrolls a `scan` over stacked layers that are quantised, so that each is rounded and packed once.

Equal layers share their kernels, so this adds launches and no code.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from staged.ir.graph import Graph, Node, Var
from staged.ops import control, views
from staged.ops.runs import Run
from staged.passes.rewrite import Rewriter
from staged.passes.split import invariant_values
from staged.precision.rule import decision_of
from staged.precision.weights import can_be_unrolled, unchanging_inputs


def with_layers_unrolled(graph: Graph, frozen: Collection[Var]) -> Graph:
    """Unrolls the outermost such loops of a decided graph."""
    if not any(node.primitive is control.scan for node in graph.nodes):
        return graph
    invariant = invariant_values(graph, frozen)
    stacked = {
        node for node in graph.nodes if can_be_unrolled(node) and _slices_weights(node, invariant)
    }
    if not stacked:
        return graph
    new = Rewriter()
    results = new.apply(
        graph,
        graph.inputs,
        lambda new, node, inputs: (
            _unrolled(new, node, inputs) if node in stacked else new.copy(node, inputs)
        ),
    )
    return with_layers_unrolled(new.finish(graph.inputs, results), frozen)


def _slices_weights(node: Node, invariant: Collection[Var]) -> bool:
    """Whether a quantised site within `node` has weights that change from trip to trip."""
    for body in node.subgraphs.values():
        fixed = invariant_values(body, unchanging_inputs(node, body, invariant))
        for inner in body.nodes:
            decision = decision_of(inner)
            if decision and decision.bits and inner.inputs[decision.weights] not in fixed:
                return True
            if _slices_weights(inner, fixed):
                return True
    return False


def _unrolled(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var]:
    count, stop = node.params["carried"], node.params["carried"] + node.params["sliced"]
    state, rows, order = inputs[:count], [], -1 if node.params["reverse"] else 1
    for trip in range(node.params["length"])[::order]:
        slices = [
            new.reshape(new.slice(x, 0, Run(trip, 1)), x.type.shape[1:]) for x in inputs[count:stop]
        ]
        values = [*state, *slices, *inputs[stop:]]
        results = new.apply(node.params["body"], values, Rewriter.copy, node.scope)
        new.source, new.scope = node.source, node.scope
        state = results[:count]
        rows.append([new.reshape(y, (1, *y.type.shape)) for y in results[count:]])
    return [
        *state,
        *(new.emit(views.concatenate, *ys, axis=0) for ys in zip(*rows[::order], strict=True)),
    ]
