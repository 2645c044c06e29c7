"""`precision_report`: what a precision does to a function, on the user's own data."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from staged.errors import StagedError
from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph
from staged.ir.interpreter import interpret
from staged.jit.checking import Outcome, default_limit, widen_to_tolerance
from staged.jit.checking.float64 import harm_of_cutting, is_cut
from staged.jit.checking.samples import Batch, NoReference, Sample
from staged.jit.function import arguments_for, tracing
from staged.jit.retrying import Retrying
from staged.jit.traced import TracedFunction
from staged.precision import page
from staged.precision.measuring import Measurement, measuring
from staged.precision.policy import Policy, quantises, with_sites
from staged.precision.report import (
    OutputReport,
    SiteReport,
    outputs_table,
    site_report,
    sites_table,
    summary,
    to_paste,
    worst_first,
)
from staged.precision.rule import decide
from staged.precision.trips import first_open_loop, with_trip_limit
from staged.precision.verdict import Evidence, Verdict
from staged.precision.widening import Precision, Widening
from staged.support.files import write_atomically
from staged.support.tables import aligned
from staged.targets.target import Target
from staged.tools.calibration import function_and_policy
from staged.tools.names import output_names


@dataclass(frozen=True, repr=False)
class PrecisionReport:
    """What `precision_report` returns. It prints as a table, and shows as a plot in a notebook.

    Its `policy` widens the sites that these arguments need widened, for their range or rounding.
    `sites` are in the order of the program, and are shown with the worst first.
    """

    title: str
    policy: Policy
    sites: tuple[SiteReport, ...]
    outputs: tuple[OutputReport, ...]
    _verdict: Verdict

    @property
    def verdict(self) -> str:
        """Whether the precision is good enough for these arguments, in one sentence."""
        return self._verdict.headline

    @property
    def advice(self) -> str:
        """What to do next."""
        return self._verdict.advice

    def __repr__(self) -> str:
        shares = self._verdict.shares
        opening = f"{self.title}: {self.verdict}", self.advice, f"  {to_paste(self.policy)}"
        sites = aligned(sites_table(worst_first(self.sites, shares), shares))
        outputs = aligned(outputs_table(self.outputs))
        return "\n\n".join(["\n".join(opening), outputs, f"{summary(self.sites)}\n{sites}"])

    def _repr_html_(self) -> str:
        return page.fragment(self.title, self._verdict, self.policy, self.sites, self.outputs)

    def to_html(self) -> str:
        """One page that needs no other file, and has no script."""
        return page.document(self.title, self._repr_html_())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the HTML page."""
        # The name of a source file may not be UTF-8.
        write_atomically(path, self.to_html().encode(errors="backslashreplace"))


def precision_report(
    fn: Callable[..., Any], /, *args: Any, precision: str | Policy | None = None, **kwargs: Any
) -> PrecisionReport:
    """What a precision does to `fn` on these arguments: a verdict, each result and each site.

    `precision` defaults to that of a compiled `fn`, and otherwise to "float16". The verdict is
    against the `tolerance` of `fn`, or else the error at which a first call warns. It all runs on
    this processor, so no device is needed, and neither `fn` nor its arguments change.
    """
    function, policy = function_and_policy(fn, precision)
    arguments = arguments_for(function, args, kwargs)
    traced = tracing(function, arguments).at_fixed_sizes()
    capture, tolerance = traced.capture, traced.widening.tolerance
    decided = decide(capture.graph, policy, capture.frozen)
    limit = tolerance or default_limit(
        [policy.dtype, *(site.decision.rung for site in decided.sites)]
    )
    on_overflow = "ignore" if traced.widening.on_overflow == "ignore" else "widen"
    runs = _Runs(traced, arguments.leaves, policy, on_overflow, tolerance or limit / 2)

    measured, expected = runs.measured(decided.graph)
    outside = [
        site.name
        for site in decided.sites
        if on_overflow != "ignore" and (site.is_narrowed or site.decision.watches_result)
        if not site.decision.bits and site.name in measured and not measured[site.name].is_in_range
    ]
    policy = with_sites(policy, dict.fromkeys(outside, "never"), decided.site_count)
    narrowed = Precision(policy, on_overflow).narrow(capture.graph, capture.frozen)
    if any(measured[site].decision.watches_result for site in outside):
        expected = runs.interpreted(narrowed.decided.graph)
    actual = expected and runs.interpreted(narrowed.graph)

    names = output_names(function) or capture.results.names()
    types = {name: var.type for name, var in zip(names, capture.graph.outputs, strict=True)}
    evidence = Evidence(limit, outside, first_open_loop(decided.graph), quantises(policy))
    errors = dict.fromkeys(names, np.nan if expected is None else np.inf)
    for name, got, wanted in zip(names, actual or (), expected or (), strict=False):
        errors[name] = evidence.add(name, got, wanted)
    evidence.ends = expected is not None, actual is not None
    if expected is not None:
        evidence.cut = runs.harm_of_cutting(policy, limit)
        if actual is None or evidence.worst[0] > limit:
            policy, outcome = runs.searched(policy)
            evidence.shares = outcome.widened
    outputs = [OutputReport(name, str(types[name]), errors[name]) for name in names]
    sites = [site_report(s, measured.get(s.name), s.name in outside) for s in decided.sites]
    title = f"{getattr(function, '__name__', 'function')} in {policy.dtype or 'its own dtypes'}"
    return PrecisionReport(title, policy, tuple(sites), tuple(outputs), evidence.verdict())


class _Runs:
    """The ways in which a report runs its one call. All of them end if float32 or narrow does."""

    def __init__(
        self,
        traced: TracedFunction,
        leaves: Sequence[Any],
        policy: Policy,
        on_overflow: str,
        aim: float,
    ) -> None:
        self._traced, self._leaves = replace(traced, target=Target.cpu()), leaves
        self._on_overflow, self._aim = on_overflow, aim
        self._narrow = dtypes.bfloat16() if policy.dtype == "bfloat16" else dtypes.FLOAT16
        self._arrays = traced.capture.arrays(traced.capture.graph.inputs, leaves)
        self._trips: NDArray | None = None
        if first_open_loop(traced.capture.graph):
            sample = self._sample(policy)
            with contextlib.suppress(NoReference):
                sample.to_its_end(sample.batch.version.wide)
            self._trips = np.array(sample.trips, np.int32)

    def _sample(self, policy: Policy) -> Sample:
        traced = replace(self._traced, widening=Widening(policy, self._on_overflow, self._aim))
        return Sample(Batch(Retrying(traced), {}, []), self._leaves)

    def interpreted(self, graph: Graph) -> list[NDArray] | None:
        """None if a loop does not end."""
        if self._trips is None:
            return interpret(graph, self._arrays)
        *results, left = interpret(with_trip_limit(graph), [*self._arrays, self._trips])
        return results if left > 0 else None

    def measured(self, decided: Graph) -> tuple[dict[str, Measurement], list[NDArray] | None]:
        found, graph = measuring(decided, self._traced.capture.frozen, self._narrow)
        return found, self.interpreted(graph)

    def harm_of_cutting(self, policy: Policy, limit: float) -> StagedError | None:
        if is_cut(sample := self._sample(policy)):
            with contextlib.suppress(NoReference):
                return harm_of_cutting(sample, limit)
        return None

    def searched(self, policy: Policy) -> tuple[Policy, Outcome]:
        outcome = widen_to_tolerance([sample := self._sample(policy)], self._aim)
        return sample.batch.traced.widening.current, outcome
