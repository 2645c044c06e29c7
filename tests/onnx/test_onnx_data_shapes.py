"""Shapes that depend on data: results have their true shapes, and new data compiles nothing."""

import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import staged
from staged import compile
from staged.errors import PrecisionWarning, ShapeError, StagedError, TargetError, UnsupportedError
from staged.ir.sizes import most
from staged.lower.backends.simd import CpuBackend
from tests.harness import FEWER_EXAMPLES, assert_same, normal, on, small_integers
from tests.onnx.onnx_models import loaded, matches, saved, with_onnxruntime

on_each = on("cpu", "vulkan", long=["hexagon", "minimum"])
NUMBERS = {"zero": np.float32(0), "two": np.float32(2), "v0": [0], "v1": [1], "i0": 0, "i1": 1}
COUNT = "big = Greater(x, two)  ones = Cast <to = 7> (big)  n = ReduceSum <keepdims = 0> (ones)"
BODIES = {
    "NonZero": "big = Greater(x, two)  y = NonZero(big)",
    "Compress": "m = ReduceMax <keepdims = 0> (x, v1)  c = Greater(m, two)"
    "  y = Compress <axis = 0> (x, c)",
    "Unique": "y, first, inverse, counts = Unique <sorted = 0> (x)",
    "Range": f"{COUNT}  y = Range(i1, n, i1)",
    "Range of floats": "m = ReduceMax <keepdims = 0> (x)  y = Range(zero, m, two)",
    "Slice": f"{COUNT}  e = Unsqueeze(n, v0)  b = Sub(v1, e)  y = Slice(x, b, e, v1)",
    "TopK": f"{COUNT}  f = Flatten <axis = 0> (x)  k = Unsqueeze(n, v0)  y, at = TopK(f, k)",
    "Expand": f"{COUNT}  k = Unsqueeze(n, v0)  s = Concat <axis = 0> (k, v1, v1)  y = Expand(x, s)",
    "a masked update": """big = Greater(x, two)  at = NonZero(big)  places = Transpose(at)
        old = GatherND(x, places)  new = Mul(old, zero)  y = ScatterND(x, places, new)""",
    "one count after another": """big = Greater(x, zero)  at = NonZero(big)  t = Transpose(at)
        some = GatherND(x, t)  again = Greater(some, two)  y = Compress(some, again)""",
    "equal counts": """big = Greater(x, two)  a = NonZero(big)  minus = Neg(x)  low = Neg(two)
        small = Less(minus, low)  b = NonZero(small)  y = Add(a, b)""",
}


def model_of(folder, body, inputs="float[rows, columns] x", **weights):
    return saved(folder, f"m ({inputs}) => (y) {{ {body} }}", **NUMBERS, **weights)


def data(*shape):
    mixed = [small_integers(*shape, seed=seed) for seed in range(2)]
    return [[x] for x in (*mixed, np.zeros(shape, "f"), np.full(shape, 9, "f"))]


@on_each
@pytest.mark.parametrize("name", BODIES)
def test_new_data_compiles_nothing(tmp_path, target, name):
    f = matches(model_of(tmp_path, BODIES[name]), *data(5, 7), target=target)
    assert f.cache_info().misses == 1


@pytest.mark.parametrize("name", BODIES)
def test_nor_do_new_shapes(tmp_path, name):
    path = model_of(tmp_path, BODIES[name])
    assert matches(path, *data(5, 7), *data(9, 2), varying=True).cache_info().misses == 1
    (x,), model = data(3, 4)[0], staged.onnx.load(path)
    assert_same(np.asarray(model.apply(model.params, x)), with_onnxruntime(path, x))


def test_a_size_past_its_guess_compiles_again(tmp_path):
    path = model_of(tmp_path, BODIES["Range of floats"])
    calls = [[np.full((1, 1), n, "f")] for n in (5, 8000, 1e5, 3e5, 5, -4)]
    assert matches(path, *calls).cache_info().misses == 2


