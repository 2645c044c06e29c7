"""The range guard. Any warning that a test does not expect is an error."""

import inspect
import threading
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import nn
from staged.errors import ArgumentError, PrecisionWarning, RangeError
from tests.harness import (
    assert_same,
    normal,
    on,
    on_each_target,
    on_the_quicker_targets,
    relative_error,
    small_integers,
)

X, W = normal(9, 40), normal(40, 24)


def half(function, target="cpu", **options):
    return staged.compile(function, target=target, precision="float16", **options)


def with_one_warning(f, *args):
    with pytest.warns(PrecisionWarning) as caught:
        result = f(*args)
    (warning,) = caught
    assert warning.filename == __file__
    return result, str(warning.message)


def planted(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def product(x, w):
    return x @ w


@on_the_quicker_targets
@pytest.mark.parametrize("weights", [np.asarray, staged.freeze])
@pytest.mark.parametrize(
    ("x", "w", "magnitude"),
    [
        (planted(X, (8, 39), -1e5), W, "1e+05"),
        (X, planted(W, (0, 23), 7e4), "7e+04"),
        (np.full_like(X, 1e-8), W, "1e-08"),
        (X, np.full_like(W, 2e-8), "2e-08"),
    ],
)
def test_an_operand_out_of_range_gives_the_float32_result(target, weights, x, w, magnitude):
    f, w = half(product, target), weights(w)
    expected = staged.compile(product, target=target)(x, w)
    result, message = with_one_warning(f, x, w)
    assert_same(result, expected)
    line = inspect.getsourcelines(product)[1] + 1
    assert f"test_guard.py:{line}  return x @ w" in message and magnitude in message
    assert_same(f(x, w), expected)
    assert f.policy.sites == {"matmul:0": "never"}
    assert_same(f(x[:4], w), staged.compile(product, target=target)(x[:4], w))

    with pytest.raises(RangeError) as raised:
        half(product, target, on_overflow="raise")(x, w)
    assert str(raised.value) == message


@on_each_target
def test_every_row_of_a_norm_is_right(target):
    def f(x, w):
        return nn.rms_norm(x @ w, epsilon=1e-30)

    x = planted(X * np.float32(1e-8), 3, X[3])
    assert_same(with_one_warning(half(f, target), x, W)[0], f(x, W), 1e-5, terms=1)


@on_the_quicker_targets
def test_the_limits_are_exact(target):
    f = half(product, target, on_overflow="raise")
    for limit, outside in (np.nextafter(np.float32(65520), 0), np.inf), (np.float32(2**-14), 0):
        f(planted(X, 2, limit), W)
        with pytest.raises(RangeError):
            f(planted(X, 2, np.nextafter(limit, np.float32(outside))), W)
    with pytest.raises(RangeError, match=r"1\.4e-45"):
        f(planted(X, 2, 1e-45), W)


@on_each_target
def test_what_is_no_alarm(target):
    f = half(lambda x, w: nn.relu(x) @ w, target, on_overflow="raise")
    for index, value in [((1, 1), -1e5), (2, 0), ((3, 3), 1e-9), ((4, 4), np.inf), (5, np.nan)]:
        x = planted(X, index, value)
        assert_same(f(x, W), np.maximum(x, 0) @ W, 2e-3, terms=6)
    with pytest.raises(RangeError):
        f(planted(X, (0, slice(2)), (np.inf, 1e5)), W)
    cast = half(lambda x, w: x.astype(snp.float16).astype(snp.float32) @ w, target)
    assert np.isinf(cast(planted(X, (0, 0), 1e5), W)[0]).all()


@on_each_target
def test_ignoring_compiles_no_guard(target):
    f = half(product, target, on_overflow="ignore")
    assert np.isinf(f(planted(X, (0, 0), 1e5), W)[0]).all()
    assert "watch" not in f.lower(X, W).as_text()
    assert "watch" in half(product, target).lower(X, W).as_text()
    with pytest.raises(ArgumentError, match="on_overflow 'warn'"):
        half(product, on_overflow="warn")


@on_the_quicker_targets
def test_only_the_offending_sites_are_widened(target):
    def f(x, w):
        hidden = nn.relu(x @ w) * 1e5
        squashed = snp.tanh(hidden @ w.T * 1e-6)
        return (squashed * 1e-7) @ w * 1e7, squashed @ w

    compiled = half(f, target)
    results, message = with_one_warning(compiled, X, W)
    assert set(compiled.policy.sites) == {"matmul:1", "matmul:2"}
    assert "matmul:1 overflows" in message and "matmul:2 underflows" in message
    assert_same(results, f(X, W), 5e-3, terms=6)
    pinned = staged.compile(f, target=target, precision=compiled.policy, on_overflow="raise")
    assert_same(pinned(X, W), results)


@on_the_quicker_targets
@pytest.mark.parametrize("scale", [1e-6, 1e-20, 1e-36])
def test_near_dead_frozen_filters_keep_float16(target, scale):
    def f(params, x):
        y = nn.conv(x, params["filters"], padding=1)
        return y, x[0, 0] @ params["w"], params["w"].T @ x[:, 0]

    filters, w = normal(8, 4, 3, 3), normal(7, 5)
    filters[[2, 5]] *= np.float32(scale)
    w[:, 1] *= np.float32(scale)
    params, x = {"filters": filters, "w": w}, normal(2, 4, 7, 7)
    compiled = half(f, target, on_overflow="raise")
    results = compiled(staged.freeze(params), x)
    for got, wanted in zip(results, f(params, x), strict=True):
        for channel in range(got.shape[1]):
            assert 1e-5 < relative_error(got[:, channel], np.float64(wanted[:, channel])) < 2e-3


PRODUCERS = {
    "argument": lambda x: x,
    "epilogue": lambda x: x @ np.eye(x.shape[-1], dtype=np.float32),
    "row": lambda x: x * snp.minimum(snp.max(abs(x), -1, keepdims=True) + 1, 1),
}
#: Each takes [2, 6, 20], and has its rows along these axes.
CONSUMERS = {
    "left": (lambda x: x @ small_integers(20, 5), (2,)),
    "right": (lambda x: small_integers(5, 6) @ x, (1,)),
    "transposed": (lambda x: x.mT @ small_integers(6, 5), (1,)),
    "few columns": (lambda x: x @ small_integers(20, 2), (2,)),
    "few rows": (lambda x: small_integers(6) @ x, (1,)),
    "heads": (lambda x: x.reshape(2, 6, 4, 5).swapaxes(1, 2) @ small_integers(5, 4), "fives"),
    "padded": (lambda x: snp.pad(x, ((0, 0), (1, 2), (3, 0))) @ small_integers(23, 4), (2,)),
    "convolved": (lambda x: nn.conv(x, small_integers(4, 6, 3), padding=1), (1, 2)),
    "filters": (lambda x: nn.conv(small_integers(1, 6, 24), x), (1, 2)),
}


@pytest.mark.hypothesis
@on("cpu", "vulkan", "baseline", "tiny-caches", long=["hexagon", "hvx-scalarised", "minimum"])
@pytest.mark.parametrize("consumer", CONSUMERS)
def test_an_alarm_is_raised_exactly_where_a_row_is_out_of_range(target, consumer):
    use, axes = CONSUMERS[consumer]
    shape, axes = ((2, 6, 4, 5), (3,)) if axes == "fives" else ((2, 6, 20), axes)
    functions = [
        half(lambda x, p=p: use(staged.full_precision(p)(x)), target, on_overflow="raise")
        for p in PRODUCERS.values()
    ]

    @given(st.integers(0, 2**32), st.sampled_from([0, 1, 1e-6, 1e5]), st.sampled_from([0, 1]))
    def check(seed, value, survivor):
        random = np.random.default_rng(seed)
        x = np.float32(random.choice([1, -2, 0, 3e-7], shape, p=[0.6, 0.25, 0.1, 0.05]))
        at = [int(random.integers(size)) for size in shape]
        x[tuple(slice(None) if axis in axes else i for axis, i in enumerate(at))] *= value
        x[tuple(at)] += survivor
        peaks = np.abs(x).max(axes)
        expected = ((peaks > 0) & (peaks < 2**-14) | (peaks > 65504)).any()
        for f in functions:
            try:
                f(x.reshape(2, 6, 20))
            except RangeError:
                assert expected
            else:
                assert not expected

    check()


@on_the_quicker_targets
@pytest.mark.parametrize("trip", [0, 1, 2])
def test_each_trip_of_a_loop_is_checked(target, trip):
    def f(xs, w):
        def outer(total, x):
            inner = staged.fori_loop(0, 2, lambda i, t: t + (x * (i + 1)) @ w, total * 0)
            return inner, inner

        return staged.scan(outer, snp.zeros((9, 24)), xs)[1]

    xs = np.stack([X, X, X])
    half(f, target, on_overflow="raise")(xs, staged.freeze(planted(W, (..., 0), 1e-9)))
    xs[trip, 4] *= 1e-8
    result, _ = with_one_warning(half(f, target), xs, W)
    assert relative_error(result[trip, 4], 3 * xs[trip, 4] @ W) < 1e-5


@on_each_target
def test_a_branch_not_taken_is_no_alarm(target):
    def f(x, w):
        x = staged.full_precision(product)(x, np.eye(40, dtype=np.float32))
        y = snp.exp(x - x) * x
        return staged.cond(x.max() < 9, lambda: x @ w + y @ w, lambda: x[:, :24]), y

    f, x = half(f, target), planted(X, (0, 0), 1e5)
    assert_same(f(x, W), (x[:, :24], x))
    with_one_warning(f, -np.abs(x), W)


@on_the_quicker_targets
@pytest.mark.parametrize("constant", [1e5, 1e-8])
@pytest.mark.parametrize("make", [snp.full, lambda shape, c: snp.arange(1.0, 41)[:, None] * c])
def test_constants_are_checked(target, make, constant):
    def f(x):
        return x @ make((40, 24), constant)

    assert_same(with_one_warning(half(f, target), X)[0], f(X), 1e-5, terms=np.inf)


@on_the_quicker_targets
def test_weights_that_pass_through_a_loop_are_checked(target):
    def f(w, x, trips):
        return x @ staged.scan(lambda w, _: (w + x[0, 0] * 0, None), w, length=trips)[0]

    for trips in 0, 2:
        compiled = half(f, target, static_argnums=2, on_overflow="raise")
        compiled(staged.freeze(W), X, trips)
        with pytest.raises(RangeError, match="1e-09"):
            compiled(staged.freeze(planted(W, (..., 3), 1e-9)), X, trips)


@on_the_quicker_targets
def test_attention_is_guarded_within_its_blocks(target):
    f, q = half(nn.dot_product_attention, target), normal(1, 30, 2, 8)
    scaled = half(lambda q: nn.softmax(q[0, :, 0] @ q[0, :, 1].T) * 1e-6 @ q[0, :, 0], target)
    assert "matmul:1 underflows" in with_one_warning(scaled, q)[1]
    assert "matmul:1 overflows" in with_one_warning(f, q, q, q * 1e5)[1]


@on_the_quicker_targets
def test_a_tiny_gradient_needs_no_loss_scaling(target):
    def loss(w, x):
        return snp.sum(snp.tanh(x @ w) @ w.T) * 1e-9

    w = W / 8
    expected = staged.grad(loss)(w, X)
    assert (
        relative_error(with_one_warning(half(staged.grad(loss), target), w, X)[0], expected) < 2e-3
    )
    narrow = staged.compile(staged.grad(staged.mixed_precision(loss, "float16")), target=target)
    assert 1e-5 < relative_error(narrow(w, X), expected) < 2e-3
    assert 1e-5 < relative_error(staged.grad(half(loss, target))(w, X), expected) < 2e-3


@on_each_target
def test_bfloat16_overflows_only_at_the_very_top(target):
    f = staged.compile(product, target=target, precision="bfloat16")
    x = planted(planted(X, 1, 1e-30), 2, 1e30)
    assert relative_error(f(x, W)[1], np.float64(x[1]) @ W) < 1e-2
    x, w = planted(X, (0, 0), np.finfo(np.float32).min), W / 100
    assert np.isfinite(with_one_warning(f, x, w)[0]).all()


def test_a_compiled_stage_widens_too():
    x = planted(X, (0, 0), 1e5)
    assert_same(
        with_one_warning(half(product).lower(x, W).compile(), x, W)[0], x @ W, 1e-6, terms=32
    )


def test_threads_that_overflow_together_warn_once():
    f, x, results = half(product), planted(X, (0, 0), 1e5), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        threads = [threading.Thread(target=lambda: results.append(f(x, W))) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(caught) == 1
    assert_same(results, [x @ W] * 6, 1e-6, terms=32)


@on_the_quicker_targets
@pytest.mark.parametrize("frozen", [np.asarray, staged.freeze])
def test_each_member_of_a_batched_convolution_has_rows_of_its_own(target, frozen):
    x, filters = np.ones((2, 1, 3, 8, 8), "f"), np.ones((2, 4, 3, 3, 3), "f")
    x[1] *= 1e-9
    result, _ = with_one_warning(half(staged.vmap(nn.conv), target), x, frozen(filters))
    assert_same(result[1], np.full((1, 4, 6, 6), 2.7e-8, "f"), 1e-6)


def test_so_it_has_under_nested_batching_and_in_a_transposed_convolution():
    x = planted(normal(2, 3, 1, 4, 5), (1, 2), 1e-9)
    for function, filters in (nn.conv, (2, 3, 6, 4, 3)), (nn.conv_transpose, (2, 3, 4, 6, 3)):
        with pytest.raises(RangeError, match="1e-09"):
            half(staged.vmap(staged.vmap(function)), on_overflow="raise")(x, normal(*filters))


@on("cpu", long=["vulkan", "hexagon"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, w: (a @ w).astype("f") / 64,
        lambda a, w: a @ w / 64,
        lambda a, w: (snp.einsum("ij,jk->ki", a, w) + 1).mean() / 64,
        lambda a, w: nn.conv(a[None], w.T[None], w[0, :1]) / 64,
        lambda a, w: (a @ w / 4096) @ w[:2] * 0.8,
        lambda a, w: staged.fori_loop(0, 1, lambda i, y: (a + y[0, 0] * 0) @ w / 64, a[:, :2]),
    ],
)
def test_a_product_that_was_written_in_float16_is_guarded_where_it_is_rounded(target, function):
    a, w = np.full((2, 64), 40, np.float16), np.full((64, 2), 40, np.float16)
    with pytest.raises(RangeError, match="overflows float16"):
        half(function, target, on_overflow="raise")(a, w)
    result, _ = with_one_warning(half(function, target), a, w)
    assert result.dtype == (unguarded := staged.compile(function)(a, w)).dtype
    assert np.isinf(unguarded).all()
    assert relative_error(result, function(np.float32(a), np.float32(w))) < 1e-3
    half(function, target, on_overflow="raise")(a / 8, w)
