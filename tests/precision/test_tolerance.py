"""`tolerance`, and the check that a function gets without one."""

import copy
import gc
import logging
import pickle
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import nn
from staged.errors import ArgumentError, PrecisionWarning, RangeError
from staged.jit import checking
from staged.jit.checking.samples import Sample, Version
from tests.harness import (
    assert_same,
    given_on_target,
    mostly_long,
    normal,
    on,
    on_the_quicker_targets,
    relative_error,
)
from tests.precision.rounding_cases import CASES, folded_scaler, keys_with_an_offset
from tests.precision.test_guard import half, with_one_warning

#: It cancels nothing on inputs near 0, and nearly all on `OFFSET`.
SCALER, (OFFSET, W) = folded_scaler()


def line_of(function):
    return f"rounding_cases.py:{function.__code__.co_firstlineno}"


def is_within(result, x):
    return relative_error(np.asarray(result), SCALER(np.float64(x), np.float64(W))) < 1e-3


@pytest.fixture
def checked(monkeypatch):
    """Gets an entry for each call that is compared with float32."""
    samples, excess = [], Sample.excess
    monkeypatch.setattr(Sample, "excess", lambda self: samples.append(1) or excess(self))
    return samples


@pytest.mark.parametrize("case", CASES)
def test_the_first_call_warns_and_changes_nothing(case):
    function, args = case()
    result, message = with_one_warning(f := half(function), *args)
    assert line_of(function) in message and "tolerance=" in message
    assert_same(result, half(function, on_overflow="ignore")(*args))
    assert_same(f(*args), result)
    assert f.policy == staged.Policy("float16")


def check_a_case(target, case):
    function, args = case()

    def with_a_harmless_part(a, b, *args):
        return function(*args), a @ b

    args = normal(40, 200), normal(200, 200), *args
    f = half(with_a_harmless_part, target, tolerance=1e-3)
    results, message = with_one_warning(f, *args)
    assert line_of(function) in message
    for got, wanted in zip(results, with_a_harmless_part(*map(np.float64, args)), strict=True):
        assert relative_error(got, wanted) <= 1e-3
    assert relative_error(results[1], np.float64(args[0]) @ args[1]) > 1e-4
    assert_same(f(*args), results)


@pytest.mark.parametrize("case", CASES)
def test_a_tolerance_is_met_and_harmless_products_stay_narrow(case):
    check_a_case("cpu", case)


@on("vulkan", "hexagon", long=["minimum"])
@pytest.mark.parametrize("case", mostly_long(CASES, folded_scaler))
def test_a_tolerance_is_met_on_the_other_targets(target, case):
    check_a_case(target, case)


def test_only_the_product_that_matters_is_named_and_widened():
    function, args = keys_with_an_offset()
    assert "rounding of matmul:0 to float16" in with_one_warning(half(function), *args)[1]
    with_one_warning(f := half(function, tolerance=1e-3), *args)
    assert f.policy.sites == {"matmul:0": "never"}
    assert staged.calibrate(function, [args], tolerance=1e-3) == f.policy
    staged.compile(function, precision=f.policy, tolerance=1e-3)(*args)


def test_several_culprits_are_found_among_many_sites():
    def f(x, w):
        return snp.stack([x[at] @ w - 2000 * w.sum(0) * (at % 9 == 4) for at in range(40)])

    x = normal(40, 8, 16)
    x[4::9] += 2000
    with_one_warning(f := half(f, tolerance=1e-3), x, W)
    assert set(f.policy.sites) == {f"matmul:{at}" for at in range(4, 40, 9)}


def test_which_calls_are_checked(checked):
    f, numbers = half(SCALER, tolerance=1e-3), []
    for number in range(1, 21):
        f(normal(3 if number == 11 else 64, 16), W)
        numbers += [number] * len(checked)
        checked.clear()
    assert numbers == [1, 2, 4, 8, 11, 16]


def test_what_a_later_call_teaches_holds_for_every_shape():
    f = half(SCALER, tolerance=1e-3)
    f(normal(5, 16), W)
    with_one_warning(f, OFFSET, W)
    assert is_within(f(OFFSET[:5], W), OFFSET[:5])


