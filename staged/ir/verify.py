"""Checks that a graph is well formed. The pipeline runs this after every pass."""

from __future__ import annotations

from collections.abc import Iterable

from staged.errors import InternalError, StagedError
from staged.ir.graph import Graph, Var


def verify(graph: Graph) -> None:
    defined: set[Var] = set()

    def define(variables: Iterable[Var]) -> None:
        for var in variables:
            if var in defined:
                raise InternalError(f"a {var.type} is defined twice")
            defined.add(var)

    define(graph.inputs)
    for node in graph.nodes:
        where = f"{node.primitive} from {node.source}"
        if not defined.issuperset(node.inputs):
            raise InternalError(f"{where} reads a value that is not defined before it")
        try:
            expected = node.primitive.result_types([var.type for var in node.inputs], node.params)
        except StagedError as error:
            raise InternalError(f"{where} is ill-typed: {error.args[0]}") from error
        if expected != tuple(var.type for var in node.outputs):
            raise InternalError(f"{where} should give {', '.join(map(str, expected))}")
        for subgraph in node.subgraphs.values():
            verify(subgraph)
        define(node.outputs)
    if not defined.issuperset(graph.outputs):
        raise InternalError("a graph returns a value that it does not define")
