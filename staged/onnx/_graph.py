"""An ONNX graph as plain data. Nothing here keeps the file's protobuf alive."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx

import staged.numpy as snp
from staged.errors import ModelError, UnsupportedError
from staged.frontend import NDArray, snapshot

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES: dict[int, np.dtype[Any]] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): np.dtype(name)
    for name in ("bool", "float16", "float32", "float64", *_INTEGERS)
} | {onnx.TensorProto.BFLOAT16: np.dtype(snp.bfloat16)}
_NIBBLES = {onnx.TensorProto.INT4: np.int8, onnx.TensorProto.UINT4: np.uint8}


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


def as_text(name: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8. Escapes keep such names apart."""
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name


def domain_name(domain: str | bytes) -> str:
    return "" if domain == "ai.onnx" else as_text(domain)


class Parser:
    """Turns protobufs into this module's classes.

    `read_external(tensor, nbytes)` gives the bytes of a tensor that lies in another file.
    """

    def __init__(self, read_external: Callable[[Any, int], bytes] | None = None) -> None:
        self._read_external = read_external

    def tensor(self, proto: Any) -> NDArray | Unsupported:
        if proto.data_type not in DTYPES:
            return Unsupported(type_name(proto.data_type))
        dtype, shape = DTYPES[proto.data_type], tuple(proto.dims)
        try:
            if min(shape, default=0) < 0:
                raise ValueError("a size is negative")
            if self._read_external and proto.data_location == onnx.TensorProto.EXTERNAL:
                data = self._read_external(
                    proto, int(np.prod(shape, dtype=object)) * dtype.itemsize
                )
            elif proto.HasField("raw_data"):
                data = proto.raw_data
            else:
                return snapshot(np.asarray(onnx.numpy_helper.to_array(proto)).view(dtype))
            array = np.frombuffer(data, dtype).reshape(shape)
        except ValueError as error:
            raise ModelError(f"the tensor {as_text(proto.name)!r} is damaged: {error}") from None
        return snapshot(array.view(np.uint8) != 0) if dtype.kind == "b" else array

    def attributes(self, protos: Sequence[Any]) -> dict[str, Any]:
        return {
            as_text(proto.name): Reference(as_text(proto.ref_attr_name))
            if proto.ref_attr_name
            else self._value(onnx.helper.get_attribute_value(proto))
            for proto in protos
        }

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._value, value))
        if isinstance(value, bytes):
            return as_text(value)
        if isinstance(value, onnx.TensorProto):
            return self.tensor(value)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value)
        return value if isinstance(value, int | float) else Unsupported(f"a {type(value).__name__}")

    def _nodes(self, protos: Sequence[Any]) -> list[Node]:
        return [
            Node(
                as_text(proto.name) or f"{as_text(proto.op_type)}_{at}",
                domain_name(proto.domain),
                as_text(proto.op_type),
                as_text(proto.overload),
                tuple(map(as_text, proto.input)),
                tuple(map(as_text, proto.output)),
                self.attributes(proto.attribute),
            )
            for at, proto in enumerate(protos)
        ]

    def graph(self, proto: Any) -> Graph:
        initializers = {as_text(tensor.name): self.tensor(tensor) for tensor in proto.initializer}
        for sparse in proto.sparse_initializer:
            initializers[as_text(sparse.values.name)] = Unsupported("a sparse tensor")
        inputs, outputs = list(map(_port, proto.input)), list(map(_port, proto.output))
        required = [port for port in inputs if port.name not in initializers]
        optional = tuple(port for port in inputs if port.name in initializers)
        nodes = self._with_nibbles(proto, initializers, self._nodes(proto.node))
        graph = _assembled(required, initializers, nodes, outputs)
        return replace(graph, optional_inputs=optional)

    def _with_nibbles(
        self, proto: Any, initializers: dict[str, Any], nodes: list[Node]
    ) -> list[Node]:
        """Reads as bytes the 4-bit initializers that are only dequantised, and marks the nodes."""
        found = {as_text(x.name): x for x in proto.initializer if x.data_type in _NIBBLES}
        for node in nodes if found else ():
            for name in () if node.kind == "DequantizeLinear" else node.reads():
                found.pop(name, None)
        for port in proto.output:
            found.pop(as_text(port.name), None)
        initializers.update((name, self._nibbles(tensor)) for name, tensor in found.items())
        return [
            replace(node, attributes={**node.attributes, "file_bits": 4})
            if node.inputs[:1] and node.inputs[0] in found
            else node
            for node in nodes
        ]

    def _nibbles(self, proto: Any) -> NDArray:
        count, packed = math.prod(proto.dims), onnx.TensorProto()
        packed.CopyFrom(proto)
        packed.data_type, packed.dims[:] = onnx.TensorProto.UINT8, [(count + 1) // 2]
        pairs = np.asarray(self.tensor(packed))
        high = np.stack([pairs << 4, pairs], -1).view(_NIBBLES[proto.data_type])
        return snapshot((high.reshape(-1)[:count] >> 4).reshape(proto.dims))

    def function(self, proto: Any) -> Function:
        inputs, outputs = ([Port(as_text(n)) for n in its] for its in (proto.input, proto.output))
        return Function(
            _assembled(inputs, {}, self._nodes(proto.node), outputs),
            opsets_of(proto),
            self.attributes(proto.attribute_proto),
        )


def opsets_of(proto: Any) -> dict[str, int]:
    return {domain_name(opset.domain): opset.version for opset in proto.opset_import}


def _port(proto: Any) -> Port:
    name, kind = as_text(proto.name), proto.type.WhichOneof("value")
    if kind != "tensor_type":
        return Port(name, kind and Unsupported(f"the type {kind.removesuffix('_type')}"))
    tensor = proto.type.tensor_type
    dtype = DTYPES.get(tensor.elem_type, Unsupported(type_name(tensor.elem_type)))
    sizes = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else as_text(size.dim_param) or "?"
        for size in tensor.shape.dim
    )
    return Port(
        name, dtype if tensor.elem_type else None, sizes if tensor.HasField("shape") else None
    )