def test_a_call_that_raises_an_alarm_is_checked_too():
    f = half(lambda x, y: (SCALER(x, W), y @ W), tolerance=1e-3)
    for _ in range(2):
        f(normal(64, 16), normal(2, 16))
    (result, _), message = with_one_warning(f, OFFSET, 1e5 * normal(2, 16))
    assert "matmul:1 overflows" in message and "matmul:0 is now in float32" in message
    assert is_within(result, OFFSET)


def test_without_a_tolerance_only_a_call_that_generates_code_is_checked(
    checked, tmp_path, monkeypatch
):
    monkeypatch.setenv("STAGED_CACHE_DIR", str(tmp_path))
    with_one_warning(f := half(SCALER), OFFSET, W)
    f(OFFSET[:9], W)
    (warm := half(SCALER))(OFFSET, W)
    assert len(checked) == 1
    with_one_warning(warm, OFFSET[:7], W)
    for _ in range(2):
        with_one_warning(half(SCALER, tolerance=1e-3), OFFSET[:3], W)
    with_one_warning(half(SCALER).lower(OFFSET[:3], W).compile(), OFFSET[:3], W)


def test_bfloat16_has_a_limit_of_its_own():
    def f(offset):
        return staged.compile(lambda x: x @ W - offset * W.sum(0), precision="bfloat16")

    x = normal(64, 16)
    assert 1e-2 < relative_error(f(20)(20 + x), np.float64(x) @ W) < 1e-1
    assert "above 0.1" in with_one_warning(f(300), 300 + x)[1]


def test_a_check_that_would_take_seconds_is_left_out(monkeypatch, caplog):
    monkeypatch.setattr(checking, "_LONGEST_CHECK", 1e-9)
    with caplog.at_level(logging.INFO, "staged.precision"):
        half(SCALER)(OFFSET, W)
    assert "too large to be checked" in caplog.text
    with_one_warning(half(SCALER, tolerance=1e-3), OFFSET, W)


def test_noise_that_float32_has_too_is_no_fault():
    def f(x, w):
        def step(total, row):
            return total + row @ w, (row - row.mean()).sum()

        return staged.scan(step, snp.zeros(8), x), (x - x.mean()).sum()

    half(f)(normal(50, 16), W)
    half(f, tolerance=1e-3)(normal(50, 16), W)


def test_a_near_tie_warns_only_under_a_tolerance():
    def best(x, w, table):
        return table[snp.argsort(x @ w)]

    args = np.ones((2, 2), "f"), np.float32([[1 + 2e-6, 1, 1 - 2e-6]] * 2), normal(3, 4)
    assert relative_error(half(best)(*args), best(*args)) > 0.1
    assert_same(with_one_warning(half(best, tolerance=1e-3), *args)[0], best(*args))
    # These scores are themselves far off.
    with_one_warning(half(lambda x, w: snp.where(SCALER(x, w) > 0, 1.0, 0.0)), OFFSET, W)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "float32"},
        {"precision": "float16"},
        {"precision": "float16", "tolerance": 1e-3},
    ],
)
def test_float32_itself_may_be_the_trouble(options):
    def gaps(times):
        doubled = 2 * times
        differences = snp.diff(doubled)
        return differences / 2

    f = staged.compile(gaps, **options)
    _, message = with_one_warning(f, 1.7e9 + np.arange(8.0))
    assert "float32 is too narrow for these float64" in message and "snp.diff(doubled)" in message
    f(1.7e9 + np.arange(8.0))
    staged.compile(gaps, **options)(np.arange(8.0))


def test_a_long_scan_is_checked_by_compiled_code():
    def f(xs, w):
        return staged.scan(lambda total, x: (total + SCALER(x, w), None), snp.zeros(8), xs)[0]

    xs = 2000 + normal(20000, 16)
    with_one_warning(half(f), xs, W)
    with_one_warning(compiled := half(f, tolerance=1e-2), xs, W)
    assert compiled.policy.sites == {"matmul:0": "never"}


