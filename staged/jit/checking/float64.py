"""Finds out whether float32 itself is too narrow, for a function that was written in float64."""

from __future__ import annotations

from collections.abc import Sequence

from staged.errors import StagedError
from staged.errors.source import SourceLine
from staged.ir import dtypes
from staged.ir.dtypes import FLOAT64, NDArray
from staged.ir.graph import Graph, Node
from staged.ir.interpreter import Argument, interpret
from staged.jit.checking.reference import estimate, quickened
from staged.jit.checking.samples import Sample
from staged.passes.inline import inline
from staged.precision.measuring import relative_error
from staged.support.deferred import fetched


def has_float64(graph: Graph) -> bool:
    values = *graph.inputs, *(var for node in graph.nodes for var in node.outputs)
    bodies = (body for node in graph.nodes for body in node.subgraphs.values())
    is_wide = any(dtypes.real_part(var.type.dtype) == FLOAT64 for var in values)
    return is_wide or any(map(has_float64, bodies))


def is_cut(sample: Sample) -> bool:
    """Whether it has float64 values that its precision computes in float32."""
    traced = sample.batch.traced
    return traced.widening.given.dtype is not None and has_float64(traced.capture.graph)


def harm_of_cutting(sample: Sample, limit: float) -> StagedError | None:
    """What to tell the user, if a float32 result is beyond `limit` of the float64 one."""
    capture, version = sample.batch.traced.capture, sample.batch.version
    written = sample.batch.at_its_sizes(inline(capture.graph))
    pairs = zip(sample.expected, sample.to_its_end(version.unnarrowed(written)), strict=True)
    errors = [relative_error(*pair) if dtypes.is_inexact(pair[0].dtype) else 0 for pair in pairs]
    if (error := max(errors, default=0)) <= limit:
        return None
    return StagedError(
        f"float32 is too narrow for these float64 values: cutting them to float32 puts "
        f"{capture.results.names()[errors.index(error)]} off by {error:.2g}, above {limit:g}",
        "Any `precision` computes float64 as float32, so widening cannot help. Compile this part "
        "without one, or subtract a large offset from the values first.",
        _most_sensitive_line(written, capture.arrays(capture.graph.inputs, sample.leaves)),
    )


def _most_sensitive_line(graph: Graph, arrays: Sequence[Argument]) -> SourceLine | None:
    """That of the node whose result changes most when its operands alone are cut."""
    if not estimate(graph).is_interpreted:
        return next((node.source for node in graph.nodes if node.subgraphs), None)
    values, changes = dict(zip(graph.inputs, arrays, strict=True)), dict[Node, float]()
    last_use = {var: at for at, node in enumerate(graph.nodes) for var in node.inputs}

    def cut(x: NDArray) -> NDArray:
        return dtypes.cast(x, dtypes.in_32_bits(x.dtype)).astype(x.dtype, copy=False)

    def inspect(node: Node, results: list[NDArray]) -> None:
        found = node.primitive.run([cut(fetched(values[var])) for var in node.inputs], node.params)
        for var in {var for var in node.inputs if last_use[var] == len(changes)}:
            del values[var]
        values.update(zip(node.outputs, results, strict=True))
        changes[node] = max(map(relative_error, found, results))

    interpret(quickened(graph), arrays, inspect)
    return max(changes, key=changes.__getitem__).source if changes else None
