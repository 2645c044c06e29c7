"""`precision="int8"` and `"int4"`: what is quantised, how well, and what the tools make of it."""

import json
import re

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Policy, nn
from staged.errors import PolicyError, PrecisionWarning
from tests.harness import (
    assert_same,
    check,
    interpreted,
    lowering_of,
    mostly_long,
    normal,
    on,
    relative_error,
)

BOTH = pytest.mark.parametrize("precision", ["int8", "int4"])
#: What rounding normal numbers to these many bits must stay within.
BOUNDS = {"int8": 0.015, "int4": 0.095}


def dense(w, x):
    return x @ w


def tied(w, x):
    return snp.take(w, (x * 9).astype(np.int32) % 50, 0) @ w.T


#: A function, and the shapes of its weights and its input.
LAYERS = {
    "product": (lambda w, x: nn.relu(x @ w + 1), (100, 70), (2, 13, 100)),
    "one row": (dense, (256, 70), (256,)),
    "weights on the left": (lambda w, x: w @ x, (20, 64), (64, 9)),
    "repeated": (lambda w, x: w @ x, (2, 1, 20, 64), (2, 3, 64, 9)),
    "batched": (dense, (3, 70, 20), (3, 5, 70)),
    "few columns": (dense, (40, 2), (50, 40)),
    "shallow": (dense, (3, 8), (50, 3)),
    "convolution": (lambda w, x: nn.conv(x, w, padding=1), (20, 34, 3, 3), (2, 34, 7, 6)),
    "stem": (
        lambda w, x: nn.conv(nn.relu(x), w, padding=2, stride=2, dilation=2),
        (16, 3, 3, 3),
        (1, 3, 11, 9),
    ),
    "pointwise": (lambda w, x: nn.conv(x, w, stride=2), (20, 40, 1, 1), (2, 40, 7, 6)),
    "grouped": (lambda w, x: nn.conv(x, w, padding=1, groups=2), (12, 32, 3, 3), (2, 64, 5, 6)),
    "depthwise": (lambda w, x: nn.conv(x, w, padding=1, groups=20), (20, 1, 3, 3), (2, 20, 5, 6)),
    "transposed": (lambda w, x: nn.conv_transpose(x, w, stride=2), (32, 6, 3), (2, 32, 9)),
    "table": (lambda w, x: w[(x * 9).astype(np.int32) % 50], (50, 40), (2, 5)),
    "tied": (tied, (50, 96), (2, 5)),
}
_ON_EVERY_TARGET = "product", "convolution", "tied", "batched"


def arguments(name):
    function, weights, inputs = LAYERS[name]
    return function, staged.freeze(normal(*weights)), normal(*inputs, seed=1)


def rungs(function, *args, precision):
    report = staged.precision_report(function, *args, precision=precision)
    return {site.name: site.dtype for site in report.sites}


def prepared_bytes(function, *args, precision):
    lowering = lowering_of(staged.compile(function, precision=precision).lower(*args))
    return sum(var.type.nbytes for var in lowering.prepare.outputs)


def matches_the_interpreter(name, target, precision):
    """Without groups nothing is summed in floats, so every bit agrees."""
    tolerance = 0 if precision == "int8" and name != "batched" else 2e-6
    return check(
        *arguments(name), target=target, precision=precision, tolerance=tolerance, terms=30
    )


@BOTH
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_the_interpreter_s_and_near_float32(name, precision):
    function, w, x = arguments(name)
    actual = matches_the_interpreter(name, "cpu", precision)
    assert 1e-3 < relative_error(actual, function(np.asarray(w), x)) < BOUNDS[precision]


@on("vulkan", "minimum", "hexagon", "avx2", long=["baseline", "hvx-scalarised"])
@BOTH
def test_every_target_gives_the_interpreter_s_result(target, precision):
    for name in _ON_EVERY_TARGET:
        matches_the_interpreter(name, target, precision)


@pytest.mark.long
@on("vulkan", "desktop", "mobile", "minimum", "hexagon", "hvx-scalarised", "baseline", "avx2")
@BOTH
def test_every_layer_on_every_target(target, precision):
    for name in LAYERS:
        matches_the_interpreter(name, target, precision)


