"""The rows of a precision report, as data and as text."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from staged.ops.guard import range_of
from staged.precision.measuring import Measurement
from staged.precision.policy import RUNGS, Policy
from staged.precision.rule import Site

_WIDENED = "so the guard widens it"


class SiteReport(NamedTuple):
    """One product, convolution or quantised table, or another op that the policy narrows.

    source, code: the user's file and line, and the text of that line.
    dtype, reason: the dtype of its operands, and why.
    range: the least and the greatest of its non-zero rows' largest magnitudes. None without any.
    headroom: the factor by which its operands could grow or shrink in range. Below 1, they are out.
        None where it is quantised, as scales then follow the values.
    error: relative L2 of its own result, were it the only site narrowed. None if it did not run.
    """

    name: str
    source: str
    code: str
    dtype: str
    reason: str
    range: tuple[float, float] | None
    headroom: float | None
    error: float | None
    flops: int


class OutputReport(NamedTuple):
    """One result of the function, with its relative L2 `error` against float32.

    The error is infinite or NaN if the result holds such a value.
    """

    name: str
    type: str
    error: float


def site_report(site: Site, measured: Measurement | None, widened: bool) -> SiteReport:
    source, decision = site.node.source, site.decision
    dtype, reason = decision.rung, decision.reason
    span = headroom = error = None
    if measured is not None and measured.runs:
        error, limits = measured.error, range_of(measured.dtype)
        if measured.high:
            span = measured.low, measured.high
            below = measured.low / limits.low if limits.low else math.inf
            headroom = None if decision.bits else min(limits.high / measured.high, below)
        if widened:
            how = "overflows" if measured.high >= limits.high else "underflows"
            dtype, reason = "float32", f"{how} {dtype}, {_WIDENED}"
        elif measured.scaled_rows and decision.narrows:
            kind = "small" if decision.scales else "near-dead"
            reason += f"; {measured.scaled_rows} {kind} rows scaled"
    code = source.text if source else ""
    return SiteReport(
        site.name, str(source or ""), code, dtype, reason, span, headroom, error, site.flops
    )


def summary(sites: Sequence[SiteReport]) -> str:
    narrow = [site for site in sites if is_narrow(site)]
    share = sum(site.flops for site in narrow) / (sum(site.flops for site in sites) or 1)
    return f"{len(narrow)} of {len(sites)} sites are narrow, with {share:.0%} of the FLOPs."


def outputs_table(outputs: Sequence[OutputReport]) -> list[list[str]]:
    rows = [[output.name, output.type, f"{output.error:.1e}"] for output in outputs]
    return [["output", "type", "error against float32"], *rows]


def to_paste(policy: Policy) -> str:
    return f"precision=staged.{policy!r}"


def is_narrow(site: SiteReport) -> bool:
    return site.dtype in RUNGS and site.dtype != "float32"


def is_outside(site: SiteReport) -> bool:
    """Whether it is out of range, and not kept wide already."""
    is_at_risk = is_narrow(site) or site.reason.endswith(_WIDENED)
    return is_at_risk and site.headroom is not None and site.headroom < 1


def worst_first(sites: Sequence[SiteReport], shares: Mapping[str, float]) -> list[SiteReport]:
    """Those out of range, those that spoil a result, the other narrow ones, and the wide ones."""

    def badness(site: SiteReport) -> tuple[float, ...]:
        return is_outside(site), shares.get(site.name, -1), is_narrow(site), site.error or 0

    return sorted(sites, key=badness, reverse=True)


def sites_table(sites: Sequence[SiteReport], shares: Mapping[str, float]) -> list[list[str]]:
    """With `shares`, a last column has the error that a site alone gives a result."""
    rows = [["site", "source", "dtype", "reason", "range", "headroom", "error", "in the output"]]
    for site in sites:
        span = "{:.2g} to {:.2g}".format(*site.range) if site.range else "-"
        factor = site.headroom
        room = "-" if factor is None else f"{factor:{',.0f' if 10 <= factor < 1e6 else '.2g'}}x"
        error = "-" if site.error is None else f"{site.error:.1e}"
        share = f"{shares[site.name]:.1e}" if site.name in shares else ""
        rows.append([site.name, site.source, site.dtype, site.reason, span, room, error, share])
    return rows if shares else [row[:-1] for row in rows]
