"""The `shapes` option of `compile`: which axes of which arguments vary, and under what names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from staged.errors import ArgumentError, ShapeError
from staged.pytrees import trees

AUTO = "auto"
#: What users pass.
Shapes: TypeAlias = str | Sequence[Any] | Mapping[str, Any] | None

_TERM = re.compile(r"(?P<name>[^\W\d]\w*)(?:\s*<=\s*(?P<bound>[0-9]{1,18}))?|\.\.\.")
_GRAMMAR = 'Each term is a name, name<=bound, _ for a fixed size, or ..., as in "batch<=32, _".'


class AxisOf(NamedTuple):
    """An axis of one of a call's leaves."""

    leaf: int
    axis: int


@dataclass(frozen=True)
class Pattern:
    """One string of `shapes`. A term is a name, "_" or "..."."""

    text: str
    terms: tuple[str, ...]

    def names(self, shape: Sequence[int], subject: str) -> Iterator[tuple[int, str]]:
        """Each named axis of an argument of this shape, with its name."""
        terms, spare = list(self.terms), len(shape) - len(self.terms)
        if "..." in terms and spare >= -1:
            terms[terms.index("...") : terms.index("...") + 1] = ["_"] * (spare + 1)
        elif spare:
            raise ShapeError(
                f"the argument {subject} has the shape {tuple(shape)}, "
                f"and `shapes` gives it {self.text!r}",
                "Write one term for each axis.",
            )
        return ((axis, term) for axis, term in enumerate(terms) if term != "_")


class Declared:
    """An explicit `shapes`: for each parameter's position or name, a pytree of patterns."""

    def __init__(self, shapes: Any) -> None:
        if not isinstance(shapes, tuple | list | dict):
            raise ArgumentError(
                f"shapes={shapes!r} is invalid",
                'Give "auto", a tuple with an entry for each argument, or a dict by their names.',
            )
        self.bounds: dict[str, int] = {}
        self._names: set[str] = set()
        given = shapes.items() if isinstance(shapes, dict) else enumerate(shapes)
        self.entries: dict[Any, Any] = {
            key: trees.map_leaves(self._parsed, entry) for key, entry in given
        }

    @property
    def is_bounded(self) -> bool:
        """Whether every name has a bound."""
        return self._names - {"_", "..."} <= self.bounds.keys()

    def _parsed(self, text: Any) -> Pattern:
        if not isinstance(text, str):
            raise ArgumentError(f"`shapes` holds {text!r}, which is no string or None", _GRAMMAR)
        terms = []
        for term in text.split(",") if text.strip() else ():
            found = _TERM.fullmatch(term.strip())
            if not found or (found["name"] == "_" and found["bound"]):
                raise ArgumentError(f"the term {term.strip()!r} in {text!r} is invalid", _GRAMMAR)
            terms.append(found["name"] or "...")
            if found["bound"]:
                self._bound(found["name"], int(found["bound"]))
        if terms.count("...") > 1:
            raise ArgumentError(f"{text!r} has ... twice", _GRAMMAR)
        self._names.update(terms)
        return Pattern(text, tuple(terms))

    def _bound(self, name: str, bound: int) -> None:
        if bound < 1:
            raise ArgumentError(f"the bound of {name} is {bound}", "A bound is at least 1.")
        if self.bounds.setdefault(name, bound) != bound:
            raise ArgumentError(
                f"{name} has the bounds {self.bounds[name]} and {bound}",
                "One name is one size. Give its bound once.",
            )


def patterns_of_leaves(entry: Any, structure: Any, subject: str) -> list[Pattern | None]:
    """The pattern for each leaf of an argument, of which `entry` is a prefix."""
    patterns, prefix = trees.flatten(entry, none_is_leaf=True)
    try:
        parts = trees.flatten_up_to(prefix, structure.unflatten(range(structure.num_leaves)))
    except ValueError:
        raise ArgumentError(
            f"the entry of `shapes` for {subject} has the structure {prefix}, "
            f"and the argument has {structure}",
            "An entry is None, a string, or containers of those that match the argument's.",
        ) from None
    return [x for x, part in zip(patterns, parts, strict=True) for _ in trees.flatten(part)[0]]
