"""Finds a graph's frozen weights, and so which of its sites can be quantised."""

from __future__ import annotations

from collections.abc import Collection

from staged.ir.dtypes import FLOAT32, is_float, is_narrow
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import literal
from staged.ir.scope import Decision
from staged.ir.sizes import most, varies
from staged.ops import contractions, control, indexing, views
from staged.passes.split import invariant_values
from staged.precision.rounding import GROUP

#: Past this, a sum of products of 255 and 127 could overflow int32.
_DEEPEST = 2**16
_MOST_LAYERS = 256
#: Why a product, and a convolution, is in 16 bits for want of `freeze`.
NOT_FROZEN = "neither operand is frozen", "the filters are not frozen"


def is_table(node: Node) -> bool:
    """Whether it gathers whole rows of floats. Narrower ones are more often coordinates."""
    if node.primitive is not indexing.take or node.params["axis"]:
        return False
    type = node.inputs[0].type
    return is_float(type.dtype) and len(type.shape) == 2 and most(type.shape[1]) >= GROUP


def unchanging_inputs(node: Node, body: Graph, among: Collection[Var]) -> list[Var]:
    """The inputs of a nested graph that are the same in every trip, and come from `among`."""
    if node.primitive in (control.cond, control.sized):
        pairs = list(zip(node.inputs[1:], body.inputs, strict=True))
    else:
        changing = node.params.get("carried", len(node.outputs)) + node.params.get("sliced", 0)
        pairs = list(zip(node.inputs, body.inputs, strict=True))[changing:]
    return [inner for outer, inner in pairs if outer in among]


def can_be_unrolled(node: Node) -> bool:
    length = node.params["length"] if node.primitive is control.scan else 0
    return not varies(length) and 0 < length <= _MOST_LAYERS


def spread_over_batch(broadcast: Node | None, batch: int) -> Var | None:
    """The operand of a broadcast that repeats it only along the first `batch` axes."""
    if broadcast is None:
        return None
    (var,), own = broadcast.inputs, broadcast.output.type.shape[batch:]
    return var if batch and var.type.shape[-len(own) :] == own else None


class Weights:
    """The invariant values of a graph that come from stored arrays, and not from ranges alone.

    `invariant` and `stored` name those among its inputs.
    """

    def __init__(self, graph: Graph, invariant: Collection[Var], stored: Collection[Var]) -> None:
        self._invariant, self._weights = invariant_values(graph, invariant), set(stored)
        self._broadcasts = {n.output: n for n in graph.nodes if n.primitive is views.broadcast}
        self._tables = {node.inputs[0] for node in graph.nodes if is_table(node)}
        for node in graph.nodes:
            is_stored = node.primitive is literal and node.output.type.shape
            if node.outputs[0] in self._invariant and (
                is_stored or not self._weights.isdisjoint(node.inputs)
            ):
                self._weights.update(node.outputs)
            if node.primitive is views.transpose and node.inputs[0] in self._tables:
                self._tables.add(node.output)

    def within(self, node: Node, body: Graph) -> Weights:
        """A short `scan` may slice weights too, since it can be unrolled."""
        invariant, stored = (
            unchanging_inputs(node, body, x) for x in (self._invariant, self._weights)
        )
        if can_be_unrolled(node):
            pairs = list(zip(node.inputs, body.inputs, strict=True))[node.params["carried"] :]
            stored = [inner for outer, inner in pairs if outer in self._weights]
        return Weights(body, [*invariant, *stored], stored)

    def _before_spreading(self, node: Node, at: int) -> Var:
        var = node.inputs[at]
        return spread_over_batch(self._broadcasts.get(var), node.params.get("batch", 0)) or var

    def settled(self, node: Node, wish: Decision) -> Decision | None:
        """What becomes of a wish to quantise `node`. None if it is then no site."""
        frozen = [at for at in range(2) if self._before_spreading(node, at) in self._weights]
        if is_table(node):
            return wish._replace(bits=8, weights=0) if 0 in frozen else None
        if len(frozen) == 2:
            written = node.inputs[0].type.dtype
            dtype = written if is_narrow(written) else FLOAT32
            return wish._replace(bits=0, dtype=dtype, reason="computed once, from weights")
        if not frozen:
            return wish._replace(bits=0, reason=NOT_FROZEN[0])
        (at,), is_conv = frozen, node.primitive is contractions.conv
        depth = contractions.extents(node)[3]
        if is_conv and not at:
            return wish._replace(bits=0, reason=NOT_FROZEN[1])
        if depth > _DEEPEST:
            return wish._replace(bits=0, reason="too deep for int32")
        if node.inputs[at] in self._tables:
            return wish._replace(bits=8, weights=at, reason="shares a table", shares_table=True)
        if wish.bits == 4 and (node.inputs[1].type.shape[-2] if is_conv else depth) < GROUP:
            return wish._replace(bits=8, weights=at, reason=f"too shallow for groups of {GROUP}")
        return wish._replace(weights=at)
