"""Graphs in immutable SSA form, and how they print."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from staged.errors.source import SourceLine
from staged.ir.primitive import Kind, Primitive
from staged.ir.scope import OUTERMOST, Scope
from staged.ir.tensor_type import TensorType
from staged.support.locks import cached_property


@dataclass(frozen=True, eq=False, slots=True)
class Var:
    """A value, known by its identity. Only a graph's inputs have names."""

    type: TensorType
    name: str = ""


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One use of a primitive: its operands, params and results, and where the user wrote it."""

    primitive: Primitive
    inputs: tuple[Var, ...]
    params: Mapping[str, Any]
    outputs: tuple[Var, ...]
    source: SourceLine | None
    scope: Scope = OUTERMOST

    @staticmethod
    def create(
        primitive: Primitive,
        inputs: Sequence[Var],
        params: Mapping[str, Any],
        source: SourceLine | None,
        scope: Scope = OUTERMOST,
    ) -> Node:
        types = primitive.result_types([var.type for var in inputs], params)
        outputs = tuple(map(Var, types))
        params = MappingProxyType(dict(params))
        return Node(primitive, tuple(inputs), params, outputs, source, scope)

    @property
    def output(self) -> Var:
        (only,) = self.outputs
        return only

    @property
    def sizes(self) -> tuple[Any, ...]:
        """Whatever in it may hold a size, in nested tuples."""
        return *(var.type for var in (*self.inputs, *self.outputs)), *self.params.values()

    @property
    def has_effect(self) -> bool:
        kind = self.primitive.kind
        return kind is Kind.EFFECT or (
            kind is Kind.CALL and any(x.has_effect for x in self.subgraphs.values())
        )

    @property
    def subgraphs(self) -> dict[str, Graph]:
        if not self.params:
            return {}
        return {name: value for name, value in self.params.items() if type(value) is Graph}


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Nodes in an order of evaluation. A nested graph sees only its own inputs."""

    inputs: tuple[Var, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Var, ...]

    @staticmethod
    def pruned(
        inputs: Iterable[Var],
        nodes: Sequence[Node],
        outputs: Iterable[Var],
        keeps_effects: bool = True,
    ) -> Graph:
        """A graph of those `nodes` that the outputs need, and the effects."""
        outputs = tuple(outputs)
        needed, kept = set(outputs), []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs) or (keeps_effects and node.has_effect):
                kept.append(node)
                needed.update(node.inputs)
        return Graph(tuple(inputs), tuple(reversed(kept)), outputs)

    @cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes, and those of its nested graphs."""
        for node in self.nodes:
            yield node
            for nested in node.subgraphs.values():
                yield from nested.all_nodes()

    @property
    def sizes(self) -> tuple[Any, ...]:
        return *(var.type for var in self.inputs), *self.nodes

    def with_sizes(self, replace: Callable[[Any], Any]) -> Graph:
        """The same graph, with `replace` applied to every type and param."""
        new = {var: Var(replace(var.type), var.name) for var in self.inputs}
        nodes = []
        for node in self.nodes:
            new.update((var, Var(replace(var.type))) for var in node.outputs)
            inputs, outputs = (tuple(new[v] for v in its) for its in (node.inputs, node.outputs))
            params = MappingProxyType({name: replace(x) for name, x in node.params.items()})
            nodes.append(Node(node.primitive, inputs, params, outputs, node.source, node.scope))
        inputs, outputs = (tuple(new[v] for v in its) for its in (self.inputs, self.outputs))
        return Graph(inputs, tuple(nodes), outputs)

    def __repr__(self) -> str:
        return "\n".join(_lines(self, "graph"))


def name_values(graph: Graph) -> dict[Var, str]:
    """Arguments keep the user's names. Everything else is numbered."""
    names: dict[Var, str] = {}
    taken: set[str] = set()
    for position, var in enumerate(graph.inputs):
        names[var] = var.name if var.name and var.name not in taken else f"${position}"
        taken.add(names[var])
    results = (var for node in graph.nodes for var in node.outputs)
    names.update((var, f"%{position}") for position, var in enumerate(results))
    return names


def _lines(graph: Graph, title: str) -> Iterator[str]:
    names = name_values(graph)

    def declare(variables: tuple[Var, ...]) -> list[str]:
        return [f"{names[var]}: {var.type}" for var in variables]

    inputs = declare(graph.inputs)
    if len(inputs) <= 4:
        yield f"{title}({', '.join(inputs)}):"
    else:
        yield from [f"{title}(", *(f"    {line}," for line in inputs), "):"]
    for node in graph.nodes:
        operands = [names[var] for var in node.inputs]
        operands += [f"{k}={v}" for k, v in node.params.items() if not isinstance(v, Graph)]
        results = f"{', '.join(declare(node.outputs))} = " * bool(node.outputs)
        line = f"  {results}{node.primitive}({', '.join(operands)})"
        remark = f"{node.source or ''} {node.scope}".strip()
        yield f"{line}  # {remark}" if remark else line
        for name, subgraph in node.subgraphs.items():
            yield from (f"    {nested}" for nested in _lines(subgraph, name))
    yield f"  return {', '.join(names[var] for var in graph.outputs)}"
