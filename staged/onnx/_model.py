"""An ONNX file's main graph as a `Model`: its parameters, its inputs and their checks."""

from __future__ import annotations

import inspect
import numbers
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.errors import ArgumentError, DTypeError, ShapeError, StagedError, details
from staged.frontend import Array, bind_constant, user_line
from staged.frontend.model import Declaration, Model
from staged.onnx._dimensions import declared_shapes
from staged.onnx._examples import ExampleInputs
from staged.onnx._graph import Graph, Port
from staged.onnx._reading import read_model
from staged.onnx._survey import is_float, listed_names, survey
from staged.onnx._walking import Walker
from staged.support.spilling import spilled


def load_model(path: str | os.PathLike[str], seed: int | None) -> Model:
    if not (seed is None or (isinstance(seed, numbers.Integral) and -(2**63) <= seed < 2**64)):
        raise ArgumentError(f"seed={seed!r} is not an integer of up to 64 bits")
    key = None if seed is None else np.array(divmod(int(seed) % 2**64, 2**32), np.uint32)
    main, functions, files = read_model(path)
    graph, name = main.graph, Path(path).stem
    static = survey(Path(path).name, main, functions)
    # Only float arrays are parameters. Scalars are epsilons and exponents, and integers have no
    # gradient and often decide shapes.
    params = {
        key: value
        for key, value in graph.initializers.items()
        if isinstance(value, np.ndarray) and is_float(value.dtype) and value.ndim
        if key not in static
    }
    constants = {key: value for key, value in graph.initializers.items() if key not in params}
    shapes = {key: value.shape for key, value in params.items()}
    apply = _Apply(
        name,
        Walker(os.fspath(path), functions, main.opsets, {}, key=key),
        replace(graph, initializers=constants),
        [Port(key, value.dtype, value.shape) for key, value in params.items()],
        tuple(sorted(files)),
    )
    return Model(
        name,
        apply,
        dict(zip(params, spilled(list(params.values())), strict=True)),
        ExampleInputs(graph, shapes),
        weights=os.fspath(path),
        input_names=tuple(port.name for port in graph.inputs),
        output_names=tuple(port.name for port in graph.outputs),
        shapes=declared_shapes(graph, static),
    )


class _Apply:
    """An imported model's `apply`. It holds no parameters, so that its pickle is small."""

    def __init__(
        self, name: str, walker: Walker, graph: Graph, params: list[Port], files: tuple[Path, ...]
    ) -> None:
        self.__name__, self._walker, self._graph, self._params = name, walker, graph, params
        self._files, self.__signature__ = files, _signature(graph)

    @property  # Not an attribute, which functools.wraps would copy to a function that differs.
    def __staged_declaration__(self) -> Declaration:
        graph = self._graph
        return Declaration(
            tuple(port.name for port in graph.inputs),
            tuple(port.name for port in graph.outputs),
            {
                port.name: port.dtype if isinstance(port.dtype, np.dtype) else None
                for port in graph.optional_inputs
            },
            self._files,
        )

    def __call__(self, params: Any, /, *inputs: Array, **named: Array) -> Any:
        values = {name: bind_constant(x) for name, x in self._graph.initializers.items()}
        values.update(self._weights(params), **self._inputs(inputs, named))
        try:
            results = self._walker.graph(self._graph, values)
        except StagedError as error:
            if (line := user_line()) is not None and line != details(error).source:
                details(error).hints.append(f"The model is applied at {line.with_text()}")
            raise
        return results[0] if len(results) == 1 else tuple(results)

    def _weights(self, params: Any) -> dict[str, Array]:
        given = dict(params.items()) if hasattr(params, "items") else None
        if given is None or any(port.name not in given for port in self._params):
            raise ArgumentError(
                f"the first argument is not the parameters of {self.__name__}",
                "Pass model.params, or staged.freeze(model.params).",
            )
        return {port.name: _fitted(given[port.name], port, "parameter") for port in self._params}

    def _inputs(self, inputs: tuple[Array, ...], named: dict[str, Array]) -> dict[str, Array]:
        required, optional = self._graph.inputs, self._graph.optional_inputs
        names = [port.name for port in (*required, *optional)]
        given = dict(zip(names, inputs, strict=False)) | named
        lacking = [port.name for port in required if given.get(port.name) is None]
        faults = [
            *[f"was given {len(inputs)} inputs"] * (len(inputs) > len(names)),
            *(f"has no input {name!r}" for name in named if name not in names),
            *(f"was given {name!r} twice" for name in names[: len(inputs)] if name in named),
            *(f"lacks its input {name!r}" for name in lacking),
        ]
        if faults:
            listed = ", ".join(f"{port.name}: {port}" for port in required) or "none"
            if optional:
                listed += f", and optionally {listed_names([port.name for port in optional])}"
            raise ArgumentError(f"{self.__name__} {faults[0]}", f"It takes {listed}.")
        ports = [port for port in (*required, *optional) if given.get(port.name) is not None]
        return {port.name: _fitted(given[port.name], port, "input") for port in ports}

    def __repr__(self) -> str:
        return f"<{self.__name__}.apply{self.__signature__}>"


def _signature(graph: Graph) -> inspect.Signature:
    """A signature with the inputs' names, where Python allows them, for messages."""
    kinds = inspect.Parameter
    first = kinds("params", kinds.POSITIONAL_ONLY)
    rest = kinds("inputs", kinds.VAR_POSITIONAL), kinds("named", kinds.VAR_KEYWORD)
    try:
        required = [kinds(port.name, kinds.POSITIONAL_OR_KEYWORD) for port in graph.inputs]
        return inspect.Signature([first, *required, *(rest if graph.optional_inputs else ())])
    except (ValueError, IndexError):
        return inspect.Signature([first, *rest])


def _fitted(value: Array, port: Port, role: str) -> Array:
    """`value`, checked against `port`, and converted to its dtype if that loses nothing."""
    is_weak = isinstance(value, int | float | list | tuple) or getattr(value, "weak_type", False)
    array = snp.asarray(value)
    found = f"the {role} {port.name!r} is {Port('', array.dtype, array.shape)}"
    if port.shape is not None:
        sizes = zip(port.shape, array.shape, strict=False)
        differs = any(isinstance(wanted, int) and wanted != size for wanted, size in sizes)
        if differs or array.ndim != len(port.shape):
            raise ShapeError(f"{found}, and the model takes {port}")
    if not isinstance(port.dtype, np.dtype):
        return array
    keeps_kind = is_float(array.dtype) == is_float(port.dtype)
    is_exact = keeps_kind and snp.result_type(array.dtype, port.dtype) == port.dtype
    if not (is_exact or (is_weak and (keeps_kind or is_float(port.dtype)))):
        raise DTypeError(f"{found}, and the model takes {port}", f"Use astype('{port.dtype}').")
    return snp.asarray(value, port.dtype)
