"""Every elementwise op and conversion, in every dtype, on each target's own instructions."""

import itertools

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged.ir import dtypes
from staged.ir.tracing import bind
from staged.ops import elementwise
from staged.targets.target import HexagonTarget, VulkanTarget
from tests.harness import (
    ALL_DTYPES,
    NARROW_FLOATS,
    TARGETS,
    assert_same,
    check,
    dtypes_on,
    on,
    on_each_instruction_set,
    on_each_target,
)

pytestmark = pytest.mark.each_driver
each_dtype = pytest.mark.parametrize("dtype", ALL_DTYPES, ids=dtypes.name)


def edge_values(dtype):
    if dtype == dtypes.BOOL:
        return np.array([False, True])
    if dtypes.is_integer(dtype):
        low, high = dtypes.extremes(dtype)
        values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 100, high // 3, high - 1, high]
        return np.array([value for value in values if value >= low], dtype)
    # float32 subnormals are left out: Vulkan devices may flush them.
    positive = [0, 1e-7, 6e-5, 0.1, 0.5, 1, 1.5, 2.5, 127.5, 256, 2049, 65504, 65520, 2.0**31]
    positive += [2.0**32, 2.0**63, 1e19, 1e20, np.inf]
    return dtypes.cast(np.array([*positive, *(-value for value in positive), np.nan]), dtype)


def assert_same_signs(actual, expected):
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual)[numbers], np.signbit(expected)[numbers])


@on_each_instruction_set
@each_dtype
def test_exact_ops_match_the_interpreter_bit_for_bit(target, dtype):
    ops = [snp.add, snp.multiply, snp.maximum, snp.minimum, snp.equal, snp.not_equal, snp.less]
    ops += [snp.less_equal, lambda x, y: snp.where(x > y, x, y), lambda x, y: abs(x)]
    if dtype != dtypes.BOOL:
        ops += [snp.subtract, lambda x, y: -x]
    if dtypes.is_float(dtype):
        ops += [lambda x, y: snp.floor(x), lambda x, y: snp.ceil(x), lambda x, y: x - x]
    else:
        ops += [snp.bitwise_and, snp.bitwise_or, snp.bitwise_xor, lambda x, y: ~x]
    if dtypes.is_integer(dtype):
        ops += [snp.floor_divide, snp.remainder, snp.left_shift, snp.right_shift]
    if dtypes.is_float(dtype):
        ops += [snp.floor_divide, snp.remainder, lambda x, y: snp.rint(x)]
        ops += [lambda x, y: snp.nextafter(snp.where(x == 0, 1, x), y), lambda x, y: snp.signbit(y)]
    x, y = np.meshgrid(edge_values(dtype), edge_values(dtype))
    check(lambda x, y: [op(x, y) for op in ops], x, y, target=target)


@on_each_instruction_set
@each_dtype
def test_conversions_match_the_interpreter_bit_for_bit(target, dtype):
    check(lambda x: [x.astype(to) for to in dtypes_on(target)], edge_values(dtype), target=target)


@on_each_target
@each_dtype
def test_a_cast_there_and_back_is_kept(target, dtype):
    check(
        lambda x: [x.astype(to).astype(dtype) for to in dtypes_on(target)],
        edge_values(dtype),
        target=target,
    )


