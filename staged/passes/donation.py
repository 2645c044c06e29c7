"""Pairs donated inputs with the results that will take over their buffers."""

from __future__ import annotations

from collections.abc import Sequence

from staged.ir.graph import Graph, Var


def match_donations(graph: Graph, donated: Sequence[Var]) -> dict[int, Var]:
    """By the result's position. An input without a result of its type is simply not donated."""
    # A result that is a new version of an input comes first: it can be updated without a copy.
    origins = {var: var for var in donated}
    for node in graph.nodes:
        for at, var in enumerate(node.outputs):
            operands = [*node.inputs[at : at + 1], *node.inputs]
            same = [origins[x] for x in operands if x in origins and x.type == var.type]
            if same:
                origins[var] = same[0]
    matches: dict[int, Var] = {}
    free = dict.fromkeys(donated)
    for at, var in enumerate(graph.outputs):
        if origins.get(var) in free:
            matches[at] = origins[var]
            del free[origins[var]]
    for at, var in enumerate(graph.outputs):
        fitting = next((given for given in free if given.type == var.type), None)
        if at not in matches and fitting is not None:
            matches[at] = fitting
            del free[fitting]
    return dict(sorted(matches.items()))
