"""Random ops: their distributions, and when they repeat."""

import numpy as np
import pytest
from scipy import stats

import staged
from staged import compile
from staged.errors import ArgumentError, UnsupportedError
from tests.harness import assert_same, on
from tests.onnx.onnx_models import loaded, saved

ALL = """m (float[n] x) => (a, b, c, d, e, f) {
    a = RandomNormal <shape = [4000], mean = 1.0, scale = 2.0> ()
    b = RandomUniform <shape = [4000], low = -1.0, high = 3.0> ()
    c = RandomNormalLike <dtype = 10> (x)  d = RandomUniformLike(x)  e = Bernoulli <dtype = 9> (x)
    f = Multinomial <sample_size = 4000> (logits) }"""
TWO = "m (float[n] x) => (a, b) {{ a = RandomUniformLike {0} (x)  b = RandomUniformLike {1} (x) }}"
X = np.full(4000, 0.3, "f")


@on("cpu", "vulkan")
def test_the_distributions(tmp_path, target):
    path = saved(tmp_path, ALL, logits=np.log(np.float32([[2, 1e-30, 6]])))
    model = staged.onnx.load(path, seed=1)
    a, b, c, d, e, f = compile(model.apply, target=target)(model.params, X)
    laws = stats.norm(1, 2), stats.uniform(-1, 4), stats.norm(), stats.uniform()
    assert (
        min(stats.kstest(x, law.cdf).pvalue for x, law in zip((a, b, c, d), laws, strict=True))
        > 1e-3
    )
    assert (c.dtype, e.dtype, f.dtype, f.shape) == (np.float16, bool, np.int32, (1, 4000))
    assert abs(e.mean() - 0.3) < 0.03 and abs((f == 2).mean() - 0.75) < 0.03 and (f != 1).all()
    assert abs(np.corrcoef(b, d)[0, 1]) < 0.06


@on("cpu", "vulkan")
def test_each_call_differs_and_compiles_nothing(tmp_path, target):
    model = loaded(tmp_path, TWO.format("", ""))
    f = compile(model.apply, target=target)
    calls = f, f, f.lower({}, X).compile(), model.apply, model.apply
    assert len({x.tobytes() for call in calls for x in call({}, X)}) == 10
    assert f.cache_info().misses == 1


def test_a_seed_repeats(tmp_path):
    def drawn(seed, *attributes):
        model = staged.onnx.load(saved(tmp_path, TWO.format(*attributes)), seed=seed)
        return compile(model.apply)({}, X), model.apply({}, X)

    assert_same(*drawn(7, "", ""))
    assert_same(drawn(7, "", "")[0], drawn(7, "", "")[0])
    assert (drawn(7, "", "")[0][0] != drawn(8, "", "")[0][0]).any()
    (seeded, fresh), (again, other) = drawn(None, "<seed = 2.0>", "")
    assert (seeded == again).all() and (fresh != other).any()
    with pytest.raises(ArgumentError, match="not an integer"):
        drawn(1.5, "", "")


@pytest.mark.parametrize(
    "body",
    [
        """y = Loop (three, ) <body = b (int64 i, bool c) => (bool d, float[5] r) {
            d = Identity(c)  r = RandomUniform <shape = [5], seed = 1.0> () }>""",
        """y = Scan (x) <num_scan_inputs = 1, body = b (float[5] row) => (float[5] r) {
            r = RandomUniformLike(row) }>""",
    ],
)
def test_each_trip_differs(tmp_path, body):
    model = loaded(tmp_path, f"m (float[3, 5] x) => (y) {{ {body} }}", three=3)
    assert len(np.unique(compile(model.apply)({}, np.zeros((3, 5), "f")))) == 15


def test_a_check_sees_the_call_s_own_numbers(tmp_path):
    model = loaded(
        tmp_path, "m (float[9, 9] x) => (y) { r = RandomUniformLike(x)  y = MatMul(r, x) }"
    )
    f, x = compile(model.apply, precision="float16", tolerance=1e-2), np.eye(9, dtype="f")
    assert (f({}, x) != f({}, x)).any() and not f.policy.sites
    assert len(staged.precision_report(f, {}, x).sites) == 1


def test_an_export_needs_a_seed(tmp_path):
    path = saved(tmp_path, TWO.format("", ""))
    with pytest.raises(UnsupportedError, match="Load the model with a seed"):
        staged.export(staged.onnx.load(path).apply, {}, X, path=tmp_path / "a.o")
    assert staged.export(staged.onnx.load(path, seed=0).apply, {}, X, path=tmp_path / "a.o").header
