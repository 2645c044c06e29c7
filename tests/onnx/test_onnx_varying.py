"""Symbolic dimensions, in the patterns that exporters write, beside ONNX Runtime."""

import numpy as np
import pytest

import staged
from tests.harness import mostly_long
from tests.onnx.onnx_models import loaded, saved, with_onnxruntime

RANDOM = np.random.default_rng(0)
SIZES = (5, 7), (1, 1), (8, 2), (3, 12), (2, 9)
#: What every pattern may use. `x` is [h, w], and `image` is [1, 1, h, w].
_PRELUDE = """
    zero = Constant <value_int = 0> ()  one = Constant <value_int = 1> ()
    two = Constant <value_int = 2> ()  three = Constant <value_int = 3> ()
    v0 = Constant <value_ints = [0]> ()  v1 = Constant <value_ints = [1]> ()
    last = Constant <value_ints = [-1]> ()  front = Constant <value_ints = [0, 1]> ()
    end = Constant <value_ints = [9223372036854775807]> ()
    shape = Shape(x)  h = Gather(shape, zero)  w = Gather(shape, one)
    hs = Unsqueeze(h, v0)  ws = Slice(shape, last, end)  image = Unsqueeze(x, front)
"""
_RESIZED = """ones = Constant <value_ints = [1, 1]> ()  more = Add(shape, three)
    sizes = Concat <axis = 0> (ones, ws, hs)  y = Resize <{}> (image, , , sizes)"""
_SCALED = "s = Constant <value_floats = [1.0, 1.0, 2.0, 1.5]> ()  y = Resize <{}> (image, , s)"
_POOL = (
    "y = {} kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 1, 0], ceil_mode = 1> (image)"
)
PATTERNS = {
    "reshape": """n = ReduceProd(shape)  s = Concat <axis = 0> (v1, n)  flat = Reshape(x, s)
        t = Concat <axis = 0> (ws, last)  y = Reshape(flat, t)""",
    "expand": """s = Concat <axis = 0> (ws, last, ws)  rank = Shape(s)
        ones = ConstantOfShape <value = int64[1] {1}> (rank)  minus = Mul(ones, last)
        kept = Equal(s, minus)  t = Where(kept, ones, s)  y = Expand(x, t)""",
    "pad": """rest = Mod(w, three)  gap = Sub(three, rest)  n = Mod(gap, three)
        ns = Unsqueeze(n, v0)  flat = Concat <axis = 0> (v0, ns, v1, hs)
        s = Constant <value_ints = [-1, 2]> ()  pairs = Reshape(flat, s)  first = Neg(end)
        back = Slice(pairs, last, first, v0, last)  sides = Transpose(back)
        pads = Reshape(sides, last)  y = Pad(x, pads)""",
    "through floats": """f = Cast <to = 1> (w)  d = Constant <value_float = 3.0> ()  q = Div(f, d)
        up = Ceil(q)  half = Constant <value_float = 1.5> ()  p = Mul(up, half)
        n = Cast <to = 7> (p)  ns = Unsqueeze(n, v0)  r = Concat <axis = 0> (v1, ns)
        y = Tile(x, r)""",
    "rounded sums": """sums = CumSum(shape, zero)  f = Cast <to = 1> (sums)
        d = Constant <value_float = 2.0> ()  q = Div(f, d)  r = Round(q)  n = Cast <to = 7> (r)
        y = ConstantOfShape(n)""",
    "a size as data": """f = Cast <to = 1> (w)  root = Sqrt(f)  scaled = Div(x, root)
        stop = Add(h, w)  r = Range(h, stop, one)  at = Cast <to = 1> (r)  y = Add(scaled, at)""",
    "the last position": """stop = Add(h, w)  r = Range(h, stop, one)  n = Gather(r, last)
        s = Concat <axis = 0> (n, hs)  y = ConstantOfShape <value = float[1] {2}> (s)""",
    "scatter": """at = Constant <value = int64[1, 1] {0}> ()  n = Max(hs, ws)
        s = ScatterND(shape, at, n)  o = ConstantOfShape <value = float[1] {1}> (s)
        k = Sub(w, h)  y = Trilu <upper = 0> (o, k)""",
    "slice and split": """n = Div(ws, two)  m = Sub(ws, n)  parts = Concat <axis = 0> (n, m)
        a, b = Split <axis = 1> (x, parts)  back = Neg(hs)  c = Slice(x, back, end, v1)
        y = Concat <axis = 1> (b, c, a)""",
    "crop": """n = Sub(v1, ws)  pads = Concat <axis = 0> (v1, v0, v0, n)  y = Pad(x, pads)""",
    "if": """c = Greater(w, h)  y = If (c) <then_branch = a () => (float[h, w] p) {p = Neg(x)},
        else_branch = b () => (float[h, w] q) {q = Relu(x)}>""",
    "loop": """row = Gather(x, zero)  t, y = Loop (h, , row) <body = b (int64 i, bool c, float[w] s)
        => (bool d, float[w] u, float[w] o) {d = Identity(c) r = Gather(x, i) u = Add(s, r)
        o = Neg(u)}>""",
    "lstm": """axis = Constant <value_ints = [2]> ()  xs = Unsqueeze(x, axis)
        k = Constant <value = float[1, 4, 1] {0.5, -1, 0.25, 2}> ()
        y = LSTM <hidden_size = 1, direction = "reverse"> (xs, k, k)""",
    "same padding": """k = Constant <value = float[1, 1, 3, 2] {1, 2, 3, 4, 5, 6}> ()
        y = Conv <auto_pad = "SAME_LOWER", strides = [2, 3]> (image, k)""",
    "max pool": _POOL.format("MaxPool <"),
    "average pool": _POOL.format("AveragePool <"),
    "average pool with padding": _POOL.format("AveragePool <count_include_pad = 1,"),
    "linear to sizes": _RESIZED.format('mode = "linear"'),
    "cubic to sizes": _RESIZED.format(
        'mode = "cubic", coordinate_transformation_mode = "align_corners"'
    ),
    "nearest to sizes": _RESIZED.format(
        'nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"'
    ),
    "nearest by scales": _SCALED.format('mode = "nearest"'),
    "linear by scales": _SCALED.format(
        'mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"'
    ),
}
_QUICK = "expand", "pad", "through floats", "the last position", "scatter", "if", "average pool"


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def pattern(folder, body):
    return saved(folder, f"g (float[h, w] x) => (y) {{ {_PRELUDE} {body} }}")


