"""What `precision_report` returns, and its terminal form."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import NamedTuple

from staged.files import write_atomically
from staged.ir import dtypes
from staged.ops.guard import range_of
from staged.precision import page
from staged.precision.measuring import Measurement
from staged.precision.policy import Policy
from staged.precision.rule import Site
from staged.tables import aligned


class SiteReport(NamedTuple):
    """One product or convolution, or another op that the policy narrows."""

    name: str
    #: The file and line, and the text of that line.
    source: str
    code: str
    dtype: str
    reason: str
    #: The least and the greatest of its non-zero rows' largest magnitudes. None without any.
    range: tuple[float, float] | None
    #: The factor by which its operands could grow or shrink in range. Below 1, they are out.
    headroom: float | None
    #: Relative L2 of its own result, were it the only site narrowed. None if it did not run.
    error: float | None
    flops: int


class OutputReport(NamedTuple):
    name: str
    type: str
    #: Relative L2 against float32.
    error: float


def site_report(site: Site, measured: Measurement | None, widened: bool) -> SiteReport:
    source, decision = site.node.source, site.decision
    dtype, reason = dtypes.name(decision.dtype), decision.reason
    span = headroom = error = None
    if measured is not None and measured.runs:
        error, limits = measured.error, range_of(measured.dtype)
        if measured.high:
            span = measured.low, measured.high
            below = measured.low / limits.low if limits.low else math.inf
            headroom = min(limits.high / measured.high, below)
        if widened:
            how = "overflows" if measured.high >= limits.high else "underflows"
            dtype, reason = "float32", f"{how} {dtype}, so the guard widens it"
        elif measured.scaled_rows and decision.narrows:
            reason += f"; {measured.scaled_rows} near-dead rows scaled"
    code = source.text if source else ""
    return SiteReport(
        site.name, str(source or ""), code, dtype, reason, span, headroom, error, site.flops
    )


@dataclass(frozen=True, repr=False)
class PrecisionReport:
    """Prints as a table, and shows as a plot in a notebook."""

    title: str
    #: With the sites that the guard would widen on these arguments.
    policy: Policy
    sites: tuple[SiteReport, ...]
    outputs: tuple[OutputReport, ...]

    def _summary(self) -> str:
        narrow = [site for site in self.sites if site.dtype in ("float16", "bfloat16")]
        share = sum(site.flops for site in narrow) / (sum(site.flops for site in self.sites) or 1)
        return (
            f"{len(narrow)} of {len(self.sites)} sites are narrow, with {share:.0%} of the FLOPs."
        )

    def _tables(self) -> tuple[list[list[str]], list[list[str]]]:
        """The outputs' and the sites', each with its heading first."""
        outputs = [[out.name, out.type, f"{out.error:.1e}"] for out in self.outputs]
        sites = [
            [
                site.name,
                site.source,
                site.dtype,
                site.reason,
                "{:.2g} to {:.2g}".format(*site.range) if site.range else "-",
                "-"
                if site.headroom is None
                else f"{site.headroom:{',.0f' if 10 <= site.headroom < 1e6 else '.2g'}}x",
                "-" if site.error is None else f"{site.error:.1e}",
            ]
            for site in self.sites
        ]
        heading = ["site", "source", "dtype", "reason", "range", "headroom", "error"]
        return [["output", "type", "error against float32"], *outputs], [heading, *sites]

    def __repr__(self) -> str:
        outputs, sites = self._tables()
        return "\n\n".join([f"{self.title}: {self._summary()}", aligned(sites), aligned(outputs)])

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def to_html(self) -> str:
        """One page that needs no other file, and has no script."""
        return page.document(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the HTML page."""
        write_atomically(path, self.to_html())
