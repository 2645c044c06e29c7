"""Finds the buffers that updates overwrite, and the small reads that must come before that.

A read that ran in the update's kernel or after it would need the old buffer, and so a whole copy
of it. Such reads are therefore stored, and `staged.lower.ordering` runs them first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from staged.ir.graph import Graph, Var
from staged.ir.primitive import Kind
from staged.ir.sizes import most
from staged.lower import flattening
from staged.lower.undo import OVERWRITTEN
from staged.ops import indexing, views


@dataclass(frozen=True)
class Overwrites:
    """What has to run in order, for a graph's updates to work in place."""

    #: For each buffer that is overwritten, the copies of it that are then updated.
    copies: dict[Var, list[Var]]
    #: Small values that are read from such a buffer.
    reads: list[Var]


def find_overwrites(graph: Graph, donated: Collection[Var]) -> Overwrites:
    # Any other value is read-only, or costs as much to compute as to copy.
    buffers = set(donated).union(
        *(n.outputs for n in graph.nodes if n.primitive.kind in (Kind.UPDATE, Kind.CONTROL))
    )
    copies = {var: found for var, found in _updated_copies(graph).items() if var in buffers}
    #: For each value that is computed element by element from such buffers, the largest of them.
    sources = {var: var for var in copies}
    reads: dict[Var, None] = {}
    for node in graph.nodes:
        large = []
        for at, var in enumerate(node.inputs):
            if var in sources:
                goes_on = at == 0 and node.primitive in indexing.PICKING_VIEWS
                if not goes_on and indexing.is_small_part(var.type, sources[var].type):
                    reads[var] = None
                else:
                    large.append(sources[var])
        if large and node.primitive is views.store and node.params["reason"] == OVERWRITTEN:
            reads[node.output] = None
            continue
        fuses = node.primitive.kind in (Kind.VIEW, Kind.ELEMENTWISE)
        if large and fuses and node.primitive is not views.copy:
            sources[node.output] = max(large, key=lambda var: most(var.type.size))
    for var in graph.outputs:
        if var in sources and indexing.is_small_part(var.type, sources[var].type):
            reads[var] = None
    return Overwrites(copies, list(reads))


def _updated_copies(graph: Graph) -> dict[Var, list[Var]]:
    """For each value, its copies that an update overwrites, at once or within a loop or branch."""
    producers = {var: node for node in graph.nodes for var in node.outputs}
    #: For each value that a marker defines, the copies that are given its buffer.
    entering: dict[Var, list[Var]] = defaultdict(list)
    for node in graph.nodes:
        if node.primitive in (flattening.loop, flattening.branch):
            for result, (first, second) in zip(node.outputs, flattening.parts(node), strict=True):
                if node.primitive is flattening.loop:
                    entering[second] = entering[result] = [first]
                else:
                    entering[result] = [first, second]
    copies: dict[Var, list[Var]] = defaultdict(list)
    pending = [node.inputs[0] for node in graph.nodes if node.primitive.kind is Kind.UPDATE]
    while pending:
        copy = pending.pop()
        source = producers[copy].inputs[0]
        while source in producers and producers[source].primitive is views.reshape:
            source = producers[source].inputs[0]
        copies[source].append(copy)
        pending += entering.pop(source, ())
    return copies