@pytest.mark.parametrize("hvx", mostly_long(["qfloat", "ieee", False], "qfloat"))
@pytest.mark.parametrize("precision", mostly_long(["int8", "int4"], "int8"))
def test_code_for_a_real_hexagon_compiles(hvx, precision):
    def f(*pairs):
        return [
            function(*pair) for (function, *_), pair in zip(LAYERS.values(), pairs, strict=True)
        ]

    f = staged.compile(f, target=staged.Target.hexagon(hvx=hvx), precision=precision)
    text = f.lower(*(arguments(name)[1:] for name in LAYERS)).as_text("assembly")
    assert ("vrmpy(v" in text) == bool(hvx)


@BOTH
def test_an_outlier_does_not_drown_its_row(precision):
    x, w = normal(16, 512), normal(512, 64)
    x[:, 7], w[7] = 100, w[7] / 100
    actual = staged.compile(dense, precision=precision)(staged.freeze(w), x)
    step = 100 / 127  # With that for the whole row, the error would be step / sqrt(12): 0.23.
    assert relative_error(actual, x @ w) < BOUNDS[precision] + step / 16


@BOTH
@pytest.mark.parametrize("name", ["product", "convolution", "pointwise"])
@pytest.mark.parametrize(
    ("left", "right"), [(1e30, 1e-30), (1e-30, 1e30), (1e-15, 1e-15), (1e18, 1e18)]
)
def test_scales_cover_float32_s_range(name, precision, left, right):
    function, w, x = arguments(name)
    function = dense if name == "product" else function
    actual = interpreted(
        function, staged.freeze(np.asarray(w) * right), x * left, precision=precision
    )
    assert (
        relative_error(actual / np.float64(left) / right, function(np.asarray(w), x))
        < BOUNDS[precision]
    )


@on("cpu", "vulkan", long=["hexagon"])
@BOTH
def test_nan_and_infinity_reach_their_row_and_their_column(target, precision):
    x, w = normal(6, 64), normal(64, 8)
    x[0, 3], x[1, 40], x[2, 0], x[3], w[9, 0], w[33, 1], w[:, 2] = (
        np.nan,
        np.inf,
        -np.inf,
        0,
        np.nan,
        np.inf,
        0,
    )
    actual = staged.compile(dense, target=target, precision=precision)(staged.freeze(w), x)
    with np.errstate(invalid="ignore"):
        expected = x @ w
    assert_same(np.isfinite(actual), np.isfinite(expected))
    assert not actual[expected == 0].any()