def test_a_shape_that_suits_only_some_counts(tmp_path):
    body = f"{COUNT}  r = Range(i0, n, i1)  y = Reshape(r, sevens)"
    path = model_of(tmp_path, body, sevens=[-1, 7])
    f = matches(path, *([np.float32(np.arange(21) < n)[None] * 3] for n in (7, 21, 14)))
    assert f.cache_info().misses == 1
    with pytest.raises(ShapeError, match=r"(?s)cannot reshape int64\[3\].*Reshape"):
        f({}, np.float32(np.arange(21) < 3)[None] * 3)


@on_each
def test_a_list_for_each_class(tmp_path, target):
    lists = "".join(
        f"""row{n} = Gather(x, at{n})  big{n} = Greater(row{n}, two)
        part{n} = Compress(row{n}, big{n})  """
        for n in range(12)
    )
    body = f"{lists} y = Concat <axis = 0> ({', '.join(f'part{n}' for n in range(12))})"
    path = model_of(tmp_path, body, **{f"at{n}": n for n in range(12)})
    f = matches(path, *data(12, 20), target=target)
    assert f.cache_info().misses == 1
    launches = [x.launches for x in staged.profile(f, staged.freeze({}), *data(12, 20)[0]).kernels]
    assert max(launches) >= 12


@on_each
def test_a_row_at_a_position_that_is_an_input(tmp_path, target):
    body = "e = Add(p, v1)  row = Slice(x, p, e, v0)  y = Squeeze(row, v0)"
    path, x = model_of(tmp_path, body, "float[6, 4] x, int64[1] p"), normal(6, 4)
    f = matches(path, *([x, np.array([p])] for p in (0, 5, 3, -2)), target=target)
    assert f.cache_info().misses == 1


def test_an_export_and_a_gradient_keep_such_a_position(tmp_path):
    path = model_of(tmp_path, "y = Slice(x, p, last, v0)", "float[6] x, int64[1] p", last=[5])
    model, x, p = staged.onnx.load(path), normal(6), np.array([2])
    exported = staged.export(model.apply, {}, x, p, path=tmp_path / "row.o")
    assert "float32[3]" in exported.header.read_text()
    gradient = compile(staged.grad(lambda x, p: model.apply({}, x, p).sum()))(x, p)
    assert_same(gradient, np.float32([0, 0, 1, 1, 1, 0]))


@settings(max_examples=FEWER_EXAMPLES, deadline=None)
@given(st.data(), st.sampled_from([1, 2, -1, -3]))
def test_a_slice_between_any_positions(tmp_path_factory, drawn, step):
    ends = st.one_of(st.integers(-9, 9), st.sampled_from([-(2**63), 2**62]))
    calls = drawn.draw(st.lists(st.tuples(ends, ends), min_size=8, max_size=8))
    inputs = "float[7] x, int64[1] b, int64[1] e"
    path = model_of(tmp_path_factory.mktemp("m"), "y = Slice(x, b, e, v0, s)", inputs, s=[step])
    f = matches(path, *([normal(7), np.array([b]), np.array([e])] for b, e in calls))
    assert f.cache_info().misses == 1


@on_each
def test_branches_of_different_ranks(tmp_path, target):
    body = """m = ReduceMax <keepdims = 0> (x)  c = Greater(m, two)
        y = If (c) <then_branch = a () => (p) {p = Neg(x)},
            else_branch = b () => (q) {q = Abs(m)}>"""
    f = matches(model_of(tmp_path, body), *data(3, 4) * 2, target=target)
    assert f.cache_info().misses == 2


LOOP = """m (float[3] x, float stop) => ({outputs}) {{
    go = Constant <value = bool {{1}}> ()
    count, last, rows = Loop ( , go, zero, x) <body = b (int64 i, bool c, float n, float[3] s)
            => (bool again, float m, float[3] t, float[3] row) {{
        m = Add(n, two)  t = Add(s, x)  row = Neg(t)  again = Less(m, {stop}) }}> }}"""


@on_each
@pytest.mark.parametrize("stop", ["stop", "far"])
def test_a_loop_stacks_the_trips_that_ran(tmp_path, target, stop):
    text = LOOP.format(outputs="last, rows", stop=stop)
    path = saved(tmp_path, text, **NUMBERS, far=np.float32(3000))
    f = matches(path, *([small_integers(3), np.float32(n)] for n in (3000, 1, 9)), target=target)
    assert f.cache_info().misses == 1


