"""Sums the cotangents of a graph's values. That of a small read is added in place."""

from __future__ import annotations

from collections import defaultdict

import staged.numpy as snp
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ir.tracing import Array, on_behalf_of
from staged.ops import indexing, views
from staged.transforms.derivatives import plus, zeros_if_none
from staged.transforms.walking import bind_node


class Cotangents:
    """The terms that have reached each value of `graph`, whose own `values` are known."""

    def __init__(self, graph: Graph, values: dict[Var, Array], in_loop: bool) -> None:
        self._values, self._in_loop = values, in_loop
        self._producers = {var: node for node in graph.nodes for var in node.outputs}
        self._sums: dict[Var, Array] = {}
        #: For each value, the views that read part of it, last first, and that part's cotangent.
        self._reads: dict[Var, list[tuple[list[Node], Array]]] = defaultdict(list)

    def add(self, var: Var, term: Array | None) -> None:
        self._sums[var] = plus(self._sums.get(var), term)

    def add_read(self, node: Node, cotangent: Array) -> bool:
        """Takes the cotangent of `node`, if that reads a small part of an array. Says if it did."""
        if node.primitive not in (indexing.take, views.strided_slice):
            return False
        chain = [node]
        while (maker := self._producers.get(chain[-1].inputs[0])) is not None:
            if maker.primitive not in indexing.PICKING_VIEWS:
                break
            chain.append(maker)
        whole = chain[-1].inputs[0]
        # Other views need a position for each element. That pays only if each trip of a loop
        # would otherwise leave most of the array alone.
        is_buffer = maker is None or maker.primitive.kind in (Kind.UPDATE, Kind.CALL)
        pays = _is_one_take(chain) or (self._in_loop and is_buffer)
        if pays := pays and indexing.is_small_part(node.output.type, whole.type):
            self._reads[whole].append((chain, cotangent))
        return pays

    def lend(self, var: Var) -> Array | None:
        """Removes the sum so far, for a nested graph to add to."""
        return self._sums.pop(var, None)

    def total(self, var: Var) -> Array | None:
        """Removes and sums all the terms. Reads come last, so that they need no array of zeros."""
        total = self.lend(var)
        for chain, cotangent in self._reads.pop(var, ()):
            with on_behalf_of(chain[0], derivative=True):
                total = self._with_read(zeros_if_none(total, var.type), chain, cotangent)
        return total

    def _with_read(self, total: Array, chain: list[Node], cotangent: Array) -> Array:
        if _is_one_take(chain):
            shaped, positions = (self._values[var] for var in chain[0].inputs)
            shape, params = shaped.shape, dict(chain[0].params)
        else:
            positions = snp.arange(total.size).reshape(total.shape)
            for view in reversed(chain):
                others = [self._values[var] for var in view.inputs[1:]]
                (positions,) = bind_node(view, [positions, *others])
            takes = [view for view in chain if view.primitive is indexing.take]
            unique = all(indexing.picks_one(t.inputs[1].type, t.params["batch"]) for t in takes)
            shape, params = (total.size,), {"axis": 0, "batch": 0, "unique": unique}
        added = indexing.add_where_taken(snp, total.reshape(shape), positions, cotangent, **params)
        return added.reshape(total.shape)


def _is_one_take(chain: list[Node]) -> bool:
    last, *earlier = chain
    return last.primitive is indexing.take and all(n.primitive is views.reshape for n in earlier)
