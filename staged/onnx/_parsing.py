"""Turns protobufs into graphs of plain data, which do not keep the file's protobuf alive."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from staged.errors import ModelError
from staged.frontend import NDArray, snapshot
from staged.onnx._graph import (
    DTYPES,
    Function,
    Graph,
    Node,
    Port,
    Reference,
    Unsupported,
    type_name,
)
from staged.onnx._idioms import as_meant, without_unread_stacks

_NIBBLES = {onnx.TensorProto.INT4: np.int8, onnx.TensorProto.UINT4: np.uint8}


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


def _assembled(
    inputs: list[Port], initializers: dict[str, Any], nodes: list[Node], outputs: list[Port]
) -> Graph:
    """A graph of the nodes that the outputs need, in an order of evaluation."""
    producers = {name: at for at, node in enumerate(nodes) for name in node.outputs if name}
    made_by = {name: nodes[at] for name, at in producers.items()}
    nodes = [as_meant(node, made_by) for node in nodes]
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
    order, read = sorted(earlier), {port.name for port in outputs}
    read.update(name for at in order for name in nodes[at].reads())
    if any(before >= at for at in order for before in earlier[at]):
        try:
            order = list(graphlib.TopologicalSorter(earlier).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"the node {nodes[error.args[1][0]].name!r} reads itself") from None
    return Graph(
        tuple(inputs),
        {name: value for name, value in initializers.items() if name in outer},
        tuple(without_unread_stacks(nodes[at], read) for at in order),
        tuple(outputs),
        tuple(name for name, is_outer in outer.items() if is_outer),
    )
