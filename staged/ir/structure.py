"""Graphs as plain values, which compare by what they compute and not by identity."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from staged.ir.graph import Graph, Node, Var
from staged.ir.tensor_type import TensorType


@dataclass(frozen=True)
class Structure:
    """A graph with numbered values. Graphs that differ only in names and lines have equal ones."""

    inputs: tuple[TensorType, ...]
    #: Each node as (primitive, scope, its operands' numbers, *its params as (name, value) pairs).
    nodes: tuple[tuple[Any, ...], ...]
    outputs: tuple[int, ...]

    @staticmethod
    def of(graph: Graph) -> Structure:
        numbers = {var: at for at, var in enumerate(graph.inputs)}
        nodes = []
        for node in graph.nodes:
            params = [
                (name, Structure.of(value) if isinstance(value, Graph) else value)
                for name, value in node.params.items()
            ]
            operands = tuple([numbers[var] for var in node.inputs])
            nodes.append((node.primitive, node.scope, operands, *params))
            for var in node.outputs:
                numbers[var] = len(numbers)
        inputs = tuple(var.type for var in graph.inputs)
        return Structure(inputs, tuple(nodes), tuple(numbers[var] for var in graph.outputs))

    def graph(self) -> Graph:
        """A graph with this structure, but without the scopes."""
        values, nodes = list(map(Var, self.inputs)), []
        for primitive, _, operands, *pairs in self.nodes:
            params = {name: x.graph() if isinstance(x, Structure) else x for name, x in pairs}
            nodes.append(Node.create(primitive, [values[at] for at in operands], params, None))
            values += nodes[-1].outputs
        outputs = tuple(values[at] for at in self.outputs)
        return Graph(tuple(values[: len(self.inputs)]), tuple(nodes), outputs)
