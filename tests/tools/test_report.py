"""`precision_report`, as data, as a table and as a page."""

import inspect
from html.parser import HTMLParser

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged.errors import PrecisionWarning
from tests.harness import normal, relative_error
from tests.precision.rounding_cases import folded_scaler
from tests.precision.test_tolerance import SYSTEM, refine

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


@pytest.mark.parametrize(
    ("function", "a", "word"),
    [(snp.exp, np.full((2, 4), 30, "f"), "infinity"), (snp.log, -np.ones((2, 4), "f"), "NaN")],
)
def test_an_output_that_is_not_finite_is_the_headline(function, a, word):
    report = staged.precision_report(lambda a, w: function(a @ w), a, np.ones((4, 2), "f"))
    assert not np.isfinite(report.outputs[0].error)
    assert f"result holds {word}: 4 of 4" in str(report).splitlines()[0]
    assert "as in float32" in report.verdict and "No narrowed site" in report.advice


def test_it_opens_with_a_verdict_the_worst_site_and_a_policy_that_works():
    scaler, (x, w) = folded_scaler()

    def f(x, w):
        return normal(64, 64) @ (x - 2000), scaler(x, w)

    report = staged.precision_report(f, x, w)
    verdict, advice, pasted, *rest = str(report).splitlines()
    assert "Too rough. result[1] has the error 0.53" in verdict and "matmul:1" in advice
    assert [line[:8] for line in rest if line.startswith("matmul")] == ["matmul:1", "matmul:0"]
    assert [site.name for site in report.sites] == ["matmul:0", "matmul:1"]
    mended = eval(f"staged.compile(f, {pasted})")
    assert mended.policy == report.policy and report.policy.sites == {"matmul:1": "never"}
    assert staged.precision_report(mended, x, w).verdict.startswith("Good.")
    strict = staged.compile(f, precision=report.policy, tolerance=1e-5)
    assert "above 1e-05" in staged.precision_report(strict, x, w).verdict
    assert strict.policy == report.policy


def test_other_verdicts():
    assert "not when it is narrowed" in (report := staged.precision_report(refine, *SYSTEM)).verdict
    assert report.policy.sites and report.outputs[0].error == np.inf
    assert "float32 is too narrow" in staged.precision_report(snp.diff, 1e9 + np.arange(3)).verdict
    a = np.full((64, 64), 40, np.float16)
    report = staged.precision_report(lambda a: a @ a / 64, a)
    assert "once the guard has widened matmul:0" in report.verdict
