"""An ONNX graph as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

import staged.numpy as snp
from staged.errors import UnsupportedError

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES: dict[int, np.dtype[Any]] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): np.dtype(name)
    for name in ("bool", "float16", "float32", "float64", *_INTEGERS)
} | {onnx.TensorProto.BFLOAT16: np.dtype(snp.bfloat16)}


def type_name(code: int) -> str:
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    return f"the type {names.get(code, str(code)).lower()}"


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in DTYPES:
        raise UnsupportedError(f"{type_name(code)} is not supported")
    return DTYPES[code]


class Unsupported(NamedTuple):
    """Stands for a tensor or a type that staged lacks, so that one error can list them all."""

    what: str


class Reference(NamedTuple):
    """In a function's body, an attribute that takes its value from one of the calling node's."""

    name: str


@dataclass(frozen=True)
class Port:
    """A graph's input or output, as it is declared."""

    name: str
    dtype: np.dtype[Any] | Unsupported | None = None
    #: A string stands for a symbolic size.
    shape: tuple[int | str, ...] | None = None

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ",".join(map(str, self.shape))
        return f"{self.dtype}[{sizes}]"


@dataclass(frozen=True)
class Node:
    """One use of an op or of a local function. It refers to values by their names."""

    name: str
    domain: str
    op: str
    overload: str
    #: An empty name stands for an optional input or output that is left out.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def kind(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    def reads(self) -> Iterator[str]:
        yield from filter(None, self.inputs)
        for graph in self.subgraphs:
            yield from graph.outer_names


@dataclass(frozen=True)
class Graph:
    """The main graph, the body of a function, or a subgraph of `If`, `Loop` or `Scan`."""

    inputs: tuple[Port, ...]
    #: Arrays, or `Unsupported`, which the survey then refuses.
    initializers: Mapping[str, Any]
    #: In an order of evaluation.
    nodes: tuple[Node, ...]
    outputs: tuple[Port, ...]
    #: The values that it reads from enclosing graphs.
    outer_names: tuple[str, ...]
    #: The inputs that have an initializer as their default. They are not among `inputs`.
    optional_inputs: tuple[Port, ...] = ()


@dataclass(frozen=True)
class Function:
    """A graph with the opsets that it is written in, and the defaults of its attributes."""

    graph: Graph
    #: The version of each domain, where "" is ONNX's own.
    opsets: Mapping[str, int]
    defaults: Mapping[str, Any]
