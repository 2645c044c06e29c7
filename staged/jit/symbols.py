"""Gives symbols to the axes that vary: those that `shapes` names, or that have changed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from staged.errors import ArgumentError, ShapeError
from staged.ir.dtypes import Shape
from staged.ir.sizes import Symbol
from staged.ir.sizes.assumptions import Assumptions
from staged.jit.arguments import Arguments, Static
from staged.jit.shapes import AxisOf, Declared
from staged.pytrees.frozen import Frozen
from staged.runtime.device_array import DeviceArray

#: A bound that is guessed is a power of two: this many times the size or more, and at least this.
_HEADROOM, _LEAST_GUESS = 4, 256
#: How many kinds of call, and how many sizes of each axis, "auto" remembers.
_MOST_KINDS, _MOST_SIZES = 128, 16


@dataclass(frozen=True)
class Wanted:
    """The axes of a call that are to vary. `assumptions.sizes` has the size of each."""

    axes: tuple[AxisOf, ...]
    assumptions: Assumptions

    def shapes(self, arguments: Arguments, assumptions: Assumptions) -> dict[int, Shape]:
        """The shape of each leaf that has such an axis."""
        shapes = {leaf: list(arguments.leaves[leaf].shape) for leaf, _ in self.axes}
        for (leaf, axis), size in zip(self.axes, assumptions.sizes, strict=True):
            shapes[leaf][axis] = size
        return {leaf: tuple(shape) for leaf, shape in shapes.items()}


NONE = Wanted((), Assumptions((), {}))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | DeviceArray)


def named_axes(declared: Declared, arguments: Arguments) -> dict[AxisOf, str]:
    """The axes that `shapes` names. Raises `ShapeError` if their sizes do not fit it."""
    names: dict[AxisOf, str] = {}
    first: dict[str, tuple[int, str]] = {}
    described = zip(arguments.leaves, arguments.patterns(), arguments.names(), strict=True)
    for at, (leaf, pattern, subject) in enumerate(described):
        if pattern is None or isinstance(leaf, Static):
            continue
        if isinstance(leaf, Frozen):
            raise ArgumentError(
                f"`shapes` gives {pattern.text!r} to {subject}, which is frozen",
                "Frozen weights have fixed shapes. Write None for them.",
            )
        for axis, name in pattern.names(shape := getattr(leaf, "shape", ()), subject):
            size, where = shape[axis], f"axis {axis} of the argument {subject}"
            if size > declared.bounds.get(name, size):
                raise ShapeError(
                    f"{where} has the size {size}, past the bound {name}<={declared.bounds[name]}",
                    "Raise the bound in `shapes`, or leave it out so that it grows.",
                )
            if first.setdefault(name, (size, where))[0] != size:
                raise ShapeError(
                    f"{name} is {size} in {where}, and {first[name][0]} in {first[name][1]}",
                    "One name is one size. Give axes that may differ names of their own.",
                )
            names[AxisOf(at, axis)] = name
    return names


class SizeHistory:
    """The sizes with which one function has needed a trace."""

    def __init__(self) -> None:
        self._largest: dict[str, int] = {}
        self._seen: dict[Hashable, dict[AxisOf, tuple[int, ...]]] = {}

    def wanted(self, shapes: str | Declared, arguments: Arguments, remember: bool) -> Wanted:
        """The symbols for this call. Unless it is to `remember`, the call leaves no mark."""
        if isinstance(shapes, Declared):
            names, bounds = named_axes(shapes, arguments), shapes.bounds
            largest = self._largest if remember else dict(self._largest)
        else:
            (names, largest), bounds = self._changed_axes(arguments, remember), {}
        sizes = {name: arguments.leaves[leaf].shape[axis] for (leaf, axis), name in names.items()}
        largest.update({name: max(size, largest.get(name, 0)) for name, size in sizes.items()})
        guesses = {name: _guess(largest[name]) for name in sizes if name not in bounds}
        return _wanted(names, sizes, bounds, guesses)

    def _changed_axes(
        self, arguments: Arguments, remember: bool
    ) -> tuple[dict[AxisOf, str], dict[str, int]]:
        """Names for the axes that have changed, and the largest size under each name.

        Axes that have always been equal share a name.
        """
        arrays = {at: leaf for at, leaf in enumerate(arguments.leaves) if is_array(leaf)}
        kind = arguments.structure, *((at, x.ndim, x.dtype) for at, x in arrays.items())
        earlier = self._seen.get(kind, {})
        seen = {
            AxisOf(at, axis): _extended(earlier.get(AxisOf(at, axis), ()), size)
            for at, leaf in arrays.items()
            for axis, size in enumerate(leaf.shape)
        }
        if remember:
            self._seen = dict([*self._seen.items()][-_MOST_KINDS:]) | {kind: seen}
        changed = {axis: sizes for axis, sizes in seen.items() if len(set(sizes)) > 1}
        names = {sizes: f"n{at}" for at, sizes in enumerate(dict.fromkeys(changed.values()))}
        largest = {name: max(sizes) for sizes, name in names.items()}
        return {axis: names[sizes] for axis, sizes in changed.items()}, largest


def _extended(sizes: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The latest sizes. The least and the largest stand for those that are forgotten."""
    if len(sizes) == _MOST_SIZES:
        sizes = min(sizes[:3]), max(sizes[:3]), *sizes[3:]
    return *sizes, size


def _guess(size: int) -> int:
    return max(1 << (_HEADROOM * size - 1).bit_length(), _LEAST_GUESS)


def _wanted(
    names: Mapping[AxisOf, str],
    sizes: Mapping[str, int],
    bounds: Mapping[str, int],
    guesses: Mapping[str, int],
) -> Wanted:
    """A symbol is at least 1, so an axis that is empty in this call stays fixed."""
    highs = {**bounds, **guesses}
    symbols = {
        name: Symbol(name, 1, highs[name]) for name, n in sizes.items() if n and highs[name] > 1
    }
    axes = {axis: symbols[name].size for axis, name in names.items() if name in symbols}
    values = {symbol: sizes[name] for name, symbol in symbols.items()}
    return Wanted(tuple(axes), Assumptions(tuple(axes.values()), values, (), frozenset(guesses)))