def refine(a, b):
    """Iterates until a residual is reached that float16's rounding never allows."""

    def residual(x):
        return b - a @ x

    return staged.while_loop(
        lambda x: snp.abs(residual(x)).max() > 1e-5, lambda x: x + residual(x), 0 * b
    )


SYSTEM = np.eye(6, dtype="f") + normal(6, 6) / 20, normal(6, 3)


@on("cpu", long=["vulkan", "hexagon"])
def test_a_loop_that_ends_only_in_float32(target):
    result, message = with_one_warning(half(refine, target, tolerance=1e-3), *SYSTEM)
    assert "ends in float32, but narrowed it goes on" in message
    assert relative_error(result, np.linalg.solve(*map(np.float64, SYSTEM))) < 1e-4
    with pytest.raises(PrecisionWarning, match="goes on"):  # It is given before the call.
        half(refine, target)(*SYSTEM)


def test_what_does_not_keep_a_loop_going_stays_narrow():
    f = half(lambda a, b: (refine(a, b), normal(30, 6) @ b), tolerance=1e-3)
    with_one_warning(f, *SYSTEM)
    assert len(f.policy.sites) > 0 and "matmul:2" not in f.policy.sites


@pytest.mark.parametrize("program", ["wide", "switched"])
def test_a_call_does_not_fail_for_lack_of_room_to_check_it(monkeypatch, program):
    def fail(self):
        raise MemoryError

    monkeypatch.setattr(Version, program, property(fail))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(half(SCALER)(OFFSET, W), half(SCALER, on_overflow="ignore")(OFFSET, W))
    assert len(caught) == (program == "switched")


def test_a_loop_that_an_overflow_would_keep_going():
    def f(x):
        def cool(x):
            return staged.cond(x[0, 0] != 0, lambda: x @ (np.eye(4, dtype="f") / 2), lambda: x)

        def outer(x, _):
            return staged.while_loop(lambda x: ~(x.max() < 1), cool, x), None

        return staged.scan(outer, x, length=2)[0]

    x = np.full((4, 4), 2.0**20, "f")
    result, message = with_one_warning(half(f), x)
    assert "overflows" in message and (result == 0.5).all()
    with pytest.raises(RangeError):
        half(f, on_overflow="raise")(x)


def test_a_loop_that_ends_only_when_narrowed():
    def f(x):
        identity = np.eye(2, dtype="f")
        return staged.while_loop(lambda y: (y @ identity)[0, 0] != 1, lambda y: y + 0, x)

    x = np.full((2, 2), 1.0001, "f")
    assert_same(half(f)(x), x)
    result, message = with_one_warning(half(f, tolerance=1e-3), x)
    assert "could not be checked" in message and (result == x).all()


@on_the_quicker_targets
def test_a_check_under_donation(target):
    f = half(lambda total, x: total + SCALER(x, W), target, donate_argnums=0, tolerance=1e-3)
    first = f(np.zeros((64, 8), "f"), normal(64, 16))
    first = staged.compile(lambda x: x * 0, target=target, donate_argnums=0)(first)
    with pytest.raises(PrecisionWarning):  # As an error, it too loses nothing.
        f(first, OFFSET)
    second = f(first, OFFSET)
    assert is_within(second, OFFSET)
    f(second, OFFSET)
    for used in first, second:
        with pytest.raises(ArgumentError, match="was donated"):
            np.asarray(used)


def test_threads_all_get_a_result_within_it_and_one_warning():
    f, results = half(SCALER, tolerance=1e-3), []
    with warnings.catch_warnings(record=True, action="always") as caught:
        threads = [threading.Thread(target=lambda: results.append(f(OFFSET, W))) for _ in range(7)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(caught) == 1 and len(results) == 7
    assert all(is_within(result, OFFSET) for result in results)


def test_a_check_keeps_no_memory(monkeypatch):
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)  # tracemalloc sees no mapping.

    def kept(**options):
        f = half(lambda w, x: (x @ w["big"], SCALER(x[:, :16], W)), **options)
        weights, x = staged.freeze({"big": normal(1024, 1024)}), 2000 + normal(256, 1024)
        gc.disable()
        tracemalloc.start()
        try:
            with warnings.catch_warnings(action="ignore"):
                f(weights, x), f(weights, x)
            only_arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
            return sum(
                x.size for x in tracemalloc.take_snapshot().filter_traces(only_arrays).traces
            )
        finally:
            tracemalloc.stop()
            gc.enable()

    assert kept(tolerance=1e-3) < kept(on_overflow="ignore") + 200_000