def test_a_loop_of_as_many_trips_as_an_input_says_runs_once(tmp_path):
    text = """m (float[3] x, int64 n) => (last, rows) {
        last, rows = Loop (n, , x) <body = b (int64 i, bool c, float[3] s)
            => (bool d, float[3] t, float[3] r) { d = Identity(c)  t = Add(s, x)  r = Neg(t) }> }"""
    calls = [[small_integers(3), np.array(n)] for n in (4, 1, 300)]
    f = matches(saved(tmp_path, text), *calls)
    assert f.cache_info().misses == 1 and "while" not in repr(f.trace({}, *calls[0]))


def test_what_follows_from_shapes_alone_needs_no_chain(tmp_path):
    body = "n = Size(x)  f = Cast <to = 1> (n)  y = Range(zero, f, two)"
    f = matches(model_of(tmp_path, body), *data(3, 4), *data(5, 5), varying=True)
    assert "found" not in repr(f.trace({}, normal(3, 4)))


@pytest.mark.parametrize("size", [-3, 2**40, 2**63 - 1])
def test_a_size_that_cannot_be_is_refused(tmp_path, size):
    model = staged.onnx.load(model_of(tmp_path, "y = ConstantOfShape(s)", "int64[2] s"))
    f = compile(model.apply)
    with pytest.raises(StagedError):
        f({}, np.array([size, 1000]))
    assert_same(f({}, np.array([2, 3])), np.zeros((2, 3), "f"))


def test_bounds_that_pass_a_device_s_limits_give_way(tmp_path, monkeypatch):
    schedule = CpuBackend.schedule

    def limited(self, kernel, name):
        if any(most(buffer.size) > 1000 for buffer in kernel.buffers):
            raise TargetError("too large")
        return schedule(self, kernel, name)

    monkeypatch.setattr(CpuBackend, "schedule", limited)
    monkeypatch.setattr(staged.jit.compilation, "_loaded_parts", {})
    path = model_of(tmp_path, BODIES["Range of floats"])
    matches(path, *data(3, 4))
    with pytest.raises(TargetError, match="too large"):
        matches(path, [np.full((1, 1), 9000, "f")])


def test_a_stack_that_is_never_read_needs_no_size(tmp_path):
    model = loaded(tmp_path, LOOP.format(outputs="last", stop="stop"), **NUMBERS)
    found = compile(staged.vmap(model.apply, (None, 0, 0)))(
        {}, np.ones((2, 3), "f"), np.float32([3, 8])
    )
    assert_same(found, np.float32([[3] * 3, [5] * 3]))


SUPPRESSION = """m (float[batch, n, 4] boxes, float[batch, classes, n] scores, int64[1] most,
    float[1] overlap, float[1] lowest) => (y) {{
    y = NonMaxSuppression <center_point_box = {centres}> (
        boxes, scores, most, overlap{lowest}) }}"""


@on("cpu", "vulkan", long=["hexagon"])
@pytest.mark.parametrize(("centres", "lowest"), [(0, ", lowest"), (1, "")])
def test_suppression(tmp_path, target, centres, lowest):
    def call(batch, classes, n, most, overlap, lowest):
        random = np.random.default_rng(n)
        boxes = random.integers(0, 12, (batch, n, 4)).astype("f")  # Many tie, and some are flat.
        scores = random.integers(0, 50, (batch, classes, n)).astype("f")
        return boxes, scores, np.array([most]), np.float32([overlap]), np.float32([lowest])

    calls = [(2, 3, 200, 2**63 - 1, 0.5, 10), (1, 2, 250, 70, 0.75, -1), (1, 1, 1, 3, 0, -1)]
    calls += [(2, 2, 65, 0, 0.5, 0), (1, 4, 64, 5, 0, 45), (3, 1, 9, 5, 1, 99)]
    path = saved(tmp_path, SUPPRESSION.format(centres=centres, lowest=lowest))
    f = matches(path, *(call(*its) for its in calls), target=target, varying=True)
    assert f.cache_info().misses == 1


