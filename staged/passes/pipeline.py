"""The target-free passes that follow the precision rule, in order."""

from __future__ import annotations

from collections.abc import Callable

from staged.ir.graph import Graph
from staged.passes.fold import fold
from staged.passes.simplify import simplify

PASSES: dict[str, Callable[[Graph], Graph]] = {
    # Moves arithmetic ahead of broadcasts, where it is small enough to fold.
    "simplify": simplify,
    "fold": fold,
}


def optimised(graph: Graph) -> Graph:
    """The graph after all of them, for a stage of lowering that has written new nodes."""
    for run_pass in PASSES.values():
        graph = run_pass(graph)
    return graph
