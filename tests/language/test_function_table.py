"""The values, derivatives and batching of each expression in the table, against JAX's."""

import inspect
import re

import jax
import ml_dtypes
import numpy as np
import optree
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import staged
from staged.ir import dtypes
from tests import cpu_only
from tests.harness import (
    ALL_DTYPES,
    FEWER_EXAMPLES,
    NARROW_FLOATS,
    PROFILE,
    TARGETS,
    assert_same,
    has_float64,
    mostly_long,
    on,
)
from tests.language.function_table import JAX, OURS, TABLE, TRACED_ONLY, differs_by_design, evaluate

each_group = pytest.mark.parametrize("group", TABLE)
#: CI has time for these, and the algorithms have tests of their own.
_QUICK = [group for group in TABLE if group not in ("solving", "decompositions", "sets", "fourier")]
_CORE = "exponentials", "binary", "shapes", "reductions", "products", "indexing", "convolution"
most_groups = pytest.mark.parametrize("group", mostly_long(TABLE, *_QUICK))
core_groups = pytest.mark.parametrize("group", mostly_long(TABLE, *_CORE))
# A failure names its expression, so shrinking would add little to its minutes of compiling.
few = settings(max_examples=FEWER_EXAMPLES // 10, phases=[Phase.explicit, Phase.generate])
fewer = settings(few, max_examples=(few.max_examples + 1) // 2)
#: Expressions that add terms of both signs, as every derivative does. The rest must be right in
#: each element's own last digits, however small it is.
_SUMS = re.compile(
    r"sum|mean|trace|var|std|_norm|matmul|dot|inner|@|conv|avg_pool|bilinear|linspace|\]\.add"
    r"|logaddexp|log_softmax|gelu|hard_si|fft|la\.|interp|quantile|percentile|median|correlate|han|hamm|t\.|r\.|1j"
)
SEEDS = st.integers(0, 999)


def shapes(least):
    return st.tuples(*(st.sampled_from([*sizes, least]) for sizes in ([3, 2, 5], [8, 2, 3, 17])))


def draw_arrays(shape, dtype, seed, special=False):
    """Floats are exact in bfloat16, and off the round numbers where derivatives jump."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    sizes = {"x": shape, "y": shape, "z": (3, *shape), "w": (6, 2, 3, 2)}
    sizes["image"] = (2, 4, shape[0] + 3, shape[1] % 5 + 2)
    arrays = {}
    for at, (name, size) in enumerate(sizes.items()):
        steps = np.resize(random.permutation(np.arange(-63, 64)), size)
        if dtypes.is_float(dtype):  # No element of x equals one of y.
            arrays[name] = ((4 * steps + 1 + at % 2 * 2) / 128).astype(dtype)
        else:
            steps = np.abs(steps) if dtype.kind == "u" else steps
            arrays[name] = steps > 0 if dtype.kind == "b" else (steps // 8 | 1).astype(dtype)
        if special and dtypes.is_float(dtype) and name in "xz" and steps.size:
            arrays[name].flat[random.integers(steps.size, size=4)] = np.nan, np.inf, -np.inf, 0
    spread = 4 * np.diag(np.arange(2, 7)) + random.integers(0, 2, (2, 5, 5))
    arrays["s"] = (
        spread.astype(dtype) if dtype.kind != "b" else np.stack([np.eye(5, dtype=bool)] * 2)
    )
    return {**arrays, "i": random.integers(-4, 5, shape).astype(np.int32)}


def results(expressions, transform, framework, arrays):
    spaces = OURS if framework is staged else JAX
    return {
        text: transform(framework, lambda given, text=text: evaluate(text, spaces, given), arrays)
        for text in expressions
    }


def jax_takes(expression, transform, arrays):
    try:
        jax.eval_shape(lambda given: results([expression], transform, jax, given), arrays)
    except (TypeError, ValueError, IndexError, ZeroDivisionError, NotImplementedError):
        return False
    return True


def compare(group, transform, arrays, targets):
    """Whatever JAX takes must work here, with the same shapes, dtypes and values."""
    dtype = arrays["x"].dtype
    with jax.enable_x64(dtype.itemsize == 8):
        taken = [text for text in TABLE[group] if jax_takes(text, transform, arrays)]
        if dtype == np.float32 and min(arrays["x"].shape) > 1:
            assert taken == TABLE[group] or group == "logic"  # Bitwise functions take no floats.
        taken = [text for text in taken if not differs_by_design(text, arrays["x"])]
        expected = jax.jit(lambda given: results(taken, transform, jax, given))(arrays)

    def ours(given):
        return results(taken, transform, staged, given)

    failures = []
    for target in targets:
        with np.errstate(all="ignore"):
            actual = (staged.compile(ours, target=target) if target else ours)(arrays)
        for text in taken:
            pairs = zip(*(optree.tree_leaves(r[text]) for r in (actual, expected)), strict=True)
            terms = 8 if transform is _derivatives or _SUMS.search(text) else 0
            try:
                for got, wanted in pairs:
                    assert_matches(np.asarray(got), np.asarray(wanted), dtype, terms)
            except AssertionError as error:
                failures.append(f"{text} on {target or 'NumPy'}: {error}")
    assert not failures, "\n".join(failures)


def assert_matches(got, wanted, dtype, terms):
    if dtype.itemsize == 8 and got.dtype.itemsize == 4:  # In 64-bit mode JAX's defaults grow too.
        wanted = wanted.astype(got.dtype) if wanted.dtype.kind == got.dtype.kind else wanted
    # JAX rounds narrow floats at each step of a formula, where staged rounds once.
    narrow = [its for its in (dtype, got.dtype) if its in NARROW_FLOATS]
    steps = [4 * float(ml_dtypes.finfo(its).eps) for its in narrow]
    assert_same(got, wanted, max([1e-12 if got.dtype == np.float64 else 1e-5, *steps]), terms)


def _value(framework, f, arrays):
    return f(arrays)


@most_groups
@few
@given(shapes(0), st.sampled_from(ALL_DTYPES), SEEDS, st.booleans())
@example((3, 17), dtypes.FLOAT32, 0, True)
@example((0, 3), dtypes.FLOAT32, 0, False)
def test_values(group, shape, dtype, seed, special):
    # A software driver and an emulator are slow, so they get only the examples with most to show.
    least = "minimum-with-float64" if dtype.itemsize == 8 else "minimum"  # Integers divide in it.
    slowest = ["hexagon", least] * (PROFILE == "long")
    is_shown = special and not cpu_only.is_chosen
    slow = ["vulkan", *slowest] * (is_shown and (dtype.itemsize < 8 or has_float64("vulkan")))
    targets = ["cpu", *(TARGETS[name] for name in slow), *[None] * (group not in TRACED_ONLY)]
    compare(group, _value, draw_arrays(shape, dtype, seed, special), targets)


@on(long=["desktop", "mobile", "minimum", "hexagon", "hvx-scalarised"])
@each_group
def test_values_on_the_other_targets(target, group):
    compare(group, _value, draw_arrays((3, 17), np.float32, 0, special=True), [target])


@pytest.mark.long
@each_group
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=dtypes.name)
def test_values_in_every_dtype(group, dtype):
    for shape in (3, 8), (2, 0):
        compare(
            group,
            _value,
            draw_arrays(shape, dtype, 0),
            [TARGETS[name] for name in ("cpu", "vulkan", "hexagon")],
        )


@pytest.mark.long
@each_group
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=dtypes.name)
def test_values_in_every_dtype_on_opencl(group, dtype):
    compare(group, _value, draw_arrays((3, 8), dtype, 0), [TARGETS["opencl"]])


def _derivatives(framework, f, arrays):
    floats = {name: x for name, x in arrays.items() if name != "i"}

    def of_floats(given):
        leaves = optree.tree_leaves(f({**arrays, **given}))
        return [leaf for leaf in leaves if leaf.dtype in map(np.dtype, "fdFD")]

    values, pull = framework.vjp(of_floats, floats)
    # Bounded, or the diagonal of `s` would give large terms that cancel in a QR's derivative.
    tangents = {name: (x * x - 1) / (x * x + 1) for name, x in floats.items()}
    pushed = framework.jvp(of_floats, (floats,), (tangents,))
    # Of no one frequency, or the gradient of a softmax, a norm or an FFT would cancel to rounding.
    waves = [np.float32(np.cos(np.arange(x.size) ** 2)).reshape(x.shape) for x in values]
    return pushed[1], pull([value * wave + wave for value, wave in zip(values, waves, strict=True)])


def compare_derivatives(group, arrays):
    if group in ("exponentials", "angles"):  # Within every function's domain.
        arrays["x"] = np.abs(arrays["x"]) / 3 + 0.05
    compare(group, _derivatives, arrays, ["cpu"])


@core_groups
@fewer
@given(shapes(2), SEEDS)
def test_derivatives(group, shape, seed):
    compare_derivatives(group, draw_arrays(shape, np.float32, seed))


@pytest.mark.long
@each_group
@fewer
@given(shapes(2), SEEDS)
def test_derivatives_to_twelve_digits(group, shape, seed):
    """Tells a wrong rule from a seed on which float32 cancels, as it can in JAX too."""
    compare_derivatives(group, draw_arrays(shape, np.float64, seed))


@pytest.mark.parametrize("group", mostly_long(TABLE, "shapes", "products", "reading", "writing"))
@fewer
@given(
    shapes(2), SEEDS, st.sets(st.sampled_from(["x", "y", "z", "i", "w", "s", "image"]), max_size=6)
)
def test_batching(group, shape, seed, shared):
    members = [draw_arrays(shape, np.float32, seed + at) for at in range(2)]
    axes = {name: None if name in shared else 0 for name in members[0]}
    arrays = {n: x if n in shared else np.stack([x, members[1][n]]) for n, x in members[0].items()}
    compare(group, lambda framework, f, given: framework.vmap(f, (axes,))(given), arrays, ["cpu"])


def test_the_table_calls_every_function():
    called = set()

    class Watched:
        def __init__(self, module):
            self._module = module

        def __getattr__(self, name):
            called.add(value := getattr(self._module, name))
            return Watched(value) if inspect.ismodule(value) else value

    def everything(floats, integers):
        spaces = {name: Watched(module) for name, module in OURS.items()}
        for group, expressions in TABLE.items():
            for text in expressions:
                evaluate(text, spaces, integers if group == "logic" else floats)

    staged.compile(everything).trace(*(draw_arrays((3, 5), d, 0) for d in (np.float32, np.int32)))
    modules = *(x for x in OURS.values() if x is not staged), staged.numpy.fft
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    ours = {n: f for n, f in public.items() if inspect.isfunction(f) and "staged" in f.__module__}
    uncalled = {name for name, function in ours.items() if function not in called}
    assert uncalled == {"broadcast_shapes", "can_cast", "from_dlpack", "isdtype"}


def test_functions_that_take_no_traced_array():
    snp, x = staged.numpy, np.arange(3.0)
    assert snp.can_cast("int8", "float16") and not snp.can_cast("float32", "int64")
    assert snp.isdtype("bfloat16", "real floating") and not snp.isdtype("bool", ("numeric",))
    assert_same(snp.from_dlpack(x), x)
