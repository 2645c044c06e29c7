"""A small algebra of bounded integers, for array coordinates and addresses.

An `Index` is a constant plus multiples of atoms. Every atom knows its range, so that the
divisions and clamps that views introduce disappear wherever the ranges allow.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np


class _Term:
    """Compared by a canonical spelling, which also orders terms the same way in every run."""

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
        self.key, self.low, self.high = f"{name}<{size}", 0, size - 1
        self.axes = frozenset({self})

    @property
    def index(self) -> Index:
        return _single(self) if self.size > 1 else ZERO

    def __repr__(self) -> str:
        return self.name


class Quotient(_Term):
    """`inner // divisor`, where `inner` is never negative."""

    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Index, divisor: int) -> None:
        self.inner, self.divisor, self.axes = inner, divisor, inner.axes
        self.key = f"({inner.key})/{divisor}"
        self.low, self.high = inner.low // divisor, inner.high // divisor

    def applied_to(self, inner: Index) -> Index:
        return inner // self.divisor

    def __repr__(self) -> str:
        return f"({self.inner.grouped()}//{self.divisor})"


class Remainder(_Term):
    """`inner % divisor`, where `inner` is never negative."""

    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Index, divisor: int) -> None:
        self.inner, self.divisor, self.axes = inner, divisor, inner.axes
        self.key, self.low, self.high = f"({inner.key})%{divisor}", 0, divisor - 1

    def applied_to(self, inner: Index) -> Index:
        return inner % self.divisor

    def __repr__(self) -> str:
        return f"({self.inner.grouped()}%{self.divisor})"


class Clamp(_Term):
    """`inner`, held between `low` and `high`."""

    __slots__ = ("inner",)

    def __init__(self, inner: Index, low: int, high: int) -> None:
        self.inner, self.axes, self.low, self.high = inner, inner.axes, low, high
        self.key = f"({inner.key})[{low},{high}]"

    def applied_to(self, inner: Index) -> Index:
        return inner.clamp(self.low, self.high)

    def __repr__(self) -> str:
        return f"clamp({self.inner}, {self.low}, {self.high})"


Atom: TypeAlias = Axis | Quotient | Remainder | Clamp


class Index(_Term):
    __slots__ = ("constant", "terms")

    def __init__(self, terms: Iterable[tuple[Atom, int]] = (), constant: int = 0) -> None:
        self.terms = tuple(sorted((term for term in terms if term[1]), key=lambda t: t[0].key))
        self.constant = self.low = self.high = constant
        self.axes = frozenset()
        for atom, factor in self.terms:
            self.low += factor * (atom.low if factor > 0 else atom.high)
            self.high += factor * (atom.high if factor > 0 else atom.low)
            self.axes |= atom.axes
        self.key = "".join([f"{factor}*{atom.key}+" for atom, factor in self.terms]) + str(constant)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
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
        if rest.high < divisor:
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
        if rest.high < divisor:
            return rest
        if coarser := rest._coarsen(divisor):
            step, steps, within = coarser
            return steps % (divisor // step) * step + within
        match rest.terms:
            case ((Remainder() as first, 1),) if not first.divisor % divisor:
                return (first.inner + rest.constant) % divisor
        return _single(Remainder(rest, divisor))

    def clamp(self, low: int, high: int) -> Index:
        if low <= self.low and self.high <= high:
            return self
        low, high = (min(max(end, low), high) for end in (self.low, self.high))
        return Index((), low) if low == high else _single(Clamp(self, low, high))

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

    def evaluate(self, positions: Mapping[Axis, Any]) -> Any:
        """Its value where the axes have these, which may be arrays."""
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
        for step in sorted({math.gcd(factor, divisor) for _, factor in self.terms}, reverse=True):
            if step > 1:
                steps, within = self._separate(step)
                if within.high < step:
                    return step, steps, within
        return None

    def grouped(self) -> str:
        alone = len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant
        return repr(self) if alone else f"({self})"

    def __repr__(self) -> str:
        ordered = sorted(self.terms, key=lambda term: -abs(term[1]))
        parts = [repr(atom) if factor == 1 else f"{factor}*{atom}" for atom, factor in ordered]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


ZERO = Index()
Coords: TypeAlias = tuple[Index, ...]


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


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)
