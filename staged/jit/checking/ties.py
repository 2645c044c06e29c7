"""Tells an error that comes of a near tie, such as two scores that swap places in a sort.

Any rounding at all may decide a near tie the other way, so that is no fault of a precision.
"""

from __future__ import annotations

from collections.abc import Sequence

from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph, Node, Var
from staged.ir.interpreter import Argument, interpret
from staged.jit.checking.reference import quickened
from staged.precision.measuring import relative_error
from staged.precision.narrowing import Narrowing
from staged.precision.rule import narrows


def _floats(variables: Sequence[Var]) -> list[Var]:
    return [var for var in variables if dtypes.is_inexact(var.type.dtype)]


def _chooses(node: Node) -> bool:
    """Whether it makes integers or booleans of floats."""
    return bool(_floats(node.inputs)) and len(_floats(node.outputs)) < len(node.outputs)


def _narrowed(node: Node, operands: dict[Var, Argument]) -> list[NDArray]:
    alone = Graph(tuple(operands), (node,), node.outputs)
    graph = Narrowing().graph(alone) if narrows(node) else alone
    return interpret(quickened(graph), list(operands.values()))


def is_due_to_ties(decided: Graph, arrays: Sequence[Argument], limit: float) -> bool:
    """Whether all would be within `limit`, had each choice gone as it does in float32.

    That must hold for the results, and for the floats from which any other choice was made.
    """
    if not any(map(_chooses, decided.nodes)):
        return False
    narrow, nodes = dict(zip(decided.inputs, arrays, strict=True)), iter(decided.nodes)
    last_use = {var: node for node in decided.nodes for var in node.inputs}
    judged = {*decided.outputs, *(v for n in decided.nodes if _chooses(n) for v in n.inputs)}
    beyond: set[Var] = set()
    tied: set[Var] = set()

    def beside(_: Node, wide: list[NDArray]) -> None:
        node = next(nodes)
        found = _narrowed(node, {var: narrow[var] for var in node.inputs})
        for var, got, wanted in zip(node.outputs, found, wide, strict=True):
            if not dtypes.is_inexact(var.type.dtype):
                tied.update(_floats(node.inputs) if (got != wanted).any() else ())
                got = wanted
            elif var in judged and relative_error(got, wanted) > limit:
                beyond.add(var)
            narrow[var] = got
        for var in {var for var in node.inputs if last_use[var] is node}:
            del narrow[var]

    interpret(quickened(decided), arrays, beside)
    return bool(tied) and beyond.isdisjoint({*tied, *decided.outputs})
