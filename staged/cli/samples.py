"""Several sets of a model's inputs, from `--input`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from staged.cli.inputs import Given, Input, arrays_in, as_inputs, by_name
from staged.errors import ArgumentError
from staged.frontend.model import Declaration
from staged.models import Model


def read_samples(
    model: Model, declared: Declaration, files: Sequence[str], shapes: Sequence[str]
) -> list[list[Input]]:
    """A file that gives an input again starts a new sample. One may also hold a stack of them."""
    groups: list[list[Given]] = [[]]
    for text in files:
        given = list(arrays_in(text, declared.inputs))
        names = [name for name, _ in (*groups[-1], *given)]
        free = set(declared.required) - {*names}
        named = list(filter(None, names))
        if groups[-1] and (len(named) > len({*named}) or names.count("") > len(free)):
            groups.append([])
        groups[-1] += given
    parts = (part for group in groups for part in _unstacked(model, declared, group))
    return [as_inputs(model, declared, part, shapes) for part in parts]


def _unstacked(model: Model, declared: Declaration, group: list[Given]) -> Iterator[list[Given]]:
    """Splits arrays that have an extra first axis, or several batches of a size that is fixed."""
    read = by_name(model.name, declared.inputs, group)
    for pick in _picks(model, declared, {name: x.shape for name, (x, _) in read.items()}):
        yield [(name, (x[pick], path)) for name, (x, path) in read.items()]


def _picks(model: Model, declared: Declaration, shapes: dict[str, tuple[int, ...]]) -> list[Any]:
    """An index for each sample. Arrays that fit no stack are one, and are refused later."""
    counts = {shape[0] if shape else 0 for shape in shapes.values()}
    name = next((name for name in declared.required if name in shapes), None)
    if name is None or len(counts) > 1 or not (count := counts.pop()):
        return [...]
    try:
        usual = model.example_inputs()[declared.required.index(name)].shape
    except ArgumentError:  # The model does not say what shapes it takes.
        return [...]
    if len(shapes[name]) == len(usual) + 1:
        return [(at, ...) for at in range(count)]
    axes = dict(zip(declared.inputs, (model.shapes or ())[1:], strict=False)).get(name) or "_"
    if axes.split(",")[0] == "_" and usual and usual[0] and not count % usual[0]:
        return [slice(at, at + usual[0]) for at in range(0, count, usual[0])]
    return [...]
