"""`--varying`: which axes of a model's inputs vary, as strings for `shapes`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence

from staged.cli.inputs import Input, by_name
from staged.errors import ArgumentError
from staged.jit.shapes import Declared
from staged.models import Model

#: An input's name may have a "=", and so has a bound.
_NAME_AND_AXES = re.compile(r"(?:(.*(?<!<))=)?(.*)", re.DOTALL)


def read_varying(model: Model, inputs: Sequence[Input], texts: Sequence[str]) -> dict[str, str]:
    """By an input's name, its string. One that has no flag follows the others, as its seed does."""
    splits = (split.groups("") for text in texts if (split := _NAME_AND_AXES.fullmatch(text)))
    given = by_name(model.name, [x.name for x in inputs], ((name, axes) for name, axes in splits))
    required = [x for x in inputs if x.name in model.input_names]
    axes = _named_axes(required, given)
    if axes and len(axes) < len(required):
        with contextlib.suppress(ArgumentError):  # The model does not say what shapes they have.
            given = _followers(model, required, axes) | given
    return {x.name: given[x.name] for x in inputs if x.name in given}


def within_bounds(inputs: Sequence[Input], varying: Mapping[str, str]) -> list[Input]:
    """Cuts inputs that are seeded in their usual shapes, which the user did not choose."""
    bounds, axes = Declared(dict(varying)).bounds, _named_axes(inputs, varying)

    def cut(x: Input) -> Input:
        ends = (bounds.get(axes[x.name].get(axis, "")) for axis in range(x.array.ndim))
        return x._replace(array=x.array[(*map(slice, ends), ...)].copy())

    return [cut(x) if x.name in axes else x for x in inputs]


def _named_axes(inputs: Sequence[Input], varying: Mapping[str, str]) -> dict[str, dict[int, str]]:
    patterns = Declared(dict(varying)).entries
    named = (x for x in inputs if x.name in varying)
    return {x.name: dict(patterns[x.name].names(x.array.shape, x.name)) for x in named}


def _followers(
    model: Model, inputs: Sequence[Input], axes: Mapping[str, Mapping[int, str]]
) -> dict[str, str]:
    """Seeds the inputs at two sets of sizes, to see which axes change with each name."""
    shapes = {x.name: x.array.shape for x in inputs}
    sizes = {size: shapes[name][axis] for name, its in axes.items() for axis, size in its.items()}

    def seeded(values: Mapping[str, int]) -> list[tuple[int, ...]]:
        resized = {
            name: [values[its[at]] if at in its else n for at, n in enumerate(shapes[name])]
            for name, its in axes.items()
        }
        return [array.shape for array in model.example_inputs(resized)]

    marks = {name: at + 2 for at, name in enumerate(sizes)}
    names = {(1, mark, sizes[name]): name for name, mark in marks.items()}
    found = {}
    for x, *probed in zip(inputs, seeded(dict.fromkeys(sizes, 1)), seeded(marks), strict=True):
        if len(probed[0]) == x.array.ndim:
            terms = [names.get(its, "_") for its in zip(*probed, x.array.shape, strict=True)]
            found[x.name] = ",".join(terms)
    return {name: text for name, text in found.items() if text.strip("_,")}