def compilations(path, calls, shapes=None):
    """How many the calls take. Each must give what ONNX Runtime and fixed shapes do."""
    model = staged.onnx.load(path)
    f = staged.compile(model.apply, shapes=shapes or model.shapes)
    for inputs in calls:
        found = f(model.params, **dict(zip(model.input_names, inputs, strict=True)))
        for expected in with_onnxruntime(path, *inputs), model.apply(model.params, *inputs):
            np.testing.assert_allclose(found, expected, 1e-5, 1e-5, strict=True)
    return len(calls) - f.cache_info().hits


@pytest.mark.parametrize("name", mostly_long(PATTERNS, *_QUICK, "linear to sizes"))
def test_one_compilation_serves_every_size(tmp_path, name):
    assert compilations(pattern(tmp_path, PATTERNS[name]), [[normal(*s)] for s in SIZES]) == 1


def test_branches_of_different_shapes_compile_once_each(tmp_path):
    body = """c = Equal(w, one)  y = If (c) <then_branch = a () => (p) {p = Squeeze(x, v1)},
        else_branch = b () => (q) {q = Identity(x)}>"""
    calls = [[normal(*s)] for s in [(2, 3), (4, 1), (1, 2), (1, 1), (5, 9)]]
    assert compilations(pattern(tmp_path, body), calls) == 2


def test_a_shape_that_float32_rounds_is_found_by_the_call(tmp_path):
    body = """f = Cast <to = 1> (ws)  k = Constant <value_float = 0.7> ()  p = Mul(f, k)
        n = Cast <to = 7> (p)  y = Slice(x, v0, n, v1)"""
    path, calls = pattern(tmp_path, body), [[normal(*s)] for s in [(1, 9), (2, 10), (3, 10)]]
    assert (compilations(path, calls, "auto"), compilations(path, calls)) == (2, 1)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_by_any_scale(tmp_path, mode):
    text = f"""g (float[1, 1, h, w] x) => (y) {{
        scales = Constant <value_floats = [1.0, 1.0, 0.7, 3.3]> ()
        y = Resize <mode = "{mode}"> (x, , scales) }}"""
    calls = [[1 + normal(1, 1, *sides) ** 2] for sides in [(20, 9), (10, 10), (3, 30)]]
    assert compilations(saved(tmp_path, text), calls) == 1


