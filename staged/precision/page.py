"""A precision report as HTML, with each site's range plotted against float16's limits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from staged.ir.dtypes import FLOAT16
from staged.ops.guard import range_of
from staged.precision.policy import Policy
from staged.precision.report import (
    OutputReport,
    SiteReport,
    is_narrow,
    is_outside,
    outputs_table,
    sites_table,
    summary,
    to_paste,
    worst_first,
)
from staged.precision.verdict import Verdict

_LIMITS = range_of(FLOAT16)
_FIRST_DECADE, _LAST_DECADE = -10, 8
_STYLE = """
.staged-report { font: 14px/1.4 system-ui, sans-serif; color: #1c2430; background: #fff;
  padding: 1em; overflow-x: auto }
.staged-report h1 { font-size: 1.3em; margin: 0 }
.staged-report .verdict { max-width: 58em; margin: .8em 0; padding: .1em 1em; background: #fdf0ee;
  border-left: 5px solid #c7352a; overflow-wrap: anywhere }
.staged-report .verdict.good { background: #eef7f0; border-color: #4b9460 }
.staged-report h2 { font-size: 1.15em }
.staged-report pre { white-space: pre-wrap; max-height: 9em; overflow-y: auto; padding: .5em;
  background: #fff; user-select: all }
.staged-report p { max-width: 60em }
.staged-report table { border-collapse: collapse; margin: 1em 0 }
.staged-report th, .staged-report td { text-align: left; padding: 3px 7px; white-space: nowrap;
  border-bottom: 1px solid #e2e6ec }
.staged-report th { position: sticky; top: 0; background: #fff; z-index: 1; vertical-align: bottom }
.staged-report code { display: block; max-width: 20em; overflow: hidden; text-overflow: ellipsis;
  font-size: 12px; color: #566173; background: none }
.staged-report td:nth-child(5) { white-space: normal; min-width: 9em }
.staged-report .plot { position: relative; width: 220px; height: 18px }
.staged-report .plot * { position: absolute }
.staged-report .plot b { font-size: 11px; transform: translateX(-50%) }
.staged-report .normal { height: 100%; background: #e0f0e3; border: solid #4b9460;
  border-width: 0 1px; box-sizing: border-box }
.staged-report .bar { top: 5px; height: 8px; min-width: 3px; background: #2c64b4 }
.staged-report .wide .bar { background: #7d8796 }
.staged-report .rough { background: #fdf6e6 }
.staged-report .outside { background: #fdf0ee }
.staged-report .outside .bar { background: #c7352a }
"""
_LEGEND = (
    "A bar runs from the least to the greatest of a site's rows, each taken by its largest "
    "magnitude, on a logarithmic scale. The green band is float16's normal range. Blue sites are "
    "narrow, grey ones are wide, red ones are out of range, and those on yellow spoil an output. "
    "Headroom is the factor by which the operands could grow or shrink. A site's error is that of "
    "its own result, were it the only one narrowed. The worst sites come first."
)


def _percent(magnitude: float) -> float:
    share = (math.log10(magnitude) - _FIRST_DECADE) / (_LAST_DECADE - _FIRST_DECADE)
    return 100 * min(max(share, 0), 1)


def _span(kind: str, low: float, high: float) -> str:
    left, width = _percent(low), _percent(high) - _percent(low)
    return f'<div class="{kind}" style="left:{left:.1f}%;width:{width:.1f}%"></div>'


def _cells(tag: str, texts: list[str]) -> list[str]:
    return [f"<{tag}>{escape(text)}</{tag}>" for text in texts]


def _site_row(site: SiteReport, texts: list[str], is_rough: bool) -> str:
    cells, code = _cells("td", texts), escape(site.code)
    cells[1] = f'<td>{escape(site.source)}<code title="{code}">{code}</code></td>'
    bar = _span("bar", *site.range) if site.range else ""
    cells.insert(2, f'<td><div class="plot">{_span("normal", *_LIMITS)}{bar}</div></td>')
    kind = "narrow" if is_narrow(site) else "wide"
    kind = "outside" if is_outside(site) else "rough" if is_rough else kind
    return f'<tr class="{kind}">{"".join(cells)}</tr>'


def fragment(
    title: str,
    verdict: Verdict,
    policy: Policy,
    sites: Sequence[SiteReport],
    outputs: Sequence[OutputReport],
) -> str:
    sites = worst_first(sites, verdict.shares)
    output_heading, *output_rows = outputs_table(outputs)
    heading, *rows = sites_table(sites, verdict.shares)
    ticks = {"6.1e-5": _LIMITS.low, "1": 1, "65504": _LIMITS.high}
    axis = "".join(f'<b style="left:{_percent(x):.1f}%">{text}</b>' for text, x in ticks.items())
    headers = _cells("th", heading)
    headers.insert(2, f'<th><div class="plot">{axis}</div></th>')
    return "\n".join(
        [
            f'<div class="staged-report"><style>{_STYLE}</style>',
            f"<h1>{escape(title)}</h1>",
            f'<div class="verdict{" good" * verdict.is_good}"><h2>{escape(verdict.headline)}</h2>',
            f"<p>{escape(verdict.advice)}</p><pre>{escape(to_paste(policy))}</pre></div>",
            f"<table><tr>{''.join(_cells('th', output_heading))}</tr>",
            *(f"<tr>{''.join(_cells('td', row))}</tr>" for row in output_rows),
            f"</table><h2>{escape(summary(sites))}</h2><p>{escape(_LEGEND)}</p>",
            f"<table><tr>{''.join(headers)}</tr>",
            *map(_site_row, sites, rows, [site.name in verdict.shares for site in sites]),
            "</table></div>",
        ]
    )


def document(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title></head>\n<body>{body}</body></html>\n"
    )