def test_a_chain_of_boxes_each_of_which_covers_the_next(tmp_path):
    boxes = (np.arange(150, dtype="f")[:, None] * [0, 1, 0, 1] + [0, 0, 1, 4]).astype("f")[None]
    scores, limits = (
        -np.arange(150, dtype="f")[None, None],
        (np.array([999]), *np.float32([[0.5], [0]])),
    )
    matches(saved(tmp_path, SUPPRESSION.format(centres=0, lowest="")), (boxes, scores, *limits))


def test_no_boxes_at_all_compile_nothing(tmp_path):
    body = """c = Greater(s, two)  scores = Compress(s, c)  boxes = Compress <axis = 0> (b, c)
        size = Size(boxes)  is_empty = Equal(size, i0)
        kept = If (is_empty) <then_branch = t () => (p) { p = Slice(v0, v0, v0) },
            else_branch = e () => (q) { bs = Unsqueeze(boxes, v0)  ss = Unsqueeze(scores, v01)
                found = NonMaxSuppression(bs, ss, nine)  q = Gather <axis = 1> (found, i2) }>
        y = Gather(boxes, kept)"""
    path = model_of(tmp_path, body, "float[9, 4] b, float[9] s", v01=[0, 1], nine=[9], i2=2)
    assert matches(path, *([normal(9, 4), x] for (x,) in data(9))).cache_info().misses == 1


LAYERS = """h = MatMul(x, first)  m = ReduceMax <keepdims = 0> (h, v1)  c = Greater(m, limit)
    some = Compress <axis = 0> (h, c)  y = MatMul(some, second)"""


def layers(folder, scale=1):
    weights = {"first": small_integers(8, 8) * scale, "second": small_integers(8, 4, seed=1)}
    return model_of(folder, LAYERS, **weights, limit=np.float32(15 * scale))


@on("cpu", "vulkan")
def test_the_guard_and_a_policy_see_one_function(tmp_path, target):
    with pytest.warns(PrecisionWarning, match="MatMul_4/matmul:0 overflows"):
        f = matches(layers(tmp_path, 4096), *data(9, 8), target=target, precision="float16")
    assert (dict(f.policy.sites), f.policy.site_count) == ({"MatMul_4/matmul:0": "never"}, 2)
    matches(layers(tmp_path, 4096), *data(9, 8), target=target, precision=f.policy)


def test_a_tolerance_is_for_the_whole(tmp_path):
    path, x = layers(tmp_path), normal(9, 8) * 3
    with pytest.warns(PrecisionWarning, match="above the tolerance"):
        f = compile((model := staged.onnx.load(path)).apply, precision="bfloat16", tolerance=1e-5)
        found = f(model.params, x)
    assert_same(found, with_onnxruntime(path, x), 1e-5, terms=300)


def test_a_size_is_checked_too(tmp_path):
    body = "h = MatMul(x, w)  c = Greater(h, two)  y = NonZero(c)"
    path, x = model_of(tmp_path, body, w=np.eye(2, dtype="f")), np.float32([[3, 0], [0, 2.0001]])
    with pytest.warns(PrecisionWarning, match="a size that depends on data has the relative error"):
        matches(path, [x], precision="float16", tolerance=1e-3)


def test_quantised_weights_in_each_program(tmp_path):
    weights = {"first": normal(64, 64), "second": normal(64, 32, seed=1), "limit": np.float32(0)}
    path = model_of(tmp_path, LAYERS, **weights)
    matches(path, [normal(9, 64)], precision="int8", terms=999, within=3e-2)


#: Each makes the vector `b` from `a`, which may be empty, and from the input `x`.
STEPS = [
    "c# = Greater(a, two)  b = Compress(a, c#)",
    "c# = Less(a, zero)  p# = NonZero(c#)  q# = Squeeze(p#, v0)  b = Gather(a, q#)",
    "b, f#, i#, n# = Unique(a)",
    "s# = Shape(a)  k# = Min(s#, three)  b, i# = TopK(a, k#)",
    "b = Concat <axis = 0> (x, a, a)",
    "b = Tile(a, three)",
    "b = CumSum(a, i0)",
    "b = Pad(a, widths)",
    "b = Slice(a, v1, minus, v0)",
    "s# = Shape(a)  b = Slice(x, v1, s#)",
    "t# = ReduceSum <keepdims = 0> (a)  m# = Clip(t#, zero, forty)  b = Range(zero, m#, two)",
    "u# = Unsqueeze(a, v1)  o# = Mul(u#, x)  t# = Transpose(o#)  p# = MatMul(x, t#)  b = Sign(p#)",
    "u# = Unsqueeze(a, v1)  o# = Mul(u#, x)  b = MatMul(a, o#)",
    "n# = Neg(a)  c# = Less(n#, zero)  d# = Greater(a, zero)  e# = Compress(a, c#)"
    "  f# = Compress(n#, d#)  b = Sub(e#, f#)",
]


