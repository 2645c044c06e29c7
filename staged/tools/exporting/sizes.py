"""The sizes that an entry point takes as parameters, and which of their values it accepts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from staged.errors import TargetError
from staged.ir.sizes import Symbol, least, most, substituted
from staged.ir.sizes.algebra import Atom, from_terms, terms_of
from staged.jit.coverage import Coverage
from staged.jit.shapes import AxisOf


class Condition(NamedTuple):
    """That `left` equals `right`, or else that it is no smaller."""

    left: int
    right: int
    is_equality: bool

    @staticmethod
    def not_negative(slack: int) -> Condition:
        left = from_terms(term for term in terms_of(slack) if term[1] > 0)
        return Condition(left, left - slack, is_equality=False)

    def __str__(self) -> str:
        return f"{self.left} {'==' if self.is_equality else '>='} {self.right}"


@dataclass(frozen=True)
class SizeParameters:
    """One symbol for each name in `shapes`. An export of fixed shapes has none.

    A trace has symbols of its own, since it may have found that a name is `a + b`, or even.
    """

    symbols: tuple[Symbol, ...] = ()
    #: What must hold besides the symbols' bounds.
    conditions: tuple[Condition, ...] = ()
    #: Each of the trace's symbols, in terms of these.
    traced: Mapping[Symbol, int] = field(default_factory=dict)

    @staticmethod
    def of(
        axes: Mapping[AxisOf, str],
        bounds: Mapping[str, int],
        coverage: Coverage | None,
        leaves: Sequence[Any],
    ) -> SizeParameters:
        """For a trace with this `coverage`, of a call with these `leaves`."""
        coverage = coverage or Coverage({}, ())
        sizes = {
            name: coverage.shapes.get(leaf, leaves[leaf].shape)[axis]
            for (leaf, axis), name in axes.items()
        }
        symbols = {
            name: Symbol(name, max(least(size), 1), min(most(size), bounds[name]))
            for name, size in sizes.items()
        }
        traced = {
            symbol: (symbols[axes[axis]].size - offset) // scale
            for symbol, (axis, scale, offset) in coverage.origins.items()
        }
        pairs = ((symbols[name].size, substituted(size, traced)) for name, size in sizes.items())
        slacks = [
            *(end for x, size in traced.items() for end in (size - x.low, x.high - size)),
            *substituted(coverage.conditions, traced),
        ]
        conditions = (
            *(Condition(left, right, is_equality=True) for left, right in pairs if left != right),
            *(Condition.not_negative(x) for x in dict.fromkeys(slacks) if least(x) < 0),
        )
        return SizeParameters(tuple(symbols.values()), conditions, traced)

    def restated(self, value: Any) -> Any:
        """A size or a type of the trace's, in terms of the parameters."""
        return substituted(value, self.traced)


def check_computable(sizes: Iterable[int]) -> None:
    """Refuses bounds within which any step of computing these sizes might overflow an int64."""
    pending, seen = list(sizes), set[Atom]()
    while pending:
        largest = 0
        for atoms, factor in terms_of(pending.pop()):
            largest += abs(factor) * math.prod(max(-x.low, x.high, 1) for x in atoms)
            pending += [operand for x in atoms if x not in seen for operand in x.operands]
            seen.update(atoms)
        if largest >= 2**63:
            raise TargetError(
                "at the bounds, a size or a count of bytes does not fit 64 bits",
                "Lower the bounds in `shapes`.",
            )
