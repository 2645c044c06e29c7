"""Checks calls against float32, and widens sites until they are within a tolerance.

What a check finds is worded as errors are, with the user's line, and is given as a warning.
"""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from staged.errors import DeviceError, StagedError, TargetError, details
from staged.errors.source import SourceLine
from staged.jit.checking.float64 import harm_of_cutting, is_cut
from staged.jit.checking.samples import Excess, NoReference, Sample
from staged.jit.checking.ties import is_due_to_ties
from staged.precision.search import Search

_log = logging.getLogger("staged.precision")
#: Without a tolerance, a check is left out if its reference is expected to take more seconds.
_LONGEST_CHECK = 3.0
#: A search halves its groups at least this often, and more while that takes about these seconds.
_FEWEST_HALVINGS, _SECONDS_OF_HALVINGS = 16, 8.0
#: A search runs only the worst few samples. What it finds is then checked on all.
_MOST_SEARCHED = 4
_MOST_LISTED = 5
_LIMITS = {"bfloat16": 1e-1, "int8": 1e-1, "int4": 5e-1}
#: A call that works must not fail because a check that nobody asked for lacks room.
_LACKS = MemoryError, DeviceError, TargetError


def default_limit(rungs: Iterable[str | None]) -> float:
    """The error above which a function with sites on these rungs warns, without a tolerance."""
    return max(_LIMITS.get(rung or "", 1e-2) for rung in rungs)


def check_once(sample: Sample) -> list[StagedError]:
    """The check that a function gets without a tolerance. It changes nothing."""
    version, traced = sample.batch.version, sample.batch.traced
    if not (version.steps or is_cut(sample)):
        return []
    if version.estimate.seconds > _LONGEST_CHECK:
        _log.info("%s is too large to be checked without a tolerance", traced.capture.name)
        return []
    names = (version.sites[site].decision.rung for site in version.steps)
    limit, findings = default_limit([traced.widening.given.dtype, *names]), []
    try:
        if version.compared and not version.open_loop:
            _ = sample.expected  # First, so that its memory is free before the weights are packed.
        if (excess := sample.excess()).error > limit and not _is_tied(sample, limit):
            findings += _too_rough(sample, excess, limit)
        findings = [*_of_float64([sample], limit), *findings]
    except (NoReference, *_LACKS) as error:  # If the call itself was at fault, it fails again.
        _log.info("%s could not be checked: %s", traced.capture.name, error)
    traced.widening.owes_check = False
    return findings


def _is_tied(sample: Sample, limit: float) -> bool:
    capture, version = sample.batch.traced.capture, sample.batch.version
    arrays = capture.arrays(capture.graph.inputs, sample.leaves)
    return version.estimate.is_interpreted and is_due_to_ties(version.decided.graph, arrays, limit)


def _too_rough(sample: Sample, excess: Excess, limit: float) -> list[StagedError]:
    blame, source = "", None
    with contextlib.suppress(*_LACKS):  # The trials need the weights in both dtypes.
        if (excess := sample.excess_over_the_target()).error <= limit:
            return []
        site = sample.batch.version.sites[_search([sample]).worst_site()]
        name, source = site.decision.rung, site.node.source
        blame = f". The rounding of {site.name} to {name} adds most to that"
    hint = (
        "Nothing was changed. Pass tolerance=1e-3, say, to have the sites that matter widened, or "
        "use staged.full_precision. staged.precision_report shows every site."
    )
    return [StagedError(_miss(sample, excess, f"{limit:g}") + blame, hint, source)]


def _miss(sample: Sample, excess: Excess, limit: str) -> str:
    if sample.results is None:
        loop = sample.batch.version.open_loop
        place = f" at {loop.source}" if loop and loop.source else ""
        return (
            f"the loop{place} ends in float32, but narrowed it goes on past {sample.trips:,} trips"
        )
    name = sample.batch.traced.capture.results.names()[excess.position]
    return f"{name} has the relative error {excess.error:.2g} against float32, above {limit}"