def check_conversion_then_constant(target, source, dtype):
    """Drivers have rules that move an op to before a conversion, or simplify it for a constant."""
    ops = [snp.less, snp.greater, snp.less_equal, snp.equal, snp.maximum, snp.minimum]
    if dtypes.is_integer(dtype):
        ops += [snp.multiply, snp.floor_divide, snp.remainder, snp.right_shift, snp.bitwise_and]
    values = edge_values(dtype)
    constants = values[:: len(values) // 7 + 1]
    rows = np.tile(edge_values(source), (len(constants), 1))  # A shared conversion would be stored.

    def results(rows, op):
        return snp.stack([op(row.astype(dtype), c) for row, c in zip(rows, constants, strict=True)])

    for op in ops:
        check(lambda rows, op=op: results(rows, op), rows, target=target)


def test_a_widened_integer_meets_a_constant_on_vulkan():
    check_conversion_then_constant("vulkan", dtypes.INT32, dtypes.INT64)


@pytest.mark.long
@each_dtype
def test_every_conversion_meets_a_constant_on_vulkan(dtype):
    for source in dtypes_on("vulkan"):
        check_conversion_then_constant("vulkan", source, dtype)


@on_each_target
@each_dtype
def test_literals_of_every_dtype_go_through_the_emitter(target, dtype):
    values = edge_values(dtype)

    def pick(which):
        chosen = snp.zeros(which.shape, dtype)
        for position, value in enumerate(values):
            chosen = snp.where(which == position, snp.asarray(value, dtype), chosen)
        return chosen

    assert_same(staged.compile(pick, target=target)(np.arange(len(values), dtype=np.int32)), values)


@on_each_target
@pytest.mark.parametrize("constant", [0.0, -0.0, 1.0, np.inf, np.nan])
def test_arithmetic_with_a_special_literal_is_not_folded_away(target, constant):
    def f(x):
        return x * constant, x + constant, constant - x, snp.maximum(x, constant), constant / x

    check(f, np.array([np.nan, np.inf, -np.inf, 0, 2, -2], np.float32), target=target)


on_the_native_instruction_sets = on(
    "cpu", "avx2", "baseline", "vulkan", "minimum-with-float64", long=["hexagon", "hvx-scalarised"]
)


def _halfway_cases(narrow, wide):
    """Every value of a 16-bit format, each midpoint between neighbours, and those beside it."""
    with np.errstate(all="ignore"):
        exact = dtypes.cast(np.arange(2**16, dtype=np.uint16).view(narrow), dtypes.FLOAT64)
        middle = ((exact[:-1] + exact[1:]) / 2).astype(wide)
        beside = [np.nextafter(middle, wide.type(end)) for end in (-np.inf, np.inf)]
        values = np.concatenate([exact.astype(wide), middle, *beside])
        return values[~((np.abs(values) < 1e-37) & (values != 0))]


@on_the_native_instruction_sets
@pytest.mark.parametrize("narrow", NARROW_FLOATS, ids=dtypes.name)
@pytest.mark.parametrize("wide", [dtypes.FLOAT32, dtypes.FLOAT64], ids=dtypes.name)
@pytest.mark.parametrize("whole_vectors", [True, False])
def test_narrowing_rounds_as_numpy_does(target, narrow, wide, whole_vectors):
    values = _halfway_cases(narrow, wide)
    values = values[: len(values) // 4 * 4 - (not whole_vectors)]
    with np.errstate(all="ignore"):
        expected = values.astype(narrow)
        widened = expected.astype(wide)
    f = staged.compile(
        lambda x, stored: (x.astype(narrow), x.astype(narrow).astype(wide), stored.astype(wide)),
        target=target,
    )
    actual = f(values, expected)
    assert_same(actual, (expected, widened, widened))
    assert_same_signs(actual[1], widened)


def _erf(x):
    return bind(elementwise.erf, x)


FUNCTIONS = {
    "exp": (snp.exp, np.exp),
    "expm1": (snp.expm1, np.expm1),
    "log": (snp.log, np.log),
    "log1p": (snp.log1p, np.log1p),
    "tanh": (snp.tanh, np.tanh),
    "sin": (snp.sin, np.sin),
    "cos": (snp.cos, np.cos),
    "tan": (snp.tan, np.tan),
    "atan": (snp.atan, np.arctan),
    "asin": (snp.asin, np.arcsin),
    "acos": (snp.acos, np.arccos),
    "sinh": (snp.sinh, np.sinh),
    "cosh": (snp.cosh, np.cosh),
    "asinh": (snp.asinh, np.arcsinh),
    "acosh": (snp.acosh, np.arccosh),
    "atanh": (snp.atanh, np.arctanh),
    "exp2": (snp.exp2, np.exp2),
    "hypot": (lambda x: snp.hypot(x, x[::-1]), lambda x: np.hypot(x, x[::-1])),
    "atan2": (lambda x: snp.atan2(x, x[::-1]), lambda x: np.arctan2(x, x[::-1])),
    "log2": (snp.log2, np.log2),
    "log10": (snp.log10, np.log10),
    "sqrt": (snp.sqrt, np.sqrt),
    "erf": (_erf, lambda x: _erf(x.astype(np.float64))),
}
each_wide_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def _arguments(dtype, count):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    signs = random.choice([-1, 1], count)
    parts = [
        signs * 2.0 ** random.uniform(info.minexp + 1, info.maxexp - 1, count),
        signs * 2.0 ** random.uniform(-12, 4, count),
        random.uniform(-1.1, 1.1, count) * np.log(info.max),
        random.uniform(-7, 7, count),
        1 + random.uniform(-1e-3, 1e-3, count),
        np.arange(count) * (np.pi / 2),
        [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, -info.max, info.tiny],
    ]
    return np.concatenate(parts).astype(dtype)


def assert_within_4_ulp(actual, precise, target):
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = precise.astype(actual.dtype)
        special = ~np.isfinite(rounded) | (precise == 0)
        np.testing.assert_array_equal(actual[special], rounded[special])
        assert_same_signs(actual[special], rounded[special])
        error = np.abs(actual - precise) / np.spacing(np.minimum(np.abs(rounded), info.max / 2))
    if isinstance(target, VulkanTarget):  # It may flush a subnormal result.
        special |= (np.abs(precise) < info.tiny) & (actual == 0)
    assert error[~special].max() <= 4


@on_the_native_instruction_sets
@each_wide_float
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("count", [20_000, pytest.param(2_000_000, marks=pytest.mark.long)])
def test_transcendentals_are_within_4_ulp(target, dtype, name, count):
    ours, reference = FUNCTIONS[name]
    x = _arguments(dtype, count // 100 if isinstance(target, HexagonTarget) else count)
    with np.errstate(all="ignore"):
        precise = reference(x.astype(np.longdouble))
    assert_within_4_ulp(staged.compile(ours, target=target)(x), precise, target)


@on_the_native_instruction_sets
@each_wide_float
def test_power_is_within_4_ulp(target, dtype):
    random, limit = np.random.default_rng(0), np.log(np.finfo(dtype).max)
    x = np.concatenate([random.uniform(0.5, 2, 50_000), np.exp(random.uniform(-80, 80, 50_000))])
    y = random.uniform(-limit, limit, len(x)) / np.log(x)
    edges = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 1e30, -1e30, np.inf, -np.inf, np.nan]
    pairs = np.array(list(itertools.product(edges, edges)))
    x, y = (np.concatenate([a, b]).astype(dtype) for a, b in zip((x, y), pairs.T, strict=True))
    with np.errstate(all="ignore"):
        precise = np.power(x.astype(np.longdouble), y.astype(np.longdouble))
    assert_within_4_ulp(staged.compile(snp.power, target=target)(x, y), precise, target)


@pytest.mark.parametrize("exponent", range(-3, 7))
def test_whole_powers_are_within_4_ulp(exponent):
    x = np.random.default_rng(0).uniform(-9, 9, 200_000).astype(np.float32)
    actual = staged.compile(lambda x: x**exponent)(x)
    assert_within_4_ulp(actual, x.astype(np.longdouble) ** exponent, TARGETS["cpu"])


def test_the_cpu_keeps_subnormals():
    x = np.array([1e-45, 1e-40, -100], np.float32)
    logarithm, exponential = staged.compile(lambda x: (snp.log(x[:2]), snp.exp(x[2])))(x)
    np.testing.assert_allclose(logarithm, np.log(x[:2].astype(np.float64)), rtol=2e-7)
    assert exponential == np.float32(np.exp(-100.0))


@on_each_target
def test_float16_arithmetic_rounds_after_every_op(target):
    x = np.array([2048, 1, 60000], np.float16)
    actual = staged.compile(lambda x: ((x + 1) + 1, (x * 2) / 2), target=target)(x)
    assert_same(actual, (np.float16([2048, 3, 60000]), np.float16([2048, 1, np.inf])))
