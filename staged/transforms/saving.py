"""Divides a traced pullback, so that it keeps only those parts of a buffer that it reads."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ops import indexing


@dataclass(frozen=True)
class Saving:
    """What the backward half of a graph takes from the forward half."""

    #: The inputs that the backward half does without.
    buffers: set[Var]
    #: The small values that it takes in their place.
    saved: list[Var]
    #: Its nodes.
    nodes: tuple[Node, ...]


def find_saving(graph: Graph, primals: int, results: int, buffers: Collection[Var]) -> Saving:
    """Does without as many of `buffers` as can be.

    The graph's first `primals` inputs and first `results` outputs belong to the forward half.
    """
    known = set(graph.inputs[:primals])
    #: For each value that the backward half must not compute, the buffers that it comes from.
    sources = {var: {var} for var in buffers}

    def is_small(var: Var) -> bool:
        return any(indexing.is_small_part(var.type, whole.type) for whole in sources[var])

    rest = []
    for node in graph.nodes:
        # A chain of views is followed to its end, where the least is left of the buffer.
        picked = node.inputs[:1] if node.primitive in indexing.PICKING_VIEWS else ()
        large = [
            var for var in node.inputs if var in sources and (var in picked or not is_small(var))
        ]
        is_known = known.issuperset(node.inputs)
        known.update(node.outputs if is_known else ())
        if large and is_known and node.outputs and node.primitive.kind is not Kind.CONTRACTION:
            sources.update(
                dict.fromkeys(node.outputs, set().union(*map(sources.__getitem__, large)))
            )
        else:
            rest.append(node)
    backward = Graph.pruned((), rest, graph.outputs[results:])
    read = [*(var for node in backward.nodes for var in node.inputs), *backward.outputs]
    saved = [var for var in dict.fromkeys(read) if var in sources]
    if needed := set().union(*(sources[var] for var in saved if not is_small(var))):
        return find_saving(graph, primals, results, set(buffers) - needed)
    return Saving(set(buffers), saved, backward.nodes)
