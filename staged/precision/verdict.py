"""A report's verdict: the worst that was found, and what to do about it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from staged.errors import StagedError, details
from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.graph import Node
from staged.precision.measuring import relative_error
from staged.support.tables import first_few

_MOST_NAMED = 3


class Verdict(NamedTuple):
    """How a report opens."""

    is_good: bool
    headline: str
    advice: str
    #: The sites that must be widened for their rounding, each with the error that it alone gives.
    shares: Mapping[str, float]


@dataclass
class Evidence:
    """What a report has found out about one call, against the error `limit`."""

    limit: float
    #: The sites that the guard would widen.
    outside: Sequence[str]
    open_loop: Node | None
    is_quantised: bool
    #: Whether its loops end in float32, and whether they do when narrowed.
    ends: tuple[bool, bool] = True, True
    #: The largest error in the finite part of a float result, and that result's name.
    worst: tuple[float, str] = 0.0, ""
    #: What is wrong with cutting float64 to float32, if anything is.
    cut: StagedError | None = None
    shares: Mapping[str, float] = field(default_factory=dict)
    _not_finite: str = ""

    def add(self, name: str, actual: NDArray, expected: NDArray) -> float:
        """Takes note of one result. Returns its error, which is finite only if the result is."""
        error = relative_error(actual, expected)
        if not dtypes.is_inexact(actual.dtype):
            return error
        self.worst = max(self.worst, (error, name))
        if not (count := np.count_nonzero(~np.isfinite(actual))):
            return error
        what = "NaN" if np.isnan(actual).any() else "infinity"
        cause = "which float32 does not" if np.isfinite(expected).all() else "as in float32"
        found = f"{name} holds {what}: {count:,} of {actual.size:,} values are not finite, {cause}."
        self._not_finite = self._not_finite or found
        return error if math.isinf(error) else math.nan

    def verdict(self) -> Verdict:
        headline, advice = self._trouble() or ("", "")
        if headline:
            return Verdict(False, headline, advice, self.shares)
        headline = f"Good. The largest error is {self.worst[0]:.2g}, within {self.limit:g}"
        if self.outside:
            headline += f", once the guard has widened {first_few(self.outside, _MOST_NAMED)}"
            advice = "To spare a call the warning and the compiling, pass this policy:"
        else:
            advice = "For a smaller error, pass a tolerance to compile. This precision will do:"
        return Verdict(True, f"{headline}.", advice, {})

    def _widening(self) -> str:
        sites = first_few(list(self.shares), _MOST_NAMED)
        return f"Widen {sites}" if self.is_quantised else f"Keep {sites} in float32"

    def _trouble(self) -> tuple[str, str] | None:
        remedy = (
            f"{self._widening()} with this policy, or pass a tolerance to compile:"
            if self.shares
            else "No narrowed site is the cause. Look at the function itself, and at these inputs."
        )
        loop = f"The loop at {self.open_loop.source}" if self.open_loop else ""
        if self._not_finite:
            return self._not_finite, remedy
        if not self.ends[0]:
            return f"{loop} does not end in float32.", "Give it a limit on its trips."
        if not self.ends[1]:
            return f"{loop} ends in float32, but not when it is narrowed.", remedy
        if self.cut:
            where = details(self.cut)
            place = f", at {where.source.with_text()}" if where.source else "."
            return f"{self.cut.args[0]}{place}", " ".join(where.hints)
        error, name = self.worst
        if error > self.limit and not self.shares:
            headline = f"On the edge. {name} has the error {error:.2g}, above {self.limit:g}."
            return headline, "Generated code rounds a little differently, and is just within it."
        if error > self.limit:
            return f"Too rough. {name} has the error {error:.2g}, above {self.limit:g}.", remedy
        return None
