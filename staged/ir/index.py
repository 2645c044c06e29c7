"""A small algebra of bounded integers, for array coordinates and addresses.

An `Index` is a constant plus multiples of atoms. Every atom knows its range, so that the
divisions and clamps that views introduce disappear wherever the ranges allow. Constants, factors
and ranges may be sizes that vary.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from staged.ir.sizes import (
    common_factor,
    is_below,
    is_within,
    key_of,
    least,
    maximum,
    minimum,
    most,
    moves,
    varies,
)


class _Term:
    """An index or an atom. Its canonical spelling, `key`, compares and orders it in every run."""

    __slots__ = ("axes", "high", "key", "low")
    key: str
    low: int
    high: int
    axes: frozenset[Axis]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Term) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Axis(_Term):
    """A variable that runs from 0 to `size - 1`."""

    __slots__ = ("name", "size")

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.key, self.low, self.high = f"{name}<{key_of(size)}", 0, size - 1
        self.axes = frozenset({self})

    @property
    def index(self) -> Index:
        return _single(self) if self.moves else ZERO

    @property
    def moves(self) -> bool:
        return moves(self.size)

    def __repr__(self) -> str:
        return self.name


class Quotient(_Term):
    """`inner // divisor`, where `inner` is never negative."""

    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Index, divisor: int) -> None:
        self.inner, self.divisor, self.axes = inner, divisor, inner.axes
        self.key = f"({inner.key})/{key_of(divisor)}"
        self.low, self.high = inner.low // divisor, inner.high // divisor

    def applied_to(self, inner: Index) -> Index:
        return inner // self.divisor

    def __repr__(self) -> str:
        return f"({self.inner.grouped()}//{_grouped(self.divisor)})"


class Remainder(_Term):
    """`inner % divisor`, where `inner` is never negative."""

    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Index, divisor: int) -> None:
        self.inner, self.divisor, self.axes = inner, divisor, inner.axes
        self.key, self.low, self.high = f"({inner.key})%{key_of(divisor)}", 0, divisor - 1

    def applied_to(self, inner: Index) -> Index:
        return inner % self.divisor

    def __repr__(self) -> str:
        return f"({self.inner.grouped()}%{_grouped(self.divisor)})"


class Clamp(_Term):
    """`inner`, held between `low` and `high`."""

    __slots__ = ("inner",)

    def __init__(self, inner: Index, low: int, high: int) -> None:
        self.inner, self.axes, self.low, self.high = inner, inner.axes, low, high
        self.key = f"({inner.key})[{key_of(low)},{key_of(high)}]"

    def applied_to(self, inner: Index) -> Index:
        return inner.clamp(self.low, self.high)

    def __repr__(self) -> str:
        return f"clamp({self.inner}, {self.low}, {self.high})"


Atom: TypeAlias = Axis | Quotient | Remainder | Clamp


class Index(_Term):
    """A constant plus integer multiples of atoms, whose value lies from `low` to `high`."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Iterable[tuple[Atom, int]] = (), constant: int = 0) -> None:
        self.terms = tuple(sorted((term for term in terms if term[1]), key=lambda t: t[0].key))
        self.constant = self.low = self.high = constant
        self.axes = frozenset()
        for atom, factor in self.terms:
            low, high = factor * atom.low, factor * atom.high
            if least(factor) < 0:
                is_negative = most(factor) <= 0
                low, high = (high, low) if is_negative else (minimum(low, high), maximum(low, high))
            self.low, self.high = self.low + low, self.high + high
            self.axes |= atom.axes
        parts = [f"{key_of(factor)}*{atom.key}" for atom, factor in self.terms]
        self.key = "+".join([*parts, key_of(constant)])

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other) if other else self
        return weighted_sum([(self, 1), (other, 1)])

    __radd__ = __add__

    def __mul__(self, scale: int) -> Index:
        if scale == 1:
            return self
        return Index([(atom, factor * scale) for atom, factor in self.terms], self.constant * scale)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._separate(divisor)
        if is_below(rest.high, divisor):
            return whole
        if coarser := rest._coarsen(divisor):
            step, steps, _ = coarser
            return whole + steps // (divisor // step)
        match rest.terms:
            case ((Quotient() as first, 1),):
                inner = first.inner + rest.constant * first.divisor
                return whole + inner // (first.divisor * divisor)
            case ((Remainder() as first, 1),) if not rest.constant and not first.divisor % divisor:
                return whole + first.inner // divisor % (first.divisor // divisor)
        return whole + _single(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._separate(divisor)
        if is_below(rest.high, divisor):
            return rest
        if coarser := rest._coarsen(divisor):
            step, steps, within = coarser
            return steps % (divisor // step) * step + within
        match rest.terms:
            case ((Remainder() as first, 1),) if not first.divisor % divisor:
                return (first.inner + rest.constant) % divisor
        return _single(Remainder(rest, divisor))

    def clamp(self, low: int, high: int) -> Index:
        if is_within(low, self.low) and is_within(self.high, high):
            return self
        if is_within(self.high, low) or is_within(high, self.low):
            return Index((), low if is_within(self.high, low) else high)
        if is_within(low, self.low) and is_within(self.low, high):
            low = self.low
        if is_within(self.high, high) and is_within(low, self.high):
            high = self.high
        return Index((), low) if low == high else _single(Clamp(self, low, high))

    def is_inside(self, size: int) -> bool:
        """Whether it is always from 0 to `size - 1`."""
        return least(self.low) >= 0 and is_below(self.high, size)

    def is_outside(self, size: int) -> bool:
        """Whether it is never from 0 to `size - 1`."""
        return most(self.high) < 0 or is_within(size, self.low)

    def stride(self, axis: Axis) -> int | None:
        """The change for one step along `axis`, or None where that is not constant."""
        stride = 0
        for atom, factor in self.terms:
            if atom == axis:
                stride = factor
            elif axis in atom.axes:
                return None
        return stride

    def is_multiple_of(self, step: int) -> bool:
        return not self.constant % step and not any(factor % step for _, factor in self.terms)

    def runs_through(self, outer: Axis, inner: Axis) -> bool:
        """Whether the two axes appear only as `outer * inner.size + inner`."""
        factors = dict(self.terms)
        return factors.get(outer, 0) == factors.get(inner, 0) * inner.size and all(
            isinstance(atom, Axis) or atom.inner.runs_through(outer, inner) for atom in factors
        )

    def substitute(self, values: Mapping[Axis, Index]) -> Index:
        if self.axes.isdisjoint(values):
            return self
        parts = []
        for atom, factor in self.terms:
            if isinstance(atom, Axis):
                parts.append((values.get(atom, atom.index), factor))
            else:
                parts.append((atom.applied_to(atom.inner.substitute(values)), factor))
        return weighted_sum(parts, self.constant)

    @property
    def sizes(self) -> tuple[Any, ...]:
        """All the numbers in it, in nested tuples."""
        inner = [
            (a.high, getattr(a, "divisor", a.low), getattr(a, "inner", 0)) for a, _ in self.terms
        ]
        return self.constant, *(factor for _, factor in self.terms), *inner

    def with_sizes(self, replace: Callable[[int], int]) -> Index:
        parts = []
        for atom, factor in self.terms:
            if isinstance(atom, Axis):
                part = Axis(atom.name, replace(atom.size)).index
            elif isinstance(atom, Clamp):
                part = atom.inner.with_sizes(replace).clamp(replace(atom.low), replace(atom.high))
            else:
                inner, divisor = atom.inner.with_sizes(replace), maximum(replace(atom.divisor), 1)
                part = inner // divisor if isinstance(atom, Quotient) else inner % divisor
            parts.append((part, replace(factor)))
        return weighted_sum(parts, replace(self.constant))

    def evaluate(self, positions: Mapping[Axis, Any]) -> Any:
        """The index's value where its axes are at `positions`, which may be arrays."""
        total = self.constant
        for atom, factor in self.terms:
            if isinstance(atom, Axis):
                value = positions[atom]
            elif isinstance(atom, Clamp):
                value = np.clip(atom.inner.evaluate(positions), atom.low, atom.high)
            else:
                value = atom.applied_to(atom.inner.evaluate(positions))
            total = total + value * factor
        return total

    def _separate(self, divisor: int) -> tuple[Index, Index]:
        """Splits into `whole * divisor + rest`, with the least value of `rest` in [0, divisor)."""
        rest = Index([term for term in self.terms if term[1] % divisor], self.constant)
        carried = rest.low // divisor
        whole = [(atom, factor // divisor) for atom, factor in self.terms if not factor % divisor]
        return Index(whole, carried), rest - carried * divisor

    def _coarsen(self, divisor: int) -> tuple[int, Index, Index] | None:
        """Splits into `steps * step + within`, for a factor of `divisor` that `within` is below."""
        shared = dict.fromkeys(common_factor(factor, divisor) for _, factor in self.terms)
        for step in sorted(shared, key=most, reverse=True):
            if moves(step) and step != divisor:
                steps, within = self._separate(step)
                if is_below(within.high, step):
                    return step, steps, within
        return None

    def grouped(self) -> str:
        alone = len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant
        return repr(self) if alone else f"({self})"

    def __repr__(self) -> str:
        ordered = sorted(self.terms, key=lambda term: -most(abs(term[1])))
        parts = [
            repr(atom) if factor == 1 else f"{_grouped(factor)}*{atom}" for atom, factor in ordered
        ]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


ZERO = Index()
Coords: TypeAlias = tuple[Index, ...]


def _grouped(size: int) -> str:
    return f"({size})" if varies(size) and not str(size).isidentifier() else str(size)


def _single(atom: Atom) -> Index:
    return Index([(atom, 1)])


def weighted_sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """The sum of `index * weight`, with `x // d * d + x % d` put back together as `x`."""
    factors: dict[Atom, int] = {}
    pending = list(parts)
    while pending:
        for index, weight in pending:
            constant += index.constant * weight
            for atom, factor in index.terms:
                factors[atom] = factors.get(atom, 0) + factor * weight
        pending = _recombination(factors)
    return Index(factors.items(), constant)


def _recombination(factors: dict[Atom, int]) -> list[tuple[Index, int]]:
    """What to add so that one remainder and its quotient cancel, or nothing."""
    if len(factors) < 2:
        return []
    for atom, factor in factors.items():
        if factor and isinstance(atom, Remainder):
            quotient, scale = atom.inner // atom.divisor, factor * atom.divisor
            if all(factors.get(part) == weight * scale for part, weight in quotient.terms):
                return [(_single(atom), -factor), (quotient, -scale), (atom.inner, factor)]
    return []


def ravel(coords: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major position of `coords`."""
    return weighted_sum((index, math.prod(shape[at + 1 :])) for at, index in enumerate(coords))


def unravel(position: Index, shape: Sequence[int]) -> Coords:
    """The coordinates of a row-major `position`, which must lie inside `shape`."""
    coords = []
    leading = True  # The first axis that moves needs no remainder.
    for at, size in enumerate(shape):
        steps = position // math.prod(shape[at + 1 :])
        coords.append(ZERO if size == 1 else steps if leading else steps % size)
        leading &= size == 1
    return tuple(coords)


def axes_of(coords: Iterable[Index]) -> frozenset[Axis]:
    return frozenset().union(*(index.axes for index in coords))


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)
