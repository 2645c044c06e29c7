"""Concatenations, padding and gathers, whose quick paths depend on where a vector falls."""

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import nn
from tests.harness import (
    assert_same,
    check,
    given_on_target,
    lowering_of,
    normal,
    on,
    small_integers,
)
from tests.varying import check_varying, compilations

on_targets = on("cpu", "vulkan", long=["hexagon", "minimum", "baseline", "avx2"])


@on_targets
@given_on_target(
    st.lists(st.integers(0, 40), min_size=2, max_size=14), st.integers(0, 2), share=0.4
)
def test_concatenating_any_parts(target, lengths, axis):
    parts = [normal(*np.insert([3, 17], axis, n), seed=at) for at, n in enumerate(lengths)]
    check(lambda *x: snp.concatenate([x[0] * 2, *x[1:]], axis) + 1, *parts, target=target)


def test_many_parts_share_a_kernel_run_together_and_clear_nothing():
    lowering = lowering_of(staged.compile(snp.concatenate).lower([normal(50, 8)] * 200))
    steps = lowering.program.steps
    assert len(lowering.functions) == 1 and len(steps) == 200 and lowering.program.arena_bytes == 0
    assert sum(not step.joins for step in steps) == 4


@on("cpu", "vulkan")
def test_many_parts_in_a_loop_under_the_guard_and_then_updated(target):
    def trip(x, step):
        joined = snp.concatenate([x[at::12] @ normal(4, 4) + step for at in range(12)]).at[3].add(1)
        return snp.tanh(joined), joined.sum()

    def f(x, steps):
        return staged.scan(trip, x, steps)

    check(f, normal(48, 4), normal(3), target=target, precision="float16", tolerance=1e-2, terms=10)


def test_many_parts_of_sizes_that_vary():
    def f(x):
        return snp.concatenate([x[at:] * at for at in range(10)] + [x.sum(0, keepdims=True)])

    calls = [(small_integers(n, 19),) for n in (30, 1, 9, 10)]
    assert compilations(check_varying(f, ("n<=30, _",), calls)) == 1


@on_targets
@given_on_target(
    st.sampled_from(["reflect", "symmetric", "wrap", "edge", "constant"]),
    st.lists(
        st.tuples(st.integers(1, 50), st.integers(0, 20), st.integers(0, 20)),
        min_size=1,
        max_size=3,
    ),
    share=0.5,
)
def test_padding(target, mode, axes):
    x, widths = normal(*(size for size, *_ in axes)), [pair for _, *pair in axes]
    assert_same(
        staged.compile(lambda x: snp.pad(x, widths, mode), target=target)(x),
        np.pad(x, widths, mode),
    )


@on("cpu", long=["avx2", "hexagon"])
@pytest.mark.parametrize("mode", ["reflect", "edge", "constant"])
def test_padding_long_rows(target, mode):
    def f(x):
        padded = snp.pad(x, [(1, 1), (511, 700)], mode)
        return padded, padded[1, 3:-1001] * 2, snp.concatenate([x[:, :5], x, x[:, 7:] + 1], 1)

    check(f, normal(3, 9003), target=target)
    check_varying(f, ("_, n<=20000",), [(normal(3, n),) for n in (9001, 800, 1025, 20000)])


@on("cpu", long=["avx2", "baseline"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.float64])
def test_gathers_that_mostly_count_up(target, dtype):
    def f(x, starts):
        return x[starts[:, None] + snp.arange(70)], x[::-1], x[1::2], x[snp.arange(100) % 37]

    check(
        f,
        small_integers(200, dtype=dtype),
        np.int32([-300, -20, 0, 5, 150, 2**31 - 9]),
        target=target,
    )


@on("cpu", "vulkan")
@pytest.mark.parametrize(
    ("window", "stride", "channels", "groups"),
    [(3, 2, 32, 1), (5, 3, 2, 1), (1, 2, 4, 1), (2, 3, 4, 4), (7, 2, 33, 1)],
)
def test_the_input_gradient_of_a_strided_convolution(target, window, stride, channels, groups):
    x, w = small_integers(2, channels, 11, 9), small_integers(4, channels // groups, window, window)

    def reference(x):
        return jax.lax.conv_general_dilated(
            x, w, (stride,) * 2, [(1, 2)] * 2, feature_group_count=groups
        )

    def f(x, w):
        y, pull = staged.vjp(
            lambda x: nn.conv(x, w, stride=stride, padding=[(1, 2)] * 2, groups=groups), x
        )
        return pull(y)

    y, pull = jax.vjp(reference, x)
    for filters in w, staged.freeze(w):
        assert_same(staged.compile(f, target=target)(x, filters), pull(y))


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_transposed_convolution_is_one_site_and_multiplies_no_zeros(precision):
    f = staged.compile(lambda x, w: nn.conv_transpose(x, w, stride=2), precision=precision)
    x, w = small_integers(1, 8, 20, 20), small_integers(8, 32, 3, 3)
    products = [x.kernel for x in lowering_of(f.lower(x, w)).launches if x.kernel.panel]
    assert sum(kernel.flops for kernel in products) == 2 * 21 * 21 * w.size
    assert_same(f(x, w), nn.conv_transpose(x, w, stride=2))
    assert len(staged.precision_report(f, x, w).sites) == 1
