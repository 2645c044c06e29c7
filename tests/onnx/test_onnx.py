"""ONNX files as functions, against ONNX Runtime."""

import pickle

import numpy as np
import onnxruntime
import pytest

import staged
import staged.numpy as snp
from staged import compile, nn
from staged.errors import ArgumentError, DTypeError, PrecisionWarning, ShapeError
from tests.harness import assert_same, normal, on, on_the_quicker_targets, relative_error
from tests.onnx.onnx_models import classifier, loaded, saved, with_onnxruntime

on_both = on("cpu", "vulkan")


def agrees(path, *inputs, target="cpu"):
    model = staged.onnx.load(path)
    found = compile(model.apply, target=target)(staged.freeze(model.params), *inputs)
    assert_same(found, with_onnxruntime(path, *inputs), 1e-5, terms=1)


def by_hand(params, x):
    return nn.softmax(nn.relu(x @ params["w1"].T + params["b1"]) @ params["w2"])


def test_inputs_by_position_or_name_and_sizes_at_the_call(tmp_path):
    model = staged.onnx.load(path := classifier(tmp_path))
    assert (model.input_names, model.output_names) == (("x",), ("scores",))
    f = compile(model.apply)
    for x in normal(1, 16), normal(7, 16):
        assert_same(f(model.params, x), with_onnxruntime(path, x), 1e-6, terms=1)
        assert_same(f(model.params, x=x), f(model.params, x))
        assert_same(model.apply(model.params, x), f(model.params, x), 1e-6, terms=1)
    assert [x.shape for x in model.example_inputs()] == [(1, 16)]
    assert [x.shape for x in model.example_inputs({"x": (5, 16)})] == [(5, 16)]


def test_transforms_export_and_pickling(tmp_path):
    model, x = staged.onnx.load(classifier(tmp_path)), normal(3, 5, 16)

    def gradients(apply):
        def loss(params, x):
            return snp.log(staged.vmap(apply, (None, 0))(params, x)[..., 0]).sum()

        return compile(staged.grad(loss, (0, 1)))(model.params, x)

    assert_same(gradients(model.apply), gradients(by_hand), 1e-5, terms=4)
    f = pickle.loads(pickle.dumps(compile(model.apply)))
    assert_same(f(model.params, x[0]), by_hand(model.params, x[0]), 1e-6, terms=1)
    exported = staged.export(f, staged.freeze(model.params), x[0], path=tmp_path / "out.o")
    assert "input0_x, /* float32[5,16]" in exported.header.read_text()


def test_reports_warnings_and_errors_name_the_node(tmp_path):
    model, x = staged.onnx.load(path := classifier(tmp_path)), normal(2, 16)
    report = staged.precision_report(model.apply, model.params, x)
    assert [site.source for site in report.sites] == [
        "model.onnx:/hidden/Gemm",
        "model.onnx:/head/MatMul",
    ]
    with pytest.warns(PrecisionWarning, match="/hidden/Gemm"):
        found = compile(model.apply, precision="float16")(model.params, x * 1e6)
    assert_same(found, with_onnxruntime(path, x * 1e6), 1e-3)
    text = 'm (float[a] x, float[b] y) => (float[a] z) { ["the sum"] z = Add(x, y) }'
    with pytest.raises(ShapeError, match=r"model.onnx:the sum[\s\S]*test_onnx.py"):
        compile(loaded(tmp_path, text).apply)({}, normal(2), normal(3))


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "words"),
    [
        ([], {}, ArgumentError, "lacks its input 'x'"),
        ([normal(1, 16)] * 2, {}, ArgumentError, "given 2 inputs"),
        ([], {"y": normal(1, 16)}, ArgumentError, "no input 'y'"),
        ([normal(1, 15)], {}, ShapeError, r"takes float32\[batch,16\]"),
        ([normal(1, 16, dtype=np.float64)], {}, DTypeError, "astype"),
    ],
)
def test_inputs_that_do_not_fit(tmp_path, args, kwargs, error, words):
    model = staged.onnx.load(classifier(tmp_path))
    with pytest.raises(error, match=words):
        compile(model.apply)(model.params, *args, **kwargs)


def test_inputs_that_decide_shapes_join_the_signature(tmp_path):
    text = """m (float[n] x, int64[2] shape, float scale) => (float[a, b] y) {
        r = Reshape(x, shape)  y = Mul(r, scale) }"""
    f, x = compile(loaded(tmp_path, text).apply), normal(12)
    for scale, shape in enumerate([(3, 4), (2, 6), (3, 4)]):
        assert_same(f({}, x, np.array(shape), np.float32(scale)), x.reshape(shape) * scale)
    assert f.cache_info() == (1, 0, 2)
    compiled = f.lower({}, x, np.array([3, 4]), np.float32(1)).compile()
    with pytest.raises(ArgumentError, match="differ"):
        compiled({}, x, np.array([4, 3]), np.float32(1))


