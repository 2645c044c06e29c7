"""Pairs donated inputs with the results that will take over their buffers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from staged.ir.graph import Graph, Var
from staged.ir.tensor_type import TensorType


def match_donations(graph: Graph, donated: Sequence[Var]) -> dict[int, Var]:
    """The donated input that each result takes over, by the result's position.

    An input without a result of its type is simply not donated.
    """
    # A result that is a new version of an input comes first: it can be updated without a copy.
    origins = {var: var for var in donated}
    for node in graph.nodes:
        traced = [x for x in node.inputs if x in origins]
        first_of_type = {x.type: x for x in reversed(traced)}
        for at, var in enumerate(node.outputs):
            own = [x for x in node.inputs[at : at + 1] if x in origins and x.type == var.type]
            if source := own[0] if own else first_of_type.get(var.type):
                origins[var] = origins[source]
    matches: dict[int, Var] = {}
    free = dict.fromkeys(donated)
    for at, var in enumerate(graph.outputs):
        if origins.get(var) in free:
            matches[at] = origins[var]
            del free[origins[var]]
    by_type: dict[TensorType, list[Var]] = defaultdict(list)
    for var in reversed(free):
        by_type[var.type].append(var)
    for at, var in enumerate(graph.outputs):
        if at not in matches and by_type[var.type]:
            matches[at] = by_type[var.type].pop()
    return dict(sorted(matches.items()))
