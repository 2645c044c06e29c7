"""The printed form of a graph."""

from __future__ import annotations

from collections.abc import Iterator

from staged.ir.graph import Graph, Var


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


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, "graph"))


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
        line = f"  {', '.join(declare(node.outputs))} = {node.primitive}({', '.join(operands)})"
        remark = f"{node.source or ''} {node.scope}".strip()
        yield f"{line}  # {remark}" if remark else line
        for name, subgraph in node.subgraphs.items():
            yield from (f"    {nested}" for nested in _lines(subgraph, name))
    yield f"  return {', '.join(names[var] for var in graph.outputs)}"
