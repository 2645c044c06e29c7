"""Seeded inputs for a model of which only the file is known."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from staged.errors import ArgumentError
from staged.frontend import NDArray
from staged.onnx._graph import Graph, Port
from staged.onnx._survey import is_float
from staged.support.host import check_memory

_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class ExampleInputs:
    """Makes seeded inputs for a graph.

    Floats are normal. Ids lie within the table that they index, and other integers are 1.
    """

    def __init__(self, graph: Graph, tables: Mapping[str, tuple[int, ...]]) -> None:
        self._ports, self._rows = graph.inputs, dict[str, int]()
        sources = {port.name: port.name for port in graph.inputs}
        for node in graph.nodes:
            if node.op in _KEEP_VALUES and node.inputs and node.inputs[0] in sources:
                sources[node.outputs[0]] = sources[node.inputs[0]]
            elif node.op == "Gather" and len(node.inputs) == 2 and not node.attributes.get("axis"):
                table, ids = node.inputs
                if table in tables and ids in sources:
                    self._rows[sources[ids]] = tables[table][0]

    def __call__(self, shapes: Mapping[str, Sequence[int]] | None = None) -> tuple[NDArray, ...]:
        """`shapes` has shapes by input name. A symbolic size that it sets holds for all inputs."""
        shapes, symbols = shapes or {}, dict[int | str, int]()
        if unknown := shapes.keys() - {port.name for port in self._ports}:
            raise ArgumentError(f"the model has no input {min(unknown)!r}")
        for port in self._ports:
            symbols.update(zip(port.shape or (), shapes.get(port.name, ()), strict=False))
        symbols.pop("?", None)
        random, inputs = np.random.default_rng(0), []
        for port in self._ports:
            shape = shapes[port.name] if port.name in shapes else _guess(port, symbols, shapes)
            dtype = port.dtype if isinstance(port.dtype, np.dtype) else np.dtype(np.float32)
            nbytes = dtype.itemsize * math.prod(filter(None, map(int, shape)))
            check_memory(nbytes, f"the input {port.name!r}")
            if is_float(dtype):
                values: NDArray = random.standard_normal(shape, np.float32)
            elif rows := self._rows.get(port.name):
                values = random.integers(0, rows, shape)
            else:
                values = np.ones(shape, dtype)
            inputs.append(np.asarray(values, dtype))
        return tuple(inputs)


def _guess(
    port: Port, symbols: Mapping[int | str, int], given: Mapping[str, Sequence[int]]
) -> list[int]:
    """A shape for an input that was given none.

    Its symbolic sizes follow a given input of the same rank, or else are a batch of 1, images of
    224 x 224 and sequences of 128.
    """
    if port.shape is None:
        raise ArgumentError(f"the model does not say what shape {port.name!r} has", "Give one.")
    rank = len(port.shape)
    usual = [1, 3, 224, 224] if rank == 4 else [1] + [128] * rank
    # Matched by rank, since exporters give a mask other symbols than its ids.
    like = next((shape for shape in given.values() if len(shape) == rank), usual)
    return [
        size if isinstance(size, int) else symbols.get(size, default)
        for size, default in zip(port.shape, like, strict=False)
    ]
