"""Sorts and `top_k` around the sizes of a vector, a kernel's line and a merge, against NumPy."""

import numpy as np
import pytest
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import nn
from tests.harness import ALL_DTYPES, assert_same, dtypes_on, given_on_target, mostly_long, on
from tests.varying import check_varying, compilations

on_targets = on(
    "cpu",
    "vulkan",
    long=["desktop", "mobile", "minimum", "hexagon", "baseline", "avx2", "neon-tiles"],
)


def tied(shape, dtype=np.float32, spread=1000):
    """With many ties, and with both zeros and NaN of either sign where the dtype has them."""
    random = np.random.default_rng(shape)
    x = random.integers(-spread, spread, shape).astype(dtype)
    if np.dtype(dtype).kind in "fV" and x.size:
        for value in [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40] * 2:
            x.flat[random.integers(x.size)] = value
    elif np.dtype(dtype).kind in "iu" and x.size:
        x.flat[random.integers(x.size, size=2)] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return x


def order_of(x, descending):
    x = x.astype(np.float32) if x.dtype.kind == "V" else x
    if descending:
        return np.int32(x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1])
    return np.int32(np.argsort(x, kind="stable"))


def check_sorts(x, descending, target):
    def f(x):
        return snp.sort(x, descending=descending), snp.argsort(x, descending=descending)

    values, order = staged.compile(f, target=target)(x)
    wanted = np.take_along_axis(x, order_of(x, descending), -1)
    assert_same(order, order_of(x, descending))
    assert_same(values, wanted, terms=1e-30, tolerance=1e-7 * (x.dtype.kind == "V"))
    if x.dtype.kind == "f":
        assert_same(np.signbit(values[values == 0]), np.signbit(wanted[wanted == 0]))


@on_targets
@pytest.mark.parametrize(
    "shape",
    mostly_long(
        [(5, 2), (3, 3), (40, 17), (2, 129), (1024,), (3, 1025), (8193,), (2, 30000)],
        (40, 17),
        (2, 30000),
    ),
)
def test_lengths(target, shape):
    check_sorts(tied(shape), shape[-1] % 2 == 1, target)


@on("cpu", long=["vulkan", "avx2", "desktop"])
@given_on_target(
    st.sampled_from(ALL_DTYPES),
    st.integers(0, 3),
    st.integers(0, 300) | st.integers(8000, 20000),
    st.booleans(),
    share=0.4,
)
def test_any_dtype(target, dtype, rows, length, descending):
    if dtypes_on(target, [dtype]):
        check_sorts(tied((rows, length), dtype), descending, target)


@pytest.mark.long
@on("cpu", "vulkan")
@pytest.mark.parametrize("spread", [1, 10**7])
def test_millions(target, spread):
    check_sorts(tied((3_000_001,), spread=spread), False, target)


@on("cpu", "vulkan", long=["hexagon", "minimum"])
@pytest.mark.parametrize(
    "shape, count", [((3, 5000), 1), ((50257,), 50), ((2, 1024), 8), ((700,), 300)]
)
@pytest.mark.parametrize("spread", mostly_long([2, 10**6], 2))
def test_top_k_gives_ties_to_the_first(target, shape, count, spread):
    x = tied(shape, spread=spread)
    order = order_of(x, descending=True)[..., :count]
    found = staged.compile(lambda x: nn.top_k(x, count), target=target)(x)
    assert_same(found, (np.take_along_axis(x, order, -1), order))


def test_top_k_of_the_least_values_names_real_positions():
    _, order = staged.compile(lambda x: nn.top_k(x, 5))(np.full(1001, -np.inf, "f"))
    assert order.tolist() == [0, 1, 2, 3, 4]


@on("cpu", long=["vulkan"])
def test_one_compilation_sorts_any_length(target):
    calls = [(tied((2, length)),) for length in (20000, 5, 4096, 4097, 300, 12289)]
    f = check_varying(
        lambda x: (snp.sort(x), *nn.top_k(x, 5)), ("_, n<=20000",), calls, target=target
    )
    assert compilations(f) == 1