def test_a_static_input_whose_length_varies(tmp_path):
    path = saved(tmp_path, "g (float[n] x, int64[rank] s) => (y) { y = Reshape(x, s) }")
    assert staged.onnx.load(path).shapes == (None, "n", None)
    given = (4, [2, -1]), (8, [2, -1, 2]), (12, [2, -1, 2]), (6, [2, -1]), (2, [2, -1])
    calls = [[normal(n), np.array(shape)] for n, shape in given]
    assert compilations(path, calls, (None, "n", "rank")) == 2


_DECODER = """
    decoder (float[batch, sequence_length, 4] x, float[batch, past_length, 4] "past.0.key",
             int64[batch, sequence_length] attention_mask, bool[1] use_cache) => (y) {
        keys = If (use_cache) <
            then_branch = a () => (p) {p = Concat <axis = 1> ("past.0.key", x)},
            else_branch = b () => (q) {q = Identity(x)}>
        v1 = Constant <value_ints = [1]> ()  zero = Constant <value_int = 0> ()
        total = Shape <start = 1, end = 2> (keys)  new = Shape <start = 1, end = 2> (x)
        old = Sub(total, new)  starts = Pad(old, after)  ends = Concat <axis = 0> (total, total)
        causal = Slice(triangle, starts, ends)  flipped = Transpose <perm = [0, 2, 1]> (keys)
        scores = MatMul(x, flipped)  mask = Cast <to = 1> (attention_mask)
        row = Unsqueeze(mask, v1)  kept = Mul(row, causal)  bias = Log(kept)
        biased = Add(scores, bias)  weights = Softmax(biased)  y = MatMul(weights, keys)
    }"""


@pytest.mark.parametrize("shapes", mostly_long([None, "auto"], None))
def test_a_generation_compiles_for_the_prompt_and_for_the_rest(tmp_path, shapes):
    path = saved(tmp_path, _DECODER, triangle=np.tri(16, dtype="f"), after=np.array([0, 1]))
    calls = [
        [normal(1, new, 4), normal(1, old, 4), np.ones((1, old + new), int), np.array([old > 0])]
        for old, new in [(0, 3), *((old, 1) for old in range(3, 16))]
    ]
    assert compilations(path, calls, shapes) == 2


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("float[2, 3] x", (None,)),
        ("float[] x", (None,)),
        ("float[b, n, 3] x, int64[b, n] mask", ("b, n, _", "b, n")),
        ("float[b, n] x, int64[b, n] mask, float[b, p] past", ("b, n", "b, n_2", "b, p")),
        ('float["p + 1", p_1, "2*n"] x, float["p + 1"] z', ("p_1_2, p_1, size_2_n", "p_1_2")),
        ('float[?, "_", 2] x, float[?] z', ("x_0, x_1, _", "z_0")),
    ],
)
def test_the_names_in_shapes(tmp_path, inputs, expected):
    assert loaded(tmp_path, f"g ({inputs}) => (y) {{ y = Neg(x) }}").shapes == (None, *expected)


def test_an_optional_input_varies_too(tmp_path):
    text = "g (float[n] x, float[m] more) => (y) { y = Concat <axis = 0> (x, more) }"
    model = loaded(tmp_path, text, more=np.ones(2, "f"))
    f = staged.compile(model.apply, shapes=model.shapes)
    for x, more in (normal(3), normal(4)), (normal(1), normal(6)):
        np.testing.assert_array_equal(f(model.params, x, more=more), [*x, *more])
        np.testing.assert_array_equal(f(model.params, x), [*x, 1, 1])
    assert f.cache_info().hits == 2


def test_batches_that_have_different_names(tmp_path):
    text = """g (float[a, b] x, float[c, d] mask) => (y) {
        batch = Shape <end = 1> (x)  s = Concat <axis = 0> (batch, last)  rows = Reshape(mask, s)
        y = Concat <axis = 1> (x, rows) }"""
    calls = [[normal(n, 2), normal(n, length)] for n, length in [(1, 6), (1, 7), (3, 4)]]
    assert compilations(saved(tmp_path, text, last=np.array([-1])), calls) == 1