@on("cpu", long=["vulkan"])
@settings(max_examples=FEWER_EXAMPLES, deadline=None)
@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=4), st.booleans())
def test_random_programs(tmp_path_factory, target, steps, varying):
    lines = [
        re.sub(r"\bb\b", f"a{at + 1}", re.sub(r"\ba\b", f"a{at}", step)).replace("#", f"_{at}")
        for at, step in enumerate(steps)
    ]
    body = f"a0 = Identity(x)  {'  '.join(lines)}  y = Identity(a{len(steps)})"
    numbers = {"three": [3], "widths": [1, 2], "minus": [-1], "forty": np.float32(40)}
    path = model_of(tmp_path_factory.mktemp("m"), body, "float[n] x", **numbers)
    matches(path, *data(19), *data(3) * varying, target=target, varying=varying, terms=1e6)


def test_the_tools(tmp_path):
    model, samples = (
        staged.onnx.load(path := layers(tmp_path)),
        [normal(9, 8, seed=n) * 3 for n in (0, 1)],
    )
    f, args = compile(model.apply), (model.params, samples[0])
    assert len(staged.precision_report(f, *args).sites) == 2
    policy = staged.calibrate(f, [(model.params, x) for x in samples], tolerance=1e-6)
    assert set(policy.sites.values()) == {"never"} and staged.debug.find_nan(f, *args) is None
    assert "found0" in f.lower(*args).as_text()
    for call in f.lower(*args).compile(), pickle.loads(pickle.dumps(f)):
        for x in samples:
            assert_same(call(model.params, x), with_onnxruntime(path, x), 1e-5, terms=300)


@on("cpu", "vulkan")
def test_code_around_the_model_and_donation(tmp_path, target, capsys):
    model = staged.onnx.load(model_of(tmp_path, BODIES["NonZero"]))

    def step(total, x):
        staged.debug.print("{}", (found := model.apply({}, x)).shape[1])
        return total + found.sum(), found * 2

    f, total = compile(step, target=target, donate_argnums=0, results="device"), np.zeros(2, "i8")
    wanted = [np.stack(np.nonzero(x > 2)) for (x,) in data(4, 5)]
    for (x,), places in zip(data(4, 5), wanted, strict=True):
        total, found = f(total, x)
        assert isinstance(total, staged.DeviceArray)
        assert_same(np.asarray(found), places * 2)
    assert np.asarray(total).tolist() == [sum(places.sum() for places in wanted)] * 2
    assert capsys.readouterr().out.split() == [str(places.shape[1]) for places in wanted]


def test_its_programs_come_back_from_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGED_CACHE_DIR", str(tmp_path / "cache"))
    path = model_of(tmp_path, BODIES["one count after another"])
    assert matches(path, *data(4, 5)).cache_info().misses == 1
    monkeypatch.setattr(staged.jit.compilation.Compilation, "lower", None)
    monkeypatch.setattr(staged.jit.compilation, "_loaded_parts", {})
    assert matches(path, *data(4, 5)).cache_info()[1:] == (1, 0)


def test_where_no_size_may_depend_on_data(tmp_path):
    model, x = staged.onnx.load(model_of(tmp_path, BODIES["NonZero"])), normal(2, 3)
    words = r"(?s)depends on data.*NonZero.*under grad or vmap, or in an export"
    with pytest.raises(UnsupportedError, match=words):
        staged.export(model.apply, {}, x, path=tmp_path / "a.o")
    with pytest.raises(UnsupportedError, match=words):
        compile(staged.vmap(model.apply, (None, 0)))({}, x[None])