@dataclass
class Outcome:
    """What it took to meet a tolerance."""

    #: What was wrong at first.
    miss: str = ""
    #: The sites that have been widened, each with the error that it alone gave.
    widened: dict[str, float] = field(default_factory=dict)
    #: For each of those, the rung that it has reached, and its line.
    places: dict[str, tuple[str, SourceLine | None]] = field(default_factory=dict)
    #: What no widening can mend.
    unmended: list[StagedError] = field(default_factory=list)

    @property
    def findings(self) -> list[StagedError]:
        if not self.widened:
            return self.unmended
        first, *others = sorted(self.widened, key=lambda site: -self.widened[site])
        rung, source = self.places[first]
        finding = StagedError(f"{self.miss}. So {first} is now in {rung}", source=source)
        hints = details(finding).hints
        for site in others[:_MOST_LISTED]:
            its, line = self.places[site]
            hints.append(
                f"So is {site}, at {line}."
                if its == rung
                else f"{site}, at {line}, is now in {its}."
            )
        if len(others) > _MOST_LISTED:
            hints.append(f"And {len(others) - _MOST_LISTED} more sites are wider too.")
        hints.append("To settle that in advance, pass the function's .policy as its precision.")
        return [finding, *self.unmended]


def widen_to_tolerance(samples: Sequence[Sample], tolerance: float) -> Outcome:
    """Leaves the samples' function with a precision that is within `tolerance` on all of them."""
    outcome = Outcome()
    try:
        _widen(samples, tolerance, outcome)
        outcome.unmended += _of_float64(samples, tolerance)
    except NoReference:
        loop = samples[0].batch.version.open_loop
        cause = "the tolerance could not be checked, as a loop does not end in float32"
        hint = "Give the loop a limit on its trips."
        outcome.unmended.append(StagedError(cause, hint, loop.source if loop else None))
    return outcome


def _widen(samples: Sequence[Sample], tolerance: float, outcome: Outcome) -> None:
    widening = samples[0].batch.traced.widening
    while True:
        before = widening.precision
        missed = {x: found for x in samples if (found := x.excess()).error > tolerance}
        if widening.precision is not before and len(samples) > 1:  # The guard has widened a site.
            continue
        worst = sorted(missed, key=lambda x: -missed[x].error)
        again = ((x, x.excess_over_the_target()) for x in worst)
        missed = dict(islice((pair for pair in again if pair[1].error > tolerance), _MOST_SEARCHED))
        if not missed:
            return
        sample, excess = next(iter(missed.items()))
        outcome.miss = outcome.miss or _miss(sample, excess, f"the tolerance {tolerance:g}")
        search = _search(list(missed))
        # Trials fuse differently from the function's own code, and so may have less error.
        margin = 1 if search.error > tolerance else search.error / excess.error
        chosen = search.sites_to_widen(tolerance * margin)
        for version in dict.fromkeys([x.batch.version for x in missed]):
            sites = [site for site in chosen if site in version.steps]
            for site in sites:
                outcome.widened.setdefault(site, chosen[site])
                outcome.places[site] = version.steps[site].rung, version.sites[site].node.source
            modes = {site: version.steps[site].mode for site in sites}
            widening.learn(modes, version.decided.site_count)


def _search(samples: Collection[Sample]) -> Search:
    prices: Counter[str] = Counter()
    for sample in samples:
        prices.update({site: step.price for site, step in sample.batch.version.steps.items()})
    seconds = sum(sample.batch.version.estimate.compiled_seconds for sample in samples)
    halvings = max(_FEWEST_HALVINGS, int(_SECONDS_OF_HALVINGS / (2 * seconds + 0.01)))
    return Search(prices, lambda narrow: max(x.error_with(narrow) for x in samples), halvings)


def _of_float64(samples: Sequence[Sample], limit: float) -> list[StagedError]:
    widening = samples[0].batch.traced.widening
    for sample in () if widening.has_told_of_float64 else filter(is_cut, samples):
        if finding := harm_of_cutting(sample, limit):
            widening.has_told_of_float64 = True
            return [finding]
    return []
