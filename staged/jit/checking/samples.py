"""A call that is being checked, and the other ways in which it is run for that.

Only the check holds these objects, so all their code and memory go when it ends.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph
from staged.ir.interpreter import interpret
from staged.ir.sizes import Symbol, substituted
from staged.jit.arguments import Feed
from staged.jit.checking.reference import Estimate, estimate, quickened
from staged.jit.compilation import Compilation
from staged.jit.retrying import Retrying
from staged.precision.measuring import relative_error
from staged.precision.narrowing import Narrowing, Unnarrowed
from staged.precision.policy import Policy
from staged.precision.rule import Decided
from staged.precision.search import Step, step_up, with_switches
from staged.precision.trips import first_open_loop, with_trip_limit
from staged.precision.widening import Offence, Precision
from staged.runtime.device_array import on_host
from staged.support.locks import cached_property
from staged.targets.target import Target

#: The trips that loops get at first, and at most.
_FIRST_TRIPS, _MOST_TRIPS = 1 << 8, (1 << 31) - 1
#: A loop counts as endless once it has had this many times the trips that another precision got.
_SLACK = 16
#: The seconds that the reference gets before it may count as endless.
_PATIENCE = 0.5

#: (leaves, the trips allowed, *further inputs) -> the results, or None if the trips ran out.
_Program = Callable[..., list[NDArray] | None]


class NoReference(Exception):
    """A loop did not end in float32."""


class Excess(NamedTuple):
    """The largest error among a call's results, and which of them has it."""

    error: float
    position: int


class Version:
    """One trace under one `Precision`, at the sizes of a batch."""

    def __init__(self, batch: Batch) -> None:
        self._capture, self._target = batch.traced.capture, batch.traced.target
        self.precision = batch.traced.widening.precision
        compilation = batch.code.compilation
        decided = compilation.take_decided()
        if decided is None or compilation.precision is not self.precision:
            decided = self.precision.decide(self._capture.graph, self._capture.frozen)
        self.decided = Decided(batch.at_its_sizes(decided.graph), decided.site_count)
        self.sites = {site.name: site for site in self.decided.sites}
        self.steps: dict[str, Step] = {
            name: step for name, site in self.sites.items() if (step := step_up(site))
        }
        outputs = self.decided.graph.outputs
        counts = findings.positions.values() if (findings := self._capture.findings) else ()
        #: The results that are held to the tolerance.
        self.compared = [
            at
            for at in self.decided.rounded_outputs
            if batch.compares_integers or at in counts or dtypes.is_inexact(outputs[at].type.dtype)
        ]
        self.open_loop = first_open_loop(self.decided.graph)

    @cached_property
    def estimate(self) -> Estimate:
        return estimate(self.decided.graph)

    @cached_property
    def switched(self) -> _Program:
        """On the function's target, with a flag for each of `steps` that keeps that site narrow."""
        graph = with_switches(self.decided.graph, list(self.steps))
        feeds = zip(graph.inputs, self._feeds, strict=False)
        frozen = [var for var, feed in feeds if feed.within is not None]
        narrowing = Narrowing(scales_weights=self.precision.on_overflow != "ignore")
        return self._compiled(narrowing.graph(graph, frozen), self._target)

    @cached_property
    def wide(self) -> _Program:
        return self.unnarrowed(self.decided.graph)

    def unnarrowed(self, graph: Graph) -> _Program:
        """A reference, on the host, for a graph that has the trace's inputs."""
        if not estimate(graph).is_interpreted:
            return self._compiled(Unnarrowed().graph(graph), Target.cpu())
        capture, quick = self._capture, quickened(graph)
        return lambda leaves, trips: interpret(quick, capture.arrays(capture.graph.inputs, leaves))

    @property
    def _feeds(self) -> list[Feed]:
        return [self._capture.feeds[var] for var in self._capture.graph.inputs]

    def _compiled(self, graph: Graph, target: Target) -> _Program:
        """Inputs beyond the trace's own are fed from leaves that come first."""
        is_limited = first_open_loop(graph) is not None
        graph = with_trip_limit(graph) if is_limited else graph
        count = len(graph.inputs) - len(self._feeds)
        feeds = [
            *(Feed(at + count, within) for at, within in self._feeds),
            *map(Feed, range(count)),
        ]
        capture = replace(
            self._capture,
            graph=graph,
            feeds=dict(zip(graph.inputs, feeds, strict=True)),
            donated=[],
            frozen_leaves=[at + count for at in self._capture.frozen_leaves],
            coverage=None,
            findings=None,
        )
        program = Compilation(capture, Precision(Policy(None), "ignore"), target).load()

        def run(leaves: Sequence[Any], trips: int, *more: NDArray) -> list[NDArray] | None:
            results = program.run([*more, *[np.array(trips, np.int32)] * is_limited, *leaves])
            return None if is_limited and results.pop() <= 0 else results

        return run


