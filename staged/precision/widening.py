"""What a compiled function has learnt from alarms and checks, and what it tells the user."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from staged.errors import PrecisionWarning, RangeError, StagedError, details
from staged.errors.source import SourceLine, user_depth
from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.graph import Graph, Var
from staged.ir.primitive import Kind
from staged.ops.guard import Alarm, range_of
from staged.precision.guard import GuardedNarrowing, Watched
from staged.precision.narrowing import Narrowing
from staged.precision.policy import Policy, policy_fields, quantises, with_sites
from staged.precision.rule import Decided, decide
from staged.support.locks import freed_by_fork

_MOST_LISTED = 5


class Offence(NamedTuple):
    """A site at which a value did not fit its narrow dtype."""

    site: str
    source: SourceLine | None
    dtype: DType
    magnitude: float
    #: Whether scaling its rows would mend it, so that it could stay narrow.
    is_scalable: bool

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


def range_error(found: Sequence[Offence]) -> RangeError:
    first, *others = found
    error = RangeError(
        str(first),
        "on_overflow='widen' runs it in float32 from then on. To settle that in advance, "
        "use staged.full_precision, or pass the function's .policy as its precision.",
        first.source,
    )
    if first.magnitude < 1:
        details(error).hints.append(
            "If the row is one of weights, staged.freeze has it scaled instead."
        )
    details(error).hints += [f"Also at {other.source}: {other}" for other in others[:_MOST_LISTED]]
    if len(others) > _MOST_LISTED:
        details(error).hints.append(f"And at {len(others) - _MOST_LISTED} more sites.")
    return error


class NarrowedGraph(NamedTuple):
    """A graph with its conversions and watches, and what traces an alarm back to its sites."""

    graph: Graph
    decided: Decided
    #: By name, in the order of the program.
    watches: Mapping[str, Watched]

    def offences(self, alarms: Sequence[Alarm]) -> list[Offence]:
        """One for each site, in the order of the program."""
        magnitudes = dict(alarms)
        found: dict[str, Offence] = {}
        for name, watched in self.watches.items():
            for node in watched.sites if name in magnitudes else ():
                assert node.scope.decision is not None
                site, magnitude = node.scope.decision.site, magnitudes[name]
                is_scalable = (
                    magnitude < 1
                    and node.primitive.kind is Kind.CONTRACTION
                    and not node.scope.decision.watches_result
                )
                if site not in found or found[site].is_scalable > is_scalable:
                    found[site] = Offence(site, node.source, watched.dtype, magnitude, is_scalable)
        return list(found.values())


@dataclass(frozen=True, repr=False)
class Precision:
    """The policy that a function was given, and the modes that it has learnt for sites so far."""

    given: Policy
    on_overflow: str
    #: Sites and their modes, the latest last. Each has its graph's number of contractions before
    #: it, since a site's name is a position, and another static argument may give another graph.
    learnt: tuple[tuple[int, str, str], ...] = ()
    #: Keeps its code apart in the disk cache, where a hit stands for a default check that was made.
    has_tolerance: bool = False

    def modes(self, site_count: int) -> dict[str, str]:
        return {site: mode for count, site, mode in self.learnt if count == site_count}

    def decide(self, graph: Graph, frozen: Collection[Var] | None) -> Decided:
        decided = decide(graph, self.given, frozen)
        if not (learnt := self.modes(decided.site_count)):
            return decided
        modes = {site.name: learnt[site.name] for site in decided.sites if site.name in learnt}
        return decide(graph, with_sites(self.given, modes, decided.site_count), frozen)

    def narrow(self, graph: Graph, frozen: Collection[Var], probing: bool = False) -> NarrowedGraph:
        decided, guarded = self.decide(graph, frozen), GuardedNarrowing(probing)
        narrowing = Narrowing() if self.on_overflow == "ignore" else guarded
        return NarrowedGraph(narrowing.graph(decided.graph, frozen), decided, guarded.watches)

    def __repr__(self) -> str:
        options = f"{policy_fields(self.given)}, on_overflow={self.on_overflow}"
        options += ", with a tolerance" * self.has_tolerance
        return f"{options}, widened {sorted(self.learnt)}" if self.learnt else options


class Widening:
    """One function's `Precision`, which alarms and checks change. Its signatures share it."""

    def __init__(self, policy: Policy, on_overflow: str, tolerance: float | None = None) -> None:
        self.given = self.current = policy
        self.on_overflow, self.tolerance = on_overflow, tolerance
        self.precision = Precision(policy, on_overflow, has_tolerance=tolerance is not None)
        self._lock = freed_by_fork(threading.Lock())
        #: Held by the one call that is being checked.
        self.checking = freed_by_fork(threading.RLock())
        #: Numbers the calls, under a tolerance.
        self.calls = itertools.count(1)
        #: Without a tolerance, whether its one check is yet to come.
        self.owes_check = tolerance is None and on_overflow != "ignore"
        self.has_told_of_float64 = False
        #: Whether it has yet to find out that there are frozen weights to quantise.
        self.seeks_weights = quantises(policy)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts from the precision that was given."""
        return Widening, (self.given, self.on_overflow, self.tolerance)

    def learn(self, modes: Mapping[str, str], site_count: int) -> dict[str, str]:
        """Gives sites these modes from now on, unless they are wide. Returns what has changed."""
        with self._lock:
            known = self.precision.modes(site_count)
            news = {site: x for site, x in modes.items() if known.get(site) not in (x, "never")}
            if news:
                learnt = *self.precision.learnt, *((site_count, *pair) for pair in news.items())
                self.precision = replace(self.precision, learnt=learnt)
            self.current = with_sites(self.given, known | news, site_count)
        return news


def warn(widened: Sequence[Offence], findings: Sequence[StagedError] = ()) -> None:
    """One warning for all that a call has to say, if there is anything."""
    if parts := [*([range_error(widened)] if widened else []), *findings]:
        warnings.warn("\n".join(map(str, parts)), PrecisionWarning, stacklevel=user_depth())