def test_varying_shapes_are_checked_at_their_own_sizes():
    f = half(SCALER, tolerance=1e-3, shapes=("rows<=100, _", None))
    f(normal(1, 16), W)
    with_one_warning(f, OFFSET[:37], W)
    assert is_within(f(OFFSET, W), OFFSET)
    with_one_warning(half(SCALER, shapes=("rows, _", None)), OFFSET, W)


def scaled_layer(x, w):
    return SCALER(x, w)


def test_a_tolerance_goes_with_copies_methods_and_transforms():
    class Layer:
        @staged.compile(precision="float16", tolerance=1e-3)
        def apply(self, x, w):
            return SCALER(x, w)

    f = half(scaled_layer, tolerance=1e-3)
    others = copy.deepcopy(Layer()).apply, staged.vmap(f, (0, None))
    for other in pickle.loads(pickle.dumps(f)), *others:
        assert is_within(with_one_warning(other, OFFSET, W)[0], OFFSET)


@pytest.mark.parametrize("tolerance", [0, -1e-3, np.nan, "1e-3", True, [1e-3]])
def test_a_tolerance_is_a_positive_number(tolerance):
    with pytest.raises(ArgumentError, match="not a positive number"):
        half(SCALER, tolerance=tolerance)


def _layer(kind, random):
    """A function from [12, 16] to the same, with badly scaled weights of its own."""
    w = np.float32(random.standard_normal((16, 16)) * 10 ** random.uniform(-3, 1, 16))
    offset = np.float32(10 ** random.uniform(0, 3))
    spread = np.float32(10 ** random.uniform(-7, 4, 16))
    return {
        "plain": lambda x: x @ w,
        "folded": lambda x: (x + offset) @ w - offset * w.sum(0),
        "spread": lambda x: (x * spread) @ (w / spread[:, None]),
        "normed": lambda x: nn.layer_norm(x @ w) + x,
        "attention": lambda x: nn.softmax(x @ (x + offset / 30).T / 4) @ x,
        "conv": lambda x: nn.conv((x + offset)[None], w[:12, None, :3], groups=12, padding=1)[0],
        "scan": lambda x: staged.scan(lambda y, _: (snp.tanh(y @ w) + y, None), x, length=3)[0],
        "branch": lambda x: staged.cond(x[0, 0] > 0, lambda: x @ w, lambda: nn.relu(x @ w.T)),
    }[kind]


_KINDS = "plain", "folded", "spread", "normed", "attention", "conv", "scan", "branch"


@on("cpu", long=["vulkan", "hexagon"])
@given_on_target(
    st.lists(st.sampled_from(_KINDS), min_size=1, max_size=4),
    st.sampled_from(["float16", "bfloat16"]),
    st.sampled_from([1e-2, 1e-3, 2e-4]),
    st.integers(0, 2**32),
    share=0.25,
)
def test_no_checked_call_is_beyond_its_tolerance(target, kinds, precision, tolerance, seed):
    random = np.random.default_rng(seed)
    layers = [_layer(kind, random) for kind in kinds]

    def function(x):
        return [x := layer(x) for layer in layers]

    f = staged.compile(function, target=target, precision=precision, tolerance=tolerance)
    wide = staged.compile(function, target=target)
    for _ in range(2):
        x = np.float32(random.standard_normal((12, 16)) * 10 ** random.uniform(-6, 5))
        with warnings.catch_warnings(action="ignore", category=PrecisionWarning):
            results = f(x)
        for got, wanted, numpys in zip(results, wide(x), function(x), strict=True):
            # Float32 has no one value, as sums may be taken in any order.
            distance, order = (np.linalg.norm(np.float64(wanted) - y) for y in (got, numpys))
            assert distance <= tolerance * np.linalg.norm(np.float64(wanted)) + order