@on_the_quicker_targets
@pytest.mark.filterwarnings("ignore::staged.errors.RecompileWarning")
def test_an_input_with_an_initializer_is_optional(tmp_path, target):
    text = """m (float[k] w, float[n] x, float b, int64[2] shape, int32[1] unused)
        => (float[p, q] y) { s = Mul(x, w)  t = Add(s, b)  y = Reshape(t, shape) }"""
    defaults = {"w": np.float32([2]), "b": np.float32(1), "shape": [2, 3], "unused": np.int32([0])}
    model, x = staged.onnx.load(path := saved(tmp_path, text, **defaults)), normal(6)
    assert (model.input_names, list(model.params)) == (("x",), ["w"])
    assert len(model.example_inputs()) == 1
    f, params = compile(model.apply, target=target), staged.freeze(model.params)
    session = onnxruntime.InferenceSession(path)
    values = {"w": -x, "b": np.float32(5)[...], "shape": np.array([3, 2]), "unused": np.int32([7])}
    for given in {}, *({name: value} for name, value in values.items()), values:
        (wanted,) = session.run(None, {"x": x, **given})
        assert_same(f(params, x, **given), wanted, 1e-6, terms=1)
        assert_same(f(params, x, *map(given.get, values)), wanted, 1e-6, terms=1)
    with pytest.raises(ShapeError, match=r"'shape' is int64\[3\]"):
        f(params, x, shape=np.array([1, 2, 3]))
    with pytest.raises(DTypeError, match="'unused'"):
        f(params, x, unused=x[:1])
    with pytest.raises(ArgumentError, match="optionally 'w', 'b'"):
        f(params, w=x)


def test_shape_arithmetic_leaves_no_kernel(tmp_path):
    text = """m (float[a, b, c] x) => (float[p, q] y) {
        s = Shape(x)  zero = Constant <value_ints = [0]> ()  two = Constant <value_ints = [2]> ()
        front = Slice(s, zero, two)  rows = ReduceProd(front)  last = Gather(s, two)
        shape = Concat <axis = 0> (rows, last)  flat = Reshape(x, shape)  y = Neg(flat) }"""
    agrees(path := saved(tmp_path, text), x := normal(2, 3, 4))
    assert len(compile(staged.onnx.load(path).apply).lower({}, x).kernels) == 1


def test_local_functions(tmp_path):
    text = """
        m (float[n] x) => (float[n] y) {
            a = local.Leaky <slope = 0.5> (x)  y = local.Twice(a) }
        <domain: "local", opset_import: ["" : 18]>
        Leaky <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Twice (x) => (y) { a = local.Leaky <slope = 0.1> (x)  y = Add(a, a) }"""
    agrees(saved(tmp_path, text), normal(9))


CONTROL = {
    "If on data": """m (float[n] x) => (float[n] y) {
        total = ReduceSum <keepdims = 0> (x)  zero = Constant <value_float = 0.0> ()
        c = Greater(total, zero)
        y = If(c) <then_branch = a () => (float[n] r) { r = Exp(x) },
                   else_branch = b () => (float[n] r) { r = Neg(x) }> }""",
    "Scan": """m (float[n] x) => (float last, float[n] y) {
        zero = Constant <value_float = 0.0> ()
        last, y = Scan <num_scan_inputs = 1, scan_input_directions = [1],
            body = b (float s, float v) => (float t, float o) {
                u = Add(s, v)  t = Tanh(u)  o = Mul(t, v) }> (zero, x) }""",
    "a counted Loop": """m (float[n] x) => (float[n] last, float[k, n] y) {
        trips = Size(x)  on = Constant <value = bool {1}> ()
        last, y = Loop(trips, on, x) <body = b (int64 i, bool c, float[n] s)
            => (bool d, float[n] t, float[n] o) {
                d = Identity(c)  f = Cast <to = 1> (i)  t = Add(s, f)  o = Mul(s, x) }> }""",
    "a Loop that ends early": """m (float[n] x) => (float[n] y) {
        trips = Constant <value_int = 50> ()  on = Constant <value = bool {1}> ()
        y = Loop(trips, on, x) <body = b (int64 i, bool c, float[n] s) => (bool d, float[n] t) {
            t = Add(s, s)  peak = ReduceMax <keepdims = 0> (t)
            limit = Constant <value_float = 100.0> ()  d = Less(peak, limit) }> }""",
}


@on_both
@pytest.mark.parametrize("name", CONTROL)
def test_control_flow(tmp_path, name, target):
    for sign in 1, -1:
        agrees(saved(tmp_path, CONTROL[name]), sign * np.abs(normal(5)), target=target)


