"""Sizes that are measured from data while a program runs, in a graph that has been flattened.

Such a size is an int32 in a buffer. Each kernel that depends on it reads that buffer, and so no
runtime is involved. Memory and tasks are set aside for the size's limit.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind, Primitive, no_meaning
from staged.ir.sizes import Symbol, symbols_in


def _passing_on(name: str) -> Primitive:
    def index(element: Any, x: Any, *_: Any, **params: Any) -> Any:
        return x.at(element.coords)

    return Primitive(name, Kind.ELEMENTWISE, lambda x, *_, **params: x, no_meaning, index, cost=0)


#: measure(count, size=): the buffer that holds the size.
measure = _passing_on("measure")
#: after(x, measure): `x`, which keeps the measure in the graph.
after = _passing_on("after")


class Measures:
    """The buffer of each of a graph's measured sizes."""

    def __init__(self, graph: Graph) -> None:
        self.buffers: dict[Symbol, Var] = {
            symbol: node.output
            for node in graph.nodes
            if node.primitive is measure
            for symbol in symbols_in(node.params["size"])
        }
        self._needed: dict[Node, list[Var]] = {}

    def symbols_in(self, value: Any) -> Iterable[Symbol]:
        """Those of its symbols that a node or a kernel mentions."""
        found = set(symbols_in(value)) if self.buffers else ()
        return [symbol for symbol in self.buffers if symbol in found]

    def needed_by(self, node: Node) -> list[Var]:
        if node.primitive is measure or not self.buffers:
            return []
        if node not in self._needed:
            self._needed[node] = [self.buffers[symbol] for symbol in self.symbols_in(node)]
        return self._needed[node]