@pytest.mark.parametrize("name", ["convolution", "pointwise", "stem", "depthwise"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_reach_a_convolution_s_result(name, bad):
    function, w, x = arguments(name)
    x[0, 0, 2, 2] = bad
    with np.errstate(invalid="ignore"):
        is_spoilt = ~np.isfinite(function(np.asarray(w), x))
    assert not np.isfinite(interpreted(function, w, x, precision="int8")[is_spoilt]).any()


@pytest.mark.parametrize(("precision", "bits"), [("int8", 8.2), ("int4", 4.6)])
def test_only_the_integers_are_kept(precision, bits):
    w = staged.freeze(normal(512, 256))
    assert prepared_bytes(dense, w, normal(3, 512), precision=precision) < 512 * 256 * bits / 8


@BOTH
@pytest.mark.parametrize("width", [256, 192])
def test_a_table_is_held_once_in_8_bits_beside_a_product_that_shares_it(precision, width):
    args = staged.freeze(normal(512, width)), normal(2, 3)
    assert prepared_bytes(tied, *args, precision=precision) < 512 * width * 1.2
    assert rungs(tied, *args, precision=precision) == {"take:0": "int8", "matmul:0": "int8"}


def test_weights_that_are_repeated_over_a_varying_batch_are_held_once():
    def f(w, x):
        return w @ x

    w, x = staged.freeze(normal(64, 128)), normal(5, 128, 3)
    assert prepared_bytes(f, w, x, precision="int8") < 64 * 128 * 1.2
    actual = staged.compile(f, precision="int8", shapes=(None, "batch<=8, _, _"))(w, x)
    assert_same(actual, interpreted(f, w, x, precision="int8"))


def test_every_shape_shares_one_copy_of_the_weights():
    f, w = staged.compile(dense, precision="int4"), staged.freeze(normal(128, 64))
    f(w, normal(1, 128))
    before = set(staged.jit.weights._resident)
    f(w, normal(50, 128)), f(w, normal(2, 3, 128))
    assert set(staged.jit.weights._resident) <= before


def attention(w, x):
    with staged.named_scope("keys"):
        keys = x @ w["keys"]
    return nn.softmax(x @ keys.T / 64) @ (x @ (w["a"] @ w["b"]))


ATTENTION = (
    staged.freeze({name: normal(64, 64, seed=len(name)) for name in ("keys", "a", "b")}),
    normal(9, 64),
)


def test_other_products_follow_the_float16_rule():
    assert rungs(attention, *ATTENTION, precision="int4") == {
        "keys/matmul:0": "int4", "matmul:0": "float16", "matmul:1": "float32", "matmul:2": "int4",
        "matmul:3": "float16",
    }  # fmt: skip


def test_a_matrix_that_is_made_from_ranges_is_no_weight():
    def f(w, x):
        return x @ w @ snp.cos(snp.arange(64.0)[:, None] * snp.arange(8.0))

    found = rungs(f, staged.freeze(normal(64, 64)), normal(4, 64), precision="int4")
    assert list(found.values()) == ["int4", "float16"]


@BOTH
def test_without_frozen_weights_one_warning_says_to_freeze(precision):
    f, w, x = staged.compile(dense, precision=precision), normal(64, 8), normal(4, 64)
    with pytest.warns(PrecisionWarning, match=r"(?s)nothing in dense is quantised.*x @ w.*freeze"):
        actual = f(w, x)
    assert_same(actual, staged.compile(dense, precision="float16")(w, x))
    f(w, x[:2])


def test_weights_that_the_policy_widens_are_not_said_to_be_unfrozen():
    def f(w, x):
        return x @ w @ x.T

    args = staged.freeze(normal(64, 64)), normal(4, 64)
    widened = staged.compile(f, precision=Policy("int4", sites={"matmul:0": "float16"}))
    assert_same(widened(*args), staged.compile(f, precision="float16")(*args))


def test_arrays_that_are_closed_over_or_in_16_bits_are_quantised():
    w, x = normal(64, 64), normal(4, 64)
    assert rungs(lambda x: x @ w, x, precision="int8") == {"matmul:0": "int8"}
    half = staged.freeze(w.astype(np.float16)), x.astype(np.float16)
    actual = check(dense, *half, target="cpu", precision="int8")
    assert actual.dtype == np.float16 and 2e-3 < relative_error(actual, x @ w) < BOUNDS["int8"]


def test_weights_in_loops_branches_and_inner_functions_are_quantised():
    inner = staged.compile(dense, precision="int8")

    def f(w, x):
        looped, _ = staged.scan(lambda c, _: (snp.tanh(inner(w, c)), None), x, length=2)
        return staged.cond(
            x.sum() > 0, lambda: inner(w, looped), lambda: staged.vmap(inner, (None, 0))(w, x)
        )

    w, x = staged.freeze(normal(64, 64) / 8), normal(4, 64)
    assert list(rungs(f, w, x, precision="float32").values()) == ["int8"] * 3
    for sign in (1, -1):
        check(f, w, sign * x, target="cpu", tolerance=0.02, terms=1)


@BOTH
@pytest.mark.parametrize("reverse", [False, True])
def test_layers_that_a_scan_slices_are_quantised_once(precision, reverse):
    def f(w, x):
        return staged.scan(lambda x, layer: (x := snp.tanh(x @ layer), x[0]), x, w, reverse=reverse)

    w, x = staged.freeze(normal(3, 128, 128) / 12), normal(4, 128)
    actual = check(f, w, x, target="cpu", precision=precision, tolerance=0.03, terms=1)
    for got, wanted in zip(actual, interpreted(f, w, x), strict=True):
        assert 1e-3 < relative_error(got, wanted) < 2 * BOUNDS[precision]
    assert prepared_bytes(f, w, x, precision=precision) < 3 * 128 * 128 * 1.2
    assert staged.calibrate(f, [(w, x)], precision=precision, tolerance=3e-3).sites == {
        "matmul:0": "float16"
    }


@pytest.mark.parametrize("rung", ["int4", "int8", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("base", ["int4", "float16", None])
def test_a_policy_gives_a_site_any_rung(base, rung):
    w, x = staged.freeze(normal(64, 16)), normal(4, 64)
    policy = Policy(base, sites={"matmul:0": rung})
    assert_same(
        interpreted(dense, w, x, precision=policy), interpreted(dense, w, x, precision=rung)
    )
    assert json.loads(policy.to_json())["version"] == 2
    assert Policy.from_json(policy.to_json()) == policy


def test_a_policy_can_keep_tables_or_a_scope_wide():
    args = staged.freeze(normal(50, 64)), normal(2, 3)
    assert rungs(tied, *args, precision=Policy("int8", ops={"table": "never"})) == {
        "matmul:0": "int8"
    }
    found = rungs(attention, *ATTENTION, precision=Policy("int4", scopes={"keys": "int8"}))
    assert (found["keys/matmul:0"], found["matmul:2"]) == ("int8", "int4")
    with pytest.raises(PolicyError, match="int2"):
        Policy("int2")


def two_paths(w, x):
    return x @ w["loud"] + 0.02 * (x @ w["quiet"])


TWO_PATHS = staged.freeze({"loud": normal(64, 32), "quiet": normal(64, 32, seed=1)}), normal(8, 64)


@on("cpu", long=["vulkan", "hexagon"])
@pytest.mark.parametrize(
    ("tolerance", "modes"),
    [(2e-2, ["int8"]), (4e-3, ["float16"]), (1e-6, ["never", "never"])],
)
def test_a_tolerance_climbs_the_ladder_only_as_far_as_it_must(target, tolerance, modes):
    f = staged.compile(two_paths, target=target, precision="int4", tolerance=tolerance)
    with pytest.warns(PrecisionWarning, match=f"is now in {modes[0].replace('never', 'float32')}"):
        actual = f(*TWO_PATHS)
    assert relative_error(actual, interpreted(two_paths, *TWO_PATHS)) <= tolerance
    assert list(f.policy.sites.values()) == modes
    assert_same(staged.compile(two_paths, target=target, precision=f.policy)(*TWO_PATHS), actual)


def test_calibrate_widens_a_table_too():
    function, w, x = arguments("table")
    policy = staged.calibrate(function, [(w, x)], precision="int8", tolerance=1e-3)
    assert dict(policy.sites) == {"take:0": "never"}
    assert_same(staged.compile(function, precision=policy)(w, x), function(np.asarray(w), x))


def test_a_large_table_is_the_last_to_be_widened():
    def f(w, x):
        return LAYERS["table"][0](w["table"], x) @ w["matrix"]

    args = staged.freeze({"table": normal(5000, 128), "matrix": normal(128, 64)}), normal(40)
    policy = staged.calibrate(f, [args], precision="int8", tolerance=0.0095)
    assert dict(policy.sites) == {"matmul:0": "float16"}


def test_the_first_call_warns_of_a_result_that_rounding_has_spoilt():
    f = staged.compile(lambda w, x: (x + 100) @ w - 100 * w.sum(0), precision="int8")
    with pytest.warns(PrecisionWarning, match="above 0.1. The rounding of matmul:0 to int8"):
        f(staged.freeze(normal(64, 16)), normal(4, 64))


def test_the_report_gives_each_quantised_site_s_error():
    report = staged.precision_report(two_paths, *TWO_PATHS, precision="int4")
    assert all(
        0.05 < site.error < BOUNDS["int4"] and site.headroom is None for site in report.sites
    )
    assert report.verdict.startswith("Good") and re.search("2 of 2 sites are narrow", str(report))
    assert "int4" in report.to_html()


@BOTH
def test_the_disk_cache_keeps_a_quantised_function(monkeypatch, tmp_path, precision):
    monkeypatch.setenv("STAGED_CACHE_DIR", str(tmp_path))
    _, w, x = arguments("tied")
    first, second = (
        staged.compile(lambda *a: attention(*ATTENTION) + tied(*a).sum(), precision=precision)
        for _ in "12"
    )
    assert_same(first(w, x), second(w, x))
    assert second.cache_info().disk_hits == 1
