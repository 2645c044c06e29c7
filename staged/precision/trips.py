"""Makes every `while` loop end, since rounding may keep one going in one precision alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from staged.ir.dtypes import INT32
from staged.ir.graph import Graph, Node, Var
from staged.ir.tensor_type import TensorType
from staged.ops import control, elementwise
from staged.passes.rewrite import Rewriter

_Item = TypeVar("_Item")


def first_open_loop(graph: Graph) -> Node | None:
    """The first `while` loop, at any depth."""
    for node in graph.nodes:
        if found := node if node.primitive is control.while_loop else _loop_within(node):
            return found
    return None


def _loop_within(node: Node) -> Node | None:
    return next(filter(None, map(first_open_loop, node.subgraphs.values())), None)


def with_trip_limit(graph: Graph) -> Graph:
    """One more input has the trips that all loops may make, and one more result those left."""
    return _counting(graph, len(graph.inputs), len(graph.outputs))


def _inserted(items: Sequence[_Item], at: int, item: _Item) -> list[_Item]:
    return [*items[:at], item, *items[at:]]


def _counting(graph: Graph, input_at: int, output_at: int | None, spends: bool = False) -> Graph:
    """Passes the trips that are left through `graph`. Without `output_at`, it is a loop's test."""
    given = left = Var(TensorType((), INT32))

    def rule(new: Rewriter, node: Node, operands: list[Var]) -> Sequence[Var]:
        nonlocal left
        params, at = dict(node.params), node.params.get("carried", len(node.outputs))
        if node.primitive is control.while_loop:
            params.update(
                body=_counting(params["body"], at, at, spends=True),
                test=_counting(params["test"], at, None),
            )
            operands = _inserted(operands, at, left)
        elif not _loop_within(node):
            return new.copy(node, operands)
        elif node.primitive is control.scan:
            params.update(body=_counting(params["body"], at, at), carried=at + 1)
            operands = _inserted(operands, at, left)
        else:
            params.update((name, with_trip_limit(x)) for name, x in node.subgraphs.items())
            operands = [*operands, left]
        results = list(new.emit_all(node.primitive, *operands, **params))
        left = results.pop(at)
        return results

    new = Rewriter()
    outputs = new.apply(graph, graph.inputs, rule)
    if spends:
        left = new.emit(elementwise.sub, left, new.constant(1, INT32))
    if output_at is None:
        has_some = new.emit(elementwise.less, new.constant(0, INT32), left)
        outputs = [new.emit(elementwise.bitwise_and, *outputs, has_some)]
    else:
        outputs = _inserted(outputs, output_at, left)
    return new.finish(_inserted(graph.inputs, input_at, given), outputs)
