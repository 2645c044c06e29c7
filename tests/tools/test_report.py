"""`precision_report`, as data, as a table and as a page."""

import inspect
from html.parser import HTMLParser

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged.errors import PrecisionWarning
from tests.harness import normal, relative_error

X, W = normal(6, 32), normal(32, 32)


def model(x, w):
    hidden = x @ w  # <script>alert("&")</script>
    with staged.named_scope("<b>"):
        large = (hidden * 1e5) @ w
    with staged.full_precision:
        exact = hidden @ w
    return {"large": large, "exact": exact, "square": snp.vdot(x, x)}


def test_the_figures():
    f = staged.compile(model, precision="float16")
    report = staged.precision_report(f, X, W)
    first, large, exact, inner = report.sites
    assert first.source == f"test_report.py:{inspect.getsourcelines(model)[1] + 1}"
    assert [site.dtype for site in report.sites] == ["float16", *["float32"] * 3]
    assert "overflows float16" in large.reason and large.headroom < 1
    assert (exact.reason, inner.reason) == ("full_precision", "an inner product")

    peaks = np.concatenate([np.abs(X).max(1), np.abs(W).max(0)])
    assert first.range == (peaks.min(), peaks.max())
    assert first.headroom == pytest.approx(min(65520 / peaks.max(), peaks.min() * 2**14))
    rounded = [np.float64(np.float16(a)) for a in (X, W)]
    assert first.error == pytest.approx(relative_error(rounded[0] @ rounded[1], X @ W), rel=1e-2)

    assert not f.policy.sites
    with pytest.warns(PrecisionWarning):
        actual, expected = f(X, W), model(X, W)
    assert f.policy == report.policy
    for output, name in zip(report.outputs, sorted(expected), strict=True):
        error = relative_error(actual[name], expected[name])
        assert output.name == f"result['{name}']"
        assert output.error == pytest.approx(error, rel=1e-2, abs=1e-6)


def test_without_the_guard_an_overflow_shows_in_the_output():
    f = staged.compile(model, precision="float16", on_overflow="ignore")
    report = staged.precision_report(f, X, W)
    assert report.sites[1].dtype == "float16" and report.outputs[1].error == np.inf


def test_loops_branches_and_dead_rows():
    def f(w, x):
        x = staged.fori_loop(0, 3, lambda i, y: (y @ w) * 0 + y * 10, x)
        return staged.cond(x.sum() > np.inf, lambda: x @ w, lambda: x)

    w = W * np.float32([1e-9] + [1] * 31)
    looped, unrun = staged.precision_report(f, staged.freeze(w), X).sites
    assert looped.range[1] == pytest.approx(100 * np.abs(X).max())
    assert "1 near-dead rows scaled" in looped.reason and looped.flops == 3 * 2 * 6 * 32 * 32
    assert (unrun.range, unrun.error) == (None, None)


def test_the_table_and_the_page(tmp_path):
    report = staged.precision_report(model, X, W)
    assert "1 of 4 sites are narrow" in str(report) and "<b>/matmul:0" in str(report)
    report.save(tmp_path / "report.html")
    page, tags, texts = (tmp_path / "report.html").read_text(), [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page)
    assert not any(tag == "script" or {"src", "href"} & set(its) for tag, its in tags)
    assert 'hidden = x @ w  # <script>alert("&")</script>' in texts and "<b>/matmul:0" in texts
    assert sum(its.get("class") == "bar" for _, its in tags) == 4
    assert report._repr_html_() in page
