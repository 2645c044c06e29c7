"""What a compiled function has learnt from the guard, and what it tells the user."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from staged.errors import ArgumentError, PrecisionWarning, RangeError
from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.graph import Graph
from staged.locks import freed_by_fork
from staged.ops.guard import Alarm, range_of
from staged.precision.guard import Watched
from staged.precision.policy import Policy, widened
from staged.precision.rule import Decided, decide
from staged.source import SourceLine, user_depth

_ACTIONS = ("widen", "raise", "ignore")
_MOST_LISTED = 5


class Offence(NamedTuple):
    site: str
    source: SourceLine | None
    dtype: DType
    magnitude: float

    def __str__(self) -> str:
        low, name = range_of(self.dtype).low, dtypes.name(self.dtype)
        if self.magnitude < low:
            return (
                f"{self.site} underflows {name}: a row's largest magnitude is "
                f"{self.magnitude:.3g}, below the smallest normal value {low:.3g}"
            )
        largest = "65504" if self.dtype == dtypes.FLOAT16 else "3.39e+38"
        return (
            f"{self.site} overflows {name}: a value has the magnitude {self.magnitude:.3g}, "
            f"above the largest value {largest}"
        )


def offences(alarms: Sequence[Alarm], watches: Mapping[str, Watched]) -> list[Offence]:
    """One for each site, in the order of the program."""
    magnitudes = dict(alarms)
    found: dict[str, Offence] = {}
    for peaks, watched in watches.items():
        for node in watched.sites if peaks in magnitudes else ():
            assert node.scope.decision is not None
            site = node.scope.decision.site
            found.setdefault(site, Offence(site, node.source, watched.dtype, magnitudes[peaks]))
    return list(found.values())


def range_error(found: Sequence[Offence]) -> RangeError:
    first, *others = found
    error = RangeError(
        str(first),
        "on_overflow='widen' runs it in float32 from then on. To settle that in advance, "
        "use staged.full_precision, or pass the function's .policy as its precision.",
        first.source,
    )
    if first.magnitude < 1:
        error._hints.append("If the row is one of weights, staged.freeze has it scaled instead.")
    error._hints += [f"Also at {other.source}: {other}" for other in others[:_MOST_LISTED]]
    if len(others) > _MOST_LISTED:
        error._hints.append(f"And at {len(others) - _MOST_LISTED} more sites.")
    return error


def check_action(on_overflow: object) -> None:
    if not isinstance(on_overflow, str) or on_overflow not in _ACTIONS:
        raise ArgumentError(
            f"unknown on_overflow {on_overflow!r}",
            f"The choices are {', '.join(map(repr, _ACTIONS))}.",
        )


@dataclass(frozen=True, repr=False)
class Precision:
    """How a function is to be narrowed at one moment."""

    given: Policy
    on_overflow: str
    #: Sites to keep wide, each with its graph's number of contractions: a static argument may
    #: change what a site's name means.
    learnt: tuple[tuple[int, str], ...] = ()

    def wide_sites(self, site_count: int) -> list[str]:
        return [site for count, site in self.learnt if count == site_count]

    def decide(self, graph: Graph) -> Decided:
        decided = decide(graph, self.given)
        if not (learnt := self.wide_sites(decided.site_count)):
            return decided
        present = {site.name for site in decided.sites}
        sites = [site for site in learnt if site in present]
        return decide(graph, widened(self.given, sites, decided.site_count))

    def __repr__(self) -> str:
        options = f"{self.given._options()}, on_overflow={self.on_overflow}"
        return f"{options}, widened {sorted(self.learnt)}" if self.learnt else options


class Widening:
    """Shared by all the signatures of one function."""

    def __init__(self, policy: Policy, on_overflow: str, warns: bool = True) -> None:
        self.given = self.current = policy
        self.on_overflow, self._warns = on_overflow, warns
        self.precision = Precision(policy, on_overflow)
        self._lock = freed_by_fork(threading.Lock())

    def afresh(self) -> Widening:
        return Widening(self.given, self.on_overflow, self._warns)

    def decide(self, graph: Graph) -> Decided:
        return self.precision.decide(graph)

    def learn(self, found: Sequence[Offence], site_count: int) -> list[Offence]:
        """Returns those that are news."""
        with self._lock:
            known = self.precision.wide_sites(site_count)
            news = [offence for offence in found if offence.site not in known]
            learnt = *self.precision.learnt, *((site_count, offence.site) for offence in news)
            self.precision = replace(self.precision, learnt=learnt)
            self.current = widened(self.given, self.precision.wide_sites(site_count), site_count)
        return news

    def warn(self, news: Sequence[Offence]) -> None:
        if news and self._warns:
            warnings.warn(str(range_error(news)), PrecisionWarning, stacklevel=user_depth())
