"""Takes work out of a `scan`, where a gradient or a recurrent layer would repeat it.

A product of a few rows is bound by reading its matrix. Done once for all trips, it is tiled. These
rewrites follow the precision rule, so a function's sites are those that its author sees.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from staged.ir import dtypes
from staged.ir.graph import Graph, Node, Var
from staged.ir.sizes import most
from staged.ir.tensor_type import TensorType
from staged.lower.few_rows import MOST_ROWS
from staged.ops import contractions, control, elementwise, views
from staged.passes.rewrite import Rewriter, rewrite

#: Of what is kept for all trips, so that a long loop's memory does not grow much.
_MOST_BYTES = 64 << 20
_FEWEST_TRIPS = 4


def lighten_scans(graph: Graph) -> Graph:
    if not any(node.primitive is control.scan for node in graph.all_nodes()):
        return graph
    return rewrite(_merged(graph), _lighten)


def _copy(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var]:
    return new.copy(node, inputs)


def _merged(graph: Graph) -> Graph:
    """Makes one scan of two that carry the same values, as a value's and its gradient's do."""
    nodes, same = dict(enumerate(graph.nodes)), dict[tuple[object, ...], int]()
    aliases: dict[Var, Var] = {}
    for at, node in enumerate(graph.nodes):
        if node.primitive is not control.scan:
            continue
        key = *node.inputs, *(value for name, value in node.params.items() if name != "body")
        if (earlier := same.setdefault(key, at)) == at:
            continue
        first, new, count = nodes[earlier], Rewriter(), node.params["carried"]
        inputs = first.params["body"].inputs
        own, other = (new.apply(x.params["body"], inputs, _copy) for x in (first, node))
        if own[:count] == other[:count]:
            params = {**first.params, "body": new.finish(inputs, [*own, *other[count:]])}
            outputs = first.outputs + node.outputs[count:]
            nodes[earlier] = replace(first, params=params, outputs=outputs)
            aliases.update(zip(node.outputs[:count], first.outputs, strict=False))
            del nodes[at]
    kept = [replace(x, inputs=tuple(aliases.get(v, v) for v in x.inputs)) for x in nodes.values()]
    return Graph(graph.inputs, tuple(kept), tuple(aliases.get(v, v) for v in graph.outputs))


@dataclass
class _Scan:
    """A scan while it is being changed. Each of the body's inputs has its operand."""

    new: Rewriter
    length: int
    nodes: list[Node]
    carried: dict[Var, Var]
    sliced: dict[Var, Var]
    constants: dict[Var, Var]
    #: Each carried input's next value.
    following: dict[Var, Var]
    stacked: list[Var]
    #: For each carry that only summed products, where their operands are in `stacked`.
    sums: dict[Var, int] = field(default_factory=dict)

    def fits(self, *types: TensorType) -> bool:
        return most(self.length * sum(type.nbytes for type in types)) <= _MOST_BYTES

    def hoist_products(self) -> None:
        """A slice times a constant is a slice of one product."""
        stacks = dict(self.sliced)
        for node in list(self.nodes):
            shape = (self.length, *node.outputs[0].type.shape) if node.outputs else ()
            if node.primitive is views.reshape and node.inputs[0] in stacks:
                stacks[node.output] = self.new.reshape(stacks[node.inputs[0]], shape)
            elif (
                _is_plain_product(node)
                and node.inputs[0] in stacks
                and node.inputs[1] in self.constants
                and most(contractions.extents(node)[1]) <= MOST_ROWS
                and self.fits(node.output.type)
            ):
                operands = stacks[node.inputs[0]], self.constants[node.inputs[1]]
                (self.sliced[node.output],) = self.new.copy(node, operands)
                self.nodes.remove(node)

    def sink_sums(self) -> None:
        """A sum of shallow products over the trips is one deep product."""
        makers = {var: node for node in self.nodes for var in node.outputs}
        read = (var for node in self.nodes for var in node.inputs)
        uses = Counter([*read, *self.following.values(), *self.stacked])
        for total, following in list(self.following.items()):
            added = makers.get(following)
            if not added or added.primitive is not elementwise.add or total not in added.inputs:
                continue
            term = makers.get(added.inputs[added.inputs[0] is total])
            while term and term.primitive is views.reshape:
                term = makers.get(term.inputs[0])
            if not term or not _is_plain_product(term) or (uses[total], uses[following]) != (1, 1):
                continue
            is_whole = term.output.type.size == total.type.size and dtypes.is_inexact(
                total.type.dtype
            )
            if (
                is_whole
                and most(contractions.extents(term)[3]) <= MOST_ROWS
                and self.fits(*(v.type for v in term.inputs))
            ):
                self.sums[total] = len(self.stacked)
                self.stacked += term.inputs
                del self.following[total]

    def summed(self, total: Var, lhs: Var, rhs: Var) -> Var:
        new, depth = self.new, self.length * lhs.type.shape[-1]
        rows, columns = math.prod(lhs.type.shape[1:-1]), math.prod(rhs.type.shape[2:])
        lhs = new.transpose(new.reshape(lhs, (self.length, rows, lhs.type.shape[-1])), (1, 0, 2))
        operands = new.reshape(lhs, (rows, depth)), new.reshape(rhs, (depth, columns))
        product = new.reshape(new.emit(contractions.dot, *operands, batch=0), total.type.shape)
        return new.emit(elementwise.add, self.carried[total], product)


def _is_plain_product(node: Node) -> bool:
    return node.primitive is contractions.dot and not node.params["batch"]


def _lighten(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
    if node.primitive is not control.scan or most(node.params["length"]) < _FEWEST_TRIPS:
        return None
    body, count = lighten_scans(node.params["body"]), node.params["carried"]
    pairs, stop = list(zip(body.inputs, inputs, strict=True)), count + node.params["sliced"]
    scan = _Scan(
        new,
        node.params["length"],
        list(body.nodes),
        dict(pairs[:count]),
        dict(pairs[count:stop]),
        dict(pairs[stop:]),
        dict(zip(body.inputs[:count], body.outputs, strict=False)),
        list(body.outputs[count:]),
    )
    scan.hoist_products()
    scan.sink_sums()
    operands = {var: scan.carried[var] for var in scan.following} | scan.sliced | scan.constants
    lighter = Graph.pruned(operands, scan.nodes, [*scan.following.values(), *scan.stacked])
    params = {
        **node.params,
        "body": lighter,
        "carried": len(scan.following),
        "sliced": len(scan.sliced),
    }
    found = new.emit_all(control.scan, *operands.values(), **params)
    last, stacks = dict(zip(scan.following, found, strict=False)), found[len(scan.following) :]
    last.update((var, scan.summed(var, *stacks[at : at + 2])) for var, at in scan.sums.items())
    return [*(last[var] for var in scan.carried), *stacks[: len(body.outputs) - count]]
