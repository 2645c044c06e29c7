"""Values that an importer can get slightly wrong: coordinates, float16 and long integers."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import staged
from staged.errors import PrecisionWarning, RangeError
from staged.support import host
from tests.harness import assert_same, normal, on
from tests.onnx.onnx_models import loaded, saved, with_onnxruntime

on_each = on("cpu", "vulkan", long=["hexagon"])
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - Fraction(1, 2)),
    "round_prefer_ceil": lambda x: math.floor(x + Fraction(1, 2)),
}


def resize(coordinates, options, inputs):
    return f"""m (float[1, 1, n, 1] x) => (float[1, 1, m, 1] y) {{
        y = Resize <coordinate_transformation_mode = "{coordinates}", {options}> (x, {inputs}) }}"""


def rows(count):
    return np.arange(count, dtype=np.float32).reshape(1, 1, -1, 1)


@on_each
def test_resize_by_a_scale_that_float32_rounds_up(tmp_path, target):
    text = resize("asymmetric", 'nearest_mode = "floor"', ", scales")
    model = loaded(tmp_path, text, scales=np.float32([1, 1, 0.4, 1]))
    assert_same(staged.compile(model.apply, target=target)({}, rows(1000)), 5 * rows(400) // 2)


@pytest.mark.parametrize(
    "coordinates",
    [
        "align_corners",
        "asymmetric",
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_crop_and_resize",
        "tf_half_pixel_for_nn",
    ],
)
def test_resize_by_scales_takes_onnx_runtime_s_coordinates(tmp_path, coordinates):
    modes = [*(f'nearest_mode = "{name}"' for name in ROUNDINGS), 'mode = "linear"']
    # Arm's build does not round the crop's start times the length, so there that product is exact.
    start = 0.2 if host.processor()[0] == "x86_64" else 0.25
    x, roi = normal(1, 1, 1001, 1), np.float32([0, 0, start, 0, 1, 1, 0.9, 1])
    for options, scale in itertools.product(modes, (0.4, 0.6, 1.2, 7 / 3)):
        text, scales = resize(coordinates, options, "roi, scales"), np.float32([1, 1, scale, 1])
        path = saved(tmp_path, text, 19, roi=roi, scales=scales)
        assert_same(staged.onnx.load(path).apply({}, x), with_onnxruntime(path, x), 1e-6, terms=4)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("old", "new"), [(12, 28), (300_000, 300_001), (300_001, 300_000)])
def test_resize_to_sizes_takes_the_exact_ratio(tmp_path, rounding, old, new):
    text = resize("half_pixel", f'nearest_mode = "{rounding}"', ", , sizes")
    found = loaded(tmp_path, text, sizes=[1, 1, new, 1]).apply({}, rows(old)).ravel()
    for start in 0, new // 2 - 14, new - 28:
        centres = [Fraction((2 * at + 1) * old - new, 2 * new) for at in range(start, start + 28)]
        expected = np.clip([*map(ROUNDINGS[rounding], centres)], 0, old - 1)
        np.testing.assert_array_equal(found[start : start + 28], expected)


#: Each takes `s`, which is [[250000]] and so beyond float16, to a `t` of that one value.
MOVES = {
    "Clip": "t = Clip(s, tiny)",
    "Max": "t = Max(tiny, s)",
    "Min": "u = Add(s, s)  t = Min(u, s)",
    "Concat": "u = Concat <axis = 1> (x, s)  t = Gather <axis = 1> (u, last)",
    "Split": "u = Tile(s, pair)  a, t = Split <axis = 1, num_outputs = 2> (u)",
    "Pad": "u = Pad(s, pads, tiny)  t = ReduceMax(u)",
    "GatherElements": "t = GatherElements(s, corner)",
    "ScatterElements": "u = ScatterElements(x, corner, s)  t, i = TopK(u, one)",
    "Trilu": "t = Trilu(s)",
    "Dropout": "t, mask = Dropout(s)",
    "pools": """u = Unsqueeze(s, one)  v = MaxPool <kernel_shape = [1]> (u)
        w = GlobalMaxPool(v)  a = GlobalAveragePool(w)  t = Squeeze(a, one)""",
    "Resize": "t = Resize(s, , , ones)",
    "sequences": """u = SplitToSequence(s)  v = SequenceInsert(u, x)
        w = SequenceErase(v)  t = ConcatFromSequence <axis = 0> (w)""",
    "CastLike": "t = CastLike(s, x)",
}


@pytest.mark.parametrize("name", MOVES)
@on("cpu", long=["vulkan", "hexagon"])
def test_a_float16_sum_stays_wide_while_it_is_only_moved(tmp_path, target, name):
    text = f"""m (float16[1, 2] x) => (float16[1, 2] y) {{
        squares = Mul(x, x)  s = ReduceSum(squares)  {MOVES[name]}
        root = Sqrt(t)  y = Div(x, root) }}"""
    integers = {"one": [1], "last": [2], "pair": [1, 2], "ones": [1, 1], "corner": [[0]]}
    model = loaded(tmp_path, text, tiny=np.float16(1e-4), pads=[0, 1, 0, 1], **integers)
    found = staged.compile(model.apply, target=target)(model.params, np.float16([[300, 400]]))
    assert_same(found, np.float16([[0.6, 0.8]]))


@on_each
def test_what_leaves_float16_arithmetic(tmp_path, target):
    text = """m (float16[2] x, float16[2] k, float[2] z) =>
        (float[2] wide, int32[2] whole, float16[2] best, int64[2] order, float[2] kept) {
        p = Mul(x, k)  wide = Cast <to = 1> (p)  best, order = TopK(p, two)
        q = Min(p, five)  whole = Cast <to = 6> (q)
        ratio = Sub(five, five)  kept = Dropout(z, ratio) }"""
    model = loaded(tmp_path, text, two=[2], five=np.float16(5))
    x, k, z = np.float16([0.1, 300]), np.float16([10, 300]), np.float32([1e-9, 1e9])
    wide = np.float32(x) * np.float32(k)  # The first is just below 1, and rounds to it.
    expected = wide, np.int32([1, 5]), np.float16([np.inf, 1]), np.int64([1, 0]), z
    assert_same(staged.compile(model.apply, target=target)({}, x, k, z), expected)


@on("cpu", "minimum", long=["vulkan", "hexagon"])
@pytest.mark.parametrize("precision", [None, "float16"])
def test_an_integer_to_a_constant_whole_power(tmp_path, target, precision):
    text = "m (int64[n] x) => (int64[n] z) { z = Pow(x, y) }"
    model, x = loaded(tmp_path, text, y=np.float32(3)), np.int64([259, -259, 2**21 - 1, 0])
    assert_same(staged.compile(model.apply, target=target, precision=precision)({}, x), x**3)


@on("cpu", long=["vulkan", "hexagon"])
@pytest.mark.parametrize("precision", [None, "float16"])
def test_an_integer_to_any_power(tmp_path, target, precision):
    model = loaded(tmp_path, "m (int64[n] x, float[n] y) => (int64[n] z) { z = Pow(x, y) }")
    cases = [(259, 3, 259**3), (3, 39, 3**39), (-2, 63, -(2**63)), (7, 0, 1), (49, 0.5, 7)]
    cases += [(10, 1.5, 31), (2, -1, 0), (-1, -3, -1), (-1, 65, -1), (-1, 1e10, 1), (0, 64, 0)]
    x, y, z = zip(*cases, strict=True)
    f = staged.compile(model.apply, target=target, precision=precision)
    assert_same(f({}, np.int64(x), np.float32(y)), np.int64(z))


@on("cpu", long=["vulkan", "minimum", "hexagon"])
def test_other_integer_results_do_not_pass_through_floats(tmp_path, target):
    text = """m (int64[n, 2] x) => (int64[n, n] product, int64[n, 1] length) {
        product = Gemm <alpha = -2.0, transB = 1> (x, x)  length = ReduceL2(x, last) }"""
    x = np.int64([[2**24 + 1, 0], [-(2**30) - 3, 1], [2**29, 2**15], [0, 0], [1, 1], [3, -4]])
    f = staged.compile(loaded(tmp_path, text, last=[1]).apply, target=target, precision="float16")
    lengths = np.int64([[math.isqrt(total)] for total in (x * x).sum(1).tolist()])
    assert_same(f({}, x), (-2 * x @ x.T, lengths))


HALVES = {
    "a product's operand": ("float16", "h = MatMul(x, big)  y = MatMul(h, small)"),
    "a convolution's": (
        "float16",
        "i = Reshape(x, image)  h = Conv(i, filters)  c = Conv(h, tiny)  y = Flatten(c)",
    ),
    "arithmetic": ("float16", "h = Mul(x, x)  y = MatMul(h, small)"),
    "a cast of the input": ("float", "s = Mul(x, x)  h = Cast <to = 10> (s)  y = MatMul(h, small)"),
}


@on("cpu", "vulkan")
@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("name", HALVES)
def test_a_float16_file_is_guarded(tmp_path, target, precision, name):
    big, small = (np.eye(8, dtype=np.float16) * np.float16(n) for n in (512, 1 / 512))
    filters = {"filters": big[..., None, None], "tiny": small[..., None, None]}
    text = "m ({}[4, 8] x) => (float16[4, 8] y) {{ {} }}".format(*HALVES[name])
    model = loaded(tmp_path, text, big=big, small=small, image=[4, 8, 1, 1], **filters)
    x = np.full((4, 8), 512, HALVES[name][0].replace("float16", "e").replace("float", "f"))
    f, params = (
        staged.compile(model.apply, target=target, precision=precision),
        staged.freeze(model.params),
    )
    assert f(params, x / 512).max() > 0 and not f.policy.sites
    with pytest.warns(PrecisionWarning, match="overflows float16"):
        assert_same(f(params, x), np.float16(x))
    assert "overflow" in str(staged.precision_report(model.apply, params, x)).lower()
    with pytest.raises(RangeError):
        staged.compile(model.apply, target=target, on_overflow="raise")(params, x)


def test_a_float16_result_that_overflows_is_an_alarm(tmp_path):
    text = (
        "m (float16[2, 2] x) => (y) { h = MatMul(x, x)  s = Add(h, h)  y = ArgMax <axis = 1> (s) }"
    )
    with pytest.warns(PrecisionWarning, match="overflows float16"):
        staged.compile(loaded(tmp_path, text).apply)({}, np.float16([[150, 160], [150, 160]]))


@pytest.mark.parametrize(("precision", "rung"), [("int8", "int8"), ("bfloat16", "float16")])
def test_a_policy_can_quantise_a_float16_file(tmp_path, precision, rung):
    model = loaded(
        tmp_path, "m (float16[4, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64, dtype="e")
    )
    args = staged.freeze(model.params), normal(4, 64, dtype="e")
    report = staged.precision_report(model.apply, *args, precision=precision)
    assert report.sites[0].dtype == rung
