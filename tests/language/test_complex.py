"""Complex numbers: every function of the table on them, and their way in and out of a call."""

import jax
import numpy as np
import optree
import pytest

import staged
import staged.numpy as snp
from staged.errors import DTypeError, StagedError
from tests.harness import (
    ALL_DTYPES,
    assert_same,
    check,
    dtypes_on,
    mostly_long,
    normal,
    on,
    on_each_target,
)
from tests.language.function_table import TABLE
from tests.language.test_function_table import _derivatives, _value, draw_arrays, jax_takes, results
from tests.varying import check_varying

#: What JAX computes on complex numbers and staged refuses, as docs/jax.md says.
REFUSED = (
    "max", "min", "sort", "clip", "less", "greater", "<", ">", "top_k", "unique", "quantile",
    "median", "rint", "percentile", "asin", "acos", "atan", "deg", "logaddexp", "nn.",
    "].multiply", "interp",
)  # fmt: skip


def waves(*shape, dtype=np.complex64, seed=0):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 1)).astype(dtype)


def complex_arrays():
    real, imag = (draw_arrays((3, 5), np.float32, seed) for seed in (0, 1))
    imag["s"] = imag["s"] / 4
    return {n: x if n == "i" else np.complex64(x + 1j * imag[n]) for n, x in real.items()}


def from_jax(text, transform, arrays):
    run = jax.jit(lambda x: results([text], transform, jax, x))
    found = run(arrays)
    if transform is not _derivatives or "la." not in text:
        return found
    # JAX's own derivatives of factors are off by up to 4e-4 in complex64.
    with jax.enable_x64():
        exact = run({n: x if n == "i" else np.complex128(x) for n, x in arrays.items()})
        return optree.tree_map(lambda x, like: np.asarray(x, like.dtype), exact, found)


@pytest.mark.filterwarnings("ignore:Casting from complex:DeprecationWarning")  # JAX's.
@pytest.mark.parametrize("transform", mostly_long([_value, _derivatives], _value))
@pytest.mark.parametrize(
    "group", mostly_long([x for x in TABLE if x != "random"], "binary", "products", "complex")
)
def test_the_table_gives_the_result_of_jax_or_refuses(group, transform):
    arrays, failures = complex_arrays(), []
    for text in (text for text in TABLE[group] if jax_takes(text, transform, arrays)):
        if transform is _derivatives and "sign(" in text:  # JAX takes that derivative as 0.
            continue
        try:
            found = staged.compile(lambda x, text=text: results([text], transform, staged, x))(
                arrays
            )
        except StagedError as error:
            is_known = isinstance(error, DTypeError) and any(part in text for part in REFUSED)
            failures += [] if is_known else [f"{text}: {error}"]
            continue
        wanted = from_jax(text, transform, arrays)
        try:
            assert_same(optree.tree_leaves(found), optree.tree_leaves(wanted), 2e-5, terms=50)
        except AssertionError as error:
            failures.append(f"{text}: {error}")
    assert not failures, "\n".join(failures)


@on_each_target
def test_functions_on_the_axes_and_at_extreme_sizes(target):
    sizes = [0, 1e-20, 0.3, 1, 1.001, 7, 1e20]
    parts = np.float32([*sizes, *(-size for size in sizes[1:])])
    z = np.complex64(parts[:, None] + 1j * parts)
    small = z[(abs(z) < 10)]

    def f(z, small):
        anywhere = [
            snp.abs(z),
            snp.sqrt(z),
            snp.log(z + (z == 0)),
            1 / (z + (z == 0)),
            snp.tanh(z.real + 1j),
        ]
        names = ["exp", "expm1", "sin", "cos", "tan", "sinh", "cosh"]
        return (
            anywhere,
            [getattr(snp, name)(small) for name in names],
            snp.log1p(small / 8),
            small**1.5,
        )

    check(f, z, small, target=target, tolerance=4e-6, terms=1e-30)