def _as_log_sum_exp(node: Node, made_by: Mapping[str, Node]) -> Node | None:
    """`Log(ReduceSum(Exp(x)))` as one `ReduceLogSumExp`, or None for any other node.

    Exporters write a log-softmax out that way, and as three nodes it would lose small
    probabilities.
    """

    def operand(reader: Node | None, op: str) -> Node | None:
        found = made_by.get(reader.inputs[0]) if reader and reader.inputs else None
        return found if found and found.kind == op and found.inputs else None

    total = operand(node, "ReduceSum") if node.kind == "Log" else None
    if total is None or (exp := operand(total, "Exp")) is None:
        return None
    inputs = exp.inputs[0], *total.inputs[1:]
    return replace(node, op="ReduceLogSumExp", inputs=inputs, attributes=total.attributes)


def _assembled(
    inputs: list[Port], initializers: dict[str, Any], nodes: list[Node], outputs: list[Port]
) -> Graph:
    """A graph of the nodes that the outputs need, in an order of evaluation."""
    producers = {name: at for at, node in enumerate(nodes) for name in node.outputs if name}
    made_by = {name: nodes[at] for name, at in producers.items()}
    nodes = [_as_log_sum_exp(node, made_by) or node for node in nodes]
    earlier: dict[int, list[int]] = {}
    given, outer = {*initializers, *(port.name for port in inputs)}, {}
    pending = [port.name for port in outputs]
    while pending:
        name = pending.pop()
        if (at := producers.get(name)) is None:
            outer[name] = name not in given
        elif at not in earlier:
            pending += (names := list(nodes[at].reads()))
            earlier[at] = [producers[name] for name in names if name in producers]
    order = sorted(earlier)
    if any(before >= at for at in order for before in earlier[at]):
        try:
            order = list(graphlib.TopologicalSorter(earlier).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"the node {nodes[error.args[1][0]].name!r} reads itself") from None
    return Graph(
        tuple(inputs),
        {name: value for name, value in initializers.items() if name in outer},
        tuple(nodes[at] for at in order),
        tuple(outputs),
        tuple(name for name, is_outer in outer.items() if is_outer),
    )