NORM = """
    mean = ReduceMean <axes = [-1]> (x)  centred = Sub(x, mean)  square = Pow(centred, two)
    variance = ReduceMean <axes = [-1]> (square)  padded = Add(variance, epsilon)
    deviation = Sqrt(padded)  normed = Div(centred, deviation)"""


@on_both
def test_a_float16_model_keeps_its_statistics_in_float32(tmp_path, target):
    text = f"m (float16[1, 768] x) => (float16[1, 768] normed) {{ {NORM} }}"
    model = loaded(tmp_path, text, 13, two=np.float16(2), epsilon=np.float16(1e-5))
    signs = np.float16([[1, -1] * 384])
    assert_same(compile(model.apply, target=target)(model.params, 500 * signs), signs)


@on_both
def test_a_float16_model_keeps_its_weights_narrow_and_its_scores_wide(tmp_path, target):
    text = """m (float16[2, 8, 64] x) => (float16[2, 8, 64] y) {
        q = MatMul(x, w)  k = Transpose <perm = [0, 2, 1]> (q)  scores = MatMul(q, k)
        weights = Softmax(scores)  y = MatMul(weights, x) }"""
    model = loaded(tmp_path, text, w=np.eye(64, dtype=np.float16) * 100)
    f, args = compile(model.apply, target=target), (staged.freeze(model.params),)
    x = normal(2, 8, 64, dtype=np.float16)  # A row's score with itself is near 640,000.
    assert_same(f(*args, x), x)
    assert "float32" not in f.lower(*args, x).as_text("prepare")


def test_written_out_layers_get_the_kernels_of_those_in_python(tmp_path):
    text = f"""m (float[2, 64, 128] x, bool[2, 1, 1, 64] mask) => (float[2, 4, 64, 32] y) {{
        {NORM}
        h = MatMul(normed, w)  t = Div(h, root)  e = Erf(t)  p = Add(e, one)
        g = Mul(h, p)  gelu = Mul(g, half)  heads = Reshape(gelu, split)
        v = Transpose <perm = [0, 2, 1, 3]> (heads)  k = Transpose <perm = [0, 2, 3, 1]> (heads)
        qs = Mul(v, scale)  ks = Mul(k, scale)  scores = MatMul(qs, ks)
        bias = Where(mask, zero, never)  masked = Add(scores, bias)  weights = Softmax(masked)
        lost = IsNaN(weights)  kept = Where(lost, zero, weights)  y = MatMul(kept, v) }}"""
    numbers = {"two": 2, "epsilon": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5, "zero": 0}
    numbers |= {"scale": 32**-0.25, "never": -np.inf}
    weights = {name: np.float32(value) for name, value in numbers.items()}
    path = saved(tmp_path, text, 17, w=normal(128, 128) / 11, split=[2, 64, 4, 32], **weights)
    mask = np.arange(64) < np.array([40, 0]).reshape(2, 1, 1, 1)
    agrees(path, x := normal(2, 64, 128), mask)

    def in_python(params, x, mask):
        h = nn.gelu(nn.layer_norm(x) @ params["w"], approximate=False).reshape(2, 64, 4, 32)
        return nn.dot_product_attention(h, h, h, mask=mask).swapaxes(1, 2)

    def heavy_work(apply):
        kernels = staged.profile(apply, staged.freeze(model.params), x, mask).kernels
        return sorted(k.description for k in kernels if not k.description.startswith("pointwise"))

    model = staged.onnx.load(path)
    assert heavy_work(model.apply) == heavy_work(in_python)
    assert heavy_work(model.apply)[0].startswith("attention")


def test_a_written_out_log_softmax_keeps_small_probabilities(tmp_path):
    text = """m (float[1, 2] x) => (float[1, 2] y) {
        e = Exp(x)  total = ReduceSum(e)  offset = Log(total)  y = Sub(x, offset) }"""
    x, wanted = np.float32([[0, -20]]), [[-np.exp(-20), -20]]
    np.testing.assert_allclose(compile(loaded(tmp_path, text).apply)({}, x), wanted, 1e-6)
    np.testing.assert_allclose(compile(nn.log_softmax)(x), wanted, 1e-6)


@on("cpu", long=["vulkan"])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 5e-5), ("float16", 5e-3)])
def test_a_published_model(target, precision, tolerance):
    from huggingface_hub import hf_hub_download

    model = staged.onnx.load(path := hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    ids, mask, segments = model.example_inputs({"input_ids": (2, 19)})
    mask[1, 11:], segments[:, :7] = 0, 0
    f = compile(model.apply, target=target, precision=precision)
    found = f(staged.freeze(model.params), ids, mask, segments)
    assert relative_error(found, with_onnxruntime(path, ids, mask, segments)) < tolerance