@on("cpu", "vulkan", "minimum", long=["hexagon"])
def test_loops_branches_and_updates(target):
    def f(xs, flag):
        state, ys = staged.scan(lambda c, x: (c * (0.5 + 0.5j) + x, c.conj()), xs[0] * 0, xs)
        state = staged.cond(flag, lambda: state * 1j, lambda: state)
        state = staged.while_loop(lambda s: abs(s).max() < 50, lambda s: s * (1 + 1j), state)
        return state, ys.at[1].add(1j)[::-1], snp.prod(xs, 0), snp.concatenate([xs, xs.real])

    for dtype in (
        dtypes_on(target, [np.float32, np.float64])
        if "minimum" not in repr(target)
        else [np.float32]
    ):
        check(
            f,
            waves(7, 19, dtype=np.result_type(dtype, 1j)),
            True,
            target=target,
            tolerance=1e-5,
            terms=8,
        )


@on("cpu", "vulkan")
def test_arrays_stay_on_the_device_and_are_donated(target):
    z = waves(33)
    step = staged.compile(lambda z, turn: z * turn, target=target, donate_argnums=0)
    kept = step(step(staged.device_put(z, target), 1j), 1j)
    assert isinstance(kept, staged.DeviceArray) and kept.dtype == np.complex64
    assert_same(np.asarray(kept), -z)
    assert_same(
        np.asarray(staged.compile(snp.conj, target=target, results="device")(kept)), -z.conj()
    )


def test_frozen_strided_and_varying_arguments():
    w, z = waves(6, 5), waves(8, 12, seed=2)[::2, ::2]
    assert_same(staged.compile(snp.matmul)(z, staged.freeze(w)), z @ w, 1e-5, terms=8)
    assert_same(staged.compile(lambda w: w.conj())(staged.freeze(w)), w.conj())
    calls = [(waves(n, 6),) for n in (5, 1, 20)]
    check_varying(
        lambda z: (snp.exp(z) @ w, z.prod(0)), ("n<=20, _",), calls, tolerance=1e-4, terms=8
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_a_varying_size_makes_complex_numbers(dtype, tolerance):
    def f(x):
        n = x.shape[0]
        return x * (1j * n) + 2j / n, x * abs(n - 3j), x * (n * np.complex64(2j)) ** 2

    compiled = staged.compile(f, shapes=("n<=20",))
    for x in (normal(n).astype(dtype) for n in (5, 7, 20)):
        assert_same(compiled(x), f(x), tolerance, terms=1)
    assert compiled.cache_info().misses == 1


def test_promotion_follows_jax():
    for dtype in (*ALL_DTYPES, np.complex64, np.complex128):
        x = np.ones(2, dtype)
        with jax.enable_x64(x.itemsize >= 8 and dtype != np.complex64):
            for other in 1j, 2.0, np.ones(2, np.complex64):
                assert snp.add(x, other).dtype == jax.numpy.add(x, other).dtype, (dtype, other)


def test_a_precision_keeps_complex_products_in_32_bits():
    z = waves(16, 16, dtype=np.complex128)
    f = staged.compile(lambda z: z @ z, precision="float16")
    assert_same(f(z), z @ z, 1e-5, terms=30)
    assert "float16" not in f.lower(z).as_text("main") and "float64" not in f.lower(z).as_text(
        "simplify"
    )


def test_gradients_follow_the_convention_of_jax():
    z = np.complex64(3 + 4j)
    assert_same(staged.grad(lambda z: abs(z) ** 2)(z), np.complex64(6 - 8j), 1e-6)
    assert_same(staged.grad(snp.abs)(np.complex64(0)), np.complex64(0))
    assert_same(staged.grad(lambda z: z**2, holomorphic=True)(z), 2 * z)
    with pytest.raises(DTypeError, match="holomorphic=True"):
        staged.grad(lambda z: z**2)(z)
