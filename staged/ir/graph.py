"""Graphs in immutable SSA form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from staged.ir import dtypes
from staged.ir.dtypes import DType, Shape
from staged.ir.scope import OUTERMOST, Scope
from staged.source import SourceLine

if TYPE_CHECKING:
    from staged.ir.primitive import Primitive


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtypes.name(self.dtype)}[{','.join(map(str, self.shape))}]"


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """NumPy's rule, without its limits on rank and size. None where the shapes do not fit."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = set(sizes) - {1}
        if len(others) > 1:
            return None
        result.append(others.pop() if others else 1)
    return tuple(reversed(result))


@dataclass(frozen=True, eq=False)
class Var:
    """A value, known by its identity. Only a graph's inputs have names."""

    type: TensorType
    name: str = ""


@dataclass(frozen=True, eq=False)
class Node:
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
    def subgraphs(self) -> dict[str, Graph]:
        return {name: value for name, value in self.params.items() if isinstance(value, Graph)}


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Nodes in an order of evaluation. A nested graph sees only its own inputs."""

    inputs: tuple[Var, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Var, ...]

    @staticmethod
    def pruned(inputs: Iterable[Var], nodes: Sequence[Node], outputs: Iterable[Var]) -> Graph:
        """A graph of those `nodes` that the outputs need."""
        outputs = tuple(outputs)
        needed, kept = set(outputs), []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        return Graph(tuple(inputs), tuple(reversed(kept)), outputs)

    def __repr__(self) -> str:
        from staged.ir.printing import format_graph  # The printer imports this module.

        return format_graph(self)
