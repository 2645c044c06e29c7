"""Finds what a node means: a row of the table, a local function, or a body in ONNX's schema."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from staged.errors import UnsupportedError
from staged.frontend import varies
from staged.onnx import _ops  # noqa: F401  It fills the table.
from staged.onnx._graph import DTYPES, Function, Node, Reference
from staged.onnx._parsing import Parser
from staged.onnx._table import OPS, Op

OLDEST_OPSET = 7
_CODES = {dtype: code for code, dtype in DTYPES.items()}
#: What to do about the ops that some tools write.
_REMEDIES = {
    "com.microsoft.nchwc": "is laid out for one processor, so optimise at ONNX Runtime's level "
    "ORT_ENABLE_EXTENDED or load the original",
}


@functools.cache
def _schema(domain: str, op: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def standard_op(node: Node, opsets: Mapping[str, int]) -> Op | None:
    """The node's row of the table, or None if its schema defines it by a body. Others raise."""
    opset = opsets.get(node.domain, 0)
    schema = _schema(node.domain, node.op, opset)
    if not node.domain and opset > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(f"opset {opset} is newer than the installed onnx package's {newest}")
    if schema is not None and not node.domain:
        meant = _schema("", node.op, max(opset, OLDEST_OPSET))
        if meant.since_version != schema.since_version:
            raise UnsupportedError(
                f"{node.op} in opset {opset} is too old "
                f"(onnx.version_converter can bring the model to opset {OLDEST_OPSET})"
            )
        if (versioned := f"{node.op}-{schema.since_version}") in OPS:
            return OPS[versioned]
    if node.kind in OPS:  # ONNX Runtime writes some ops into opsets that lack them.
        return OPS[node.kind]
    has_body = schema is not None and (schema.has_function or schema.has_context_dependent_function)
    if not has_body or node.subgraphs:
        raise UnsupportedError(f"{node.kind} {_REMEDIES.get(node.domain, 'is not supported')}")
    return None


def resolved(attributes: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A node's attributes, with each `Reference` replaced by what the function's caller has given.

    A reference to an attribute that the caller left out is dropped.
    """
    return {
        name: given[value.name] if isinstance(value, Reference) else value
        for name, value in attributes.items()
        if not isinstance(value, Reference) or value.name in given
    }


def schema_body(
    node: Node, opsets: Mapping[str, int], attributes: Mapping[str, Any], inputs: Sequence[Any]
) -> Function:
    """The function by which ONNX's schema defines this node.

    It may depend on the attributes, and on which inputs there are and their types.
    """
    opset = opsets[node.domain]
    schema = _schema(node.domain, node.op, opset)
    versions = schema.all_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    declared = schema.attributes
    if unknown := attributes.keys() - declared.keys():
        raise UnsupportedError(f"{node.kind} has no attribute {min(unknown)}")
    if version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        names = [name if x is not None else "" for name, x in zip(node.inputs, inputs, strict=True)]
        call = onnx.helper.make_node(node.op, names, node.outputs, domain=node.domain)
        for name, value in attributes.items():
            value = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            call.attribute.append(
                onnx.helper.make_attribute(name, value, attr_type=int(declared[name].type))
            )
        for spelt in str, int:  # A few bodies are defined only for sizes that are known.
            body = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), [_type_of(x, spelt) for x in inputs]
            )
            if _parsed(body).graph.nodes:
                break
    function = _parsed(body)
    if not function.graph.nodes:
        raise UnsupportedError(f"{node.kind} is not defined for these inputs and attributes")
    defaults = [its.default_value for its in declared.values() if its.default_value.type]
    return Function(function.graph, {**opsets, **function.opsets}, Parser().attributes(defaults))


@functools.lru_cache(maxsize=64)
def _parsed(body: bytes) -> Function:
    return Parser().function(onnx.FunctionProto.FromString(body))


def _type_of(value: Any, spelt: Callable[[int], Any]) -> Any:
    if value is None:
        return b""
    shape = [spelt(size) if varies(size) else size for size in value.shape]
    return onnx.helper.make_tensor_type_proto(_CODES[value.dtype], shape).SerializeToString()