class Batch:
    """The samples that share a trace and its sizes. The guard adds its findings to `widened`."""

    def __init__(
        self,
        code: Retrying,
        sizes: Mapping[Symbol, int],
        widened: list[Offence],
        compares_integers: bool = False,
    ) -> None:
        self.code, self.traced, self._sizes = code, code.traced, sizes
        self.widened, self.compares_integers = widened, compares_integers
        self._version: Version | None = None

    def resize(self, sizes: Mapping[Symbol, int]) -> bool:
        """Follows sizes that depend on data, and so on the precision. Says if they have changed."""
        if has_changed := sizes != self._sizes:
            self._sizes, self._version = sizes, None
        return has_changed

    def at_its_sizes(self, graph: Graph) -> Graph:
        found: Graph = substituted(graph, self._sizes) if self._sizes else graph
        return found

    @property
    def version(self) -> Version:
        """Under all that the function has learnt."""
        if self._version is None or self._version.precision is not self.traced.widening.precision:
            self._version = Version(self)
        return self._version


class Sample:
    """One call's arguments, with what it gave and what it gives in float32."""

    def __init__(self, batch: Batch, leaves: Sequence[Any]) -> None:
        self.batch = batch
        self.leaves = on_host(leaves)
        #: Those of the latest call, if it could be made.
        self.results: list[Any] | None = None
        #: How many trips a run gets before it counts as endless.
        self.trips = _FIRST_TRIPS
        self._expected: list[NDArray] | None = None

    def call(self) -> list[Any]:
        """The flat results of the function's own code, under the guard."""
        code, before = self.batch.code, self.batch.traced.widening.precision
        code.catch_up()
        on_device = code.traced.parameters.keeps_results
        self.results = code.attempt(
            lambda x, y: x.load().run(y, on_device), self.leaves, self.batch.widened
        )
        capture = code.traced.capture
        if capture.findings and self.batch.resize(capture.sizes(self.leaves, self.results)):
            self._expected = None
        if code.traced.widening.precision is not before:  # A 16-bit result may be unrounded now.
            self._expected = None
        return self.results

    @property
    def expected(self) -> list[NDArray]:
        """The results with nothing narrowed. Raises `NoReference`."""
        if self._expected is None:
            self._expected = self.to_its_end(self.batch.version.wide)
        return self._expected

    def to_its_end(self, reference: _Program) -> list[NDArray]:
        """Gives `reference` more and more trips, while the call itself might need as many."""
        trips, deadline = _FIRST_TRIPS, time.monotonic() + _PATIENCE
        while (results := reference(self.leaves, trips)) is None:
            is_brief = self.batch.traced.widening.tolerance is None
            if trips == _MOST_TRIPS or (
                time.monotonic() > deadline and (is_brief or self._trial(None, trips // _SLACK))
            ):
                raise NoReference(f"a loop went on past {trips:,} trips in float32")
            trips = min(4 * trips, _MOST_TRIPS)
        self.trips = max(self.trips, min(_SLACK * trips, _MOST_TRIPS))
        return results

    def excess(self) -> Excess:
        """Makes the call. If it would not end, it is not made, and its error is infinite."""
        self.results = None
        if not self._ends():
            self.batch.code.look_ahead(self.leaves, self.batch.widened)
            if not self._ends():
                return Excess(math.inf, 0)
        return self.excess_of(self.call())

    def _ends(self) -> bool:
        version = self.batch.version
        if not (version.open_loop and version.steps and self.expected):
            return True
        return self._trial(None, self.trips) is not None

    def _trial(self, narrow: Collection[str] | None, trips: int) -> list[NDArray] | None:
        version = self.batch.version
        switches = np.array([narrow is None or site in narrow for site in version.steps], bool)
        return version.switched(self.leaves, trips, switches)

    def excess_of(self, results: Sequence[Any] | None) -> Excess:
        if results is None:
            return Excess(math.inf, 0)
        errors = (
            Excess(relative_error(np.asarray(results[at]), self.expected[at]), at)
            for at in self.batch.version.compared
        )
        return max(errors, default=Excess(0.0, 0))

    def error_with(self, narrow: Collection[str]) -> float:
        """With only these sites narrow."""
        return self.excess_of(self._trial(narrow, self.trips)).error

    def excess_over_the_target(self) -> Excess:
        """From now on the reference is the target's own float32, which sums in another order."""
        self._expected = self._trial((), self.trips) or self._expected
        return self.excess_of(self.results)
