"""A file's symbolic dimensions, as the `shapes` that `compile` takes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Hashable

from staged.onnx._graph import Graph, Port


def declared_shapes(graph: Graph, static: Collection[str]) -> tuple[str | None, ...]:
    """An entry for the parameters, and one for each input.

    The values of `static` inputs join the signature, so their lengths cannot vary.
    """
    ports = *graph.inputs, *graph.optional_inputs
    every = {size for port in ports for size in port.shape or () if isinstance(size, str)}
    names: dict[Hashable, str] = {}

    def term(port: Port, axis: int, size: int | str) -> str:
        if isinstance(size, int):
            return "_"
        is_unnamed = size == "None" or not any(map(str.isalpha, size))
        # With a past, a mask is longer than the ids whose name exporters may give its length.
        may_differ = axis and "mask" in port.name.lower() and not every <= {*(port.shape or ())}
        key = (port.name, axis) if is_unnamed or may_differ else size
        if key not in names:
            stem = _identifier(f"{port.name}_{axis}" if is_unnamed else size)
            numbered = (f"{stem}_{number}" for number in itertools.count(2))
            taken = {*names.values(), *(every - {size})}
            names[key] = next(x for x in itertools.chain([stem], numbered) if x not in taken)
        return names[key]

    def entry(port: Port) -> str | None:
        if port.name in static or all(isinstance(size, int) for size in port.shape or ()):
            return None
        return ", ".join(term(port, *pair) for pair in enumerate(port.shape or ()))

    return None, *map(entry, ports)


def _identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    return name if name[:1].isalpha() else f"size_{name}"
