"""`find_nan`: interprets a function, and follows each NaN or infinity from its source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staged.errors.source import SourceLine
from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph, Node, Var
from staged.ir.interpreter import Argument, interpret
from staged.ir.primitive import Kind
from staged.ir.tensor_type import TensorType
from staged.jit.function import arguments_for, as_compiled, tracing
from staged.precision.narrowing import Narrowing, Unnarrowed
from staged.support.deferred import fetched


@dataclass(frozen=True)
class Finding:
    """Where a NaN or an infinity first appears. It prints as a sentence, with the line's text."""

    #: "NaN" or "infinity".
    kind: str
    #: The operation that made it, such as "log", or "argument" if it was passed in.
    operation: str
    #: The file's name and the line's number, as in "model.py:12", and that line's text.
    source: str
    code: str
    _cause: str

    def __str__(self) -> str:
        return (
            f"{self._cause}\n  at {self.source}  {self.code}".rstrip()
            if self.source
            else self._cause
        )


class _Found(Exception):
    """Ends the run."""


class _Suspect(NamedTuple):
    """A finding that counts only if it leaves its line, as one that a `where` hides does not."""

    finding: Finding
    line: SourceLine | None


def _worst(arrays: Sequence[NDArray]) -> int:
    """2 for a NaN, 1 for an infinity, and otherwise 0."""
    bad = [x for x in arrays if dtypes.is_inexact(x.dtype) and not np.isfinite(x).all()]
    return max((1 + bool(np.isnan(x).any()) for x in bad), default=0)


def _made(node: Node, operands: list[NDArray], results: list[NDArray]) -> Finding | None:
    """What a node makes of its own. An infinity that is written or passed in is meant."""
    if node.primitive.kind in (Kind.CONSTANT, Kind.VIEW) or not (level := _worst(results)):
        return None
    (result, *_), shown = results, ", ".join(str(TensorType(x.shape, x.dtype)) for x in operands)
    if node.primitive.kind is Kind.ELEMENTWISE:
        operands = [np.broadcast_to(x, result.shape) for x in operands]
        is_new = (np.isnan(result) & ~np.any([np.isnan(x) for x in operands], 0)) | (
            np.isinf(result) & np.all([np.isfinite(x) for x in operands], 0)
        )
        if not is_new.any():
            return None
        place = np.unravel_index(is_new.argmax(), result.shape)
        level, shown = _worst([result[place]]), ", ".join(str(x[place]) for x in operands)
    elif level <= _worst(operands):
        return None
    kind, name, line = ("infinity", "NaN")[level - 1], node.primitive.name, node.source
    return Finding(
        kind, name, str(line or ""), line.text if line else "", f"{name}({shown}) gives {kind}"
    )


def _run(graph: Graph, arguments: Sequence[Argument]) -> list[NDArray]:
    suspects: dict[Var, _Suspect] = {}

    def watched(node: Node, operands: list[NDArray]) -> list[NDArray]:
        inherited = [suspects[var] for var in node.inputs if var in suspects]
        for suspect in inherited:
            if suspect.line != node.source or node.subgraphs:
                raise _Found(suspect.finding)
        if node.subgraphs:
            return list(node.primitive.evaluate(*operands, **node.params, run=_run))
        results = node.primitive.run(operands, node.params)
        if finding := _made(node, operands, results):
            inherited.append(_Suspect(finding, node.source))
        for suspect in inherited[:1]:
            suspects.update(
                (var, suspect) for var, x in zip(node.outputs, results, strict=True) if _worst([x])
            )
        return results

    results = interpret(graph, arguments, run=watched)
    for var in graph.outputs:
        if var in suspects:
            raise _Found(suspects[var].finding)
    return results


def find_nan(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Finding | None:
    """The first line of `fn` that makes a NaN or an infinity for these arguments, or None.

    It runs on NumPy, through loops and derivatives. A value that never leaves its line does not
    count, as in `where(x > 0, log(x), 0)`, nor does an infinity that is written out, as in a mask.
    If no line is at fault, and the result has a NaN that came from an argument, it names that
    argument.
    """
    function = as_compiled(fn)
    traced = tracing(function, arguments := arguments_for(function, args, kwargs)).at_fixed_sizes()
    capture, widening = traced.capture, traced.widening
    # Under the guard, a site that would overflow is widened.
    narrowing = Narrowing() if widening.on_overflow == "ignore" else Unnarrowed()
    graph = narrowing.graph(
        widening.precision.decide(capture.graph, capture.frozen).graph, capture.frozen
    )
    arrays = capture.arrays(graph.inputs, arguments.leaves)
    try:
        results = _run(graph, arrays)
    except _Found as found:
        finding: Finding = found.args[0]
        return finding
    for var, x in zip(graph.inputs, arrays, strict=True) if _worst(results) == 2 else ():
        if _worst([fetched(x)]) == 2:
            subject = (
                f"the argument {var.name}" if var.name else f"a {var.type} that it closes over"
            )
            return Finding("NaN", "argument", "", "", f"{subject} holds NaN")
    return None
