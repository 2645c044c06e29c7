"""Files that cannot be read, and models that cannot be compiled."""

import os
import re

import numpy as np
import onnx
import pytest

import staged
from staged.errors import ArgumentError, ModelError, StagedError, UnsupportedError
from tests.harness import assert_same, normal, on_linux, symlink
from tests.onnx.onnx_models import classifier, loaded, saved, with_onnxruntime

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("contents", "words"),
    [(b"", "not an ONNX"), (b"<html>404</html>", "not an ONNX"), (POINTER, "git lfs pull")],
)
def test_another_kind_of_file(tmp_path, contents, words):
    (path := tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(ModelError, match=f"{re.escape(str(path))}.*{words}"):
        staged.onnx.load(path)


def test_no_file(tmp_path):
    for path in tmp_path, tmp_path / "none.onnx":
        with pytest.raises(ModelError, match=re.escape(str(path))):
            staged.onnx.load(path)
    with pytest.raises(ArgumentError, match="path"):
        staged.onnx.load(onnx.ModelProto())


def test_a_file_cut_short(tmp_path):
    whole = (path := classifier(tmp_path)).read_bytes()
    for length in range(0, len(whole) - 20, 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="truncated"):
            staged.onnx.load(path)


def test_damage_gives_only_our_own_errors(tmp_path):
    whole, random = (path := classifier(tmp_path)).read_bytes(), np.random.default_rng(0)
    outside_weights, refused = [*range(260), *range(len(whole) - 110, len(whole))], 0
    for position in outside_weights:
        damaged = bytearray(whole)
        damaged[position] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        try:
            model = staged.onnx.load(path)
            staged.compile(model.apply).trace(model.params, *model.example_inputs())
        except StagedError:
            refused += 1
    assert refused > len(outside_weights) / 3


def test_names_that_are_not_utf_8(tmp_path):
    text = """m (float[QQQ1] QQQ1, float[QQQ1] QQQ2) => (float[QQQ1] QQQ3) {
            ["QQQ1"] QQQ4 = local.QQQ1 <QQQ2 = 0.5> (QQQ1)
            a = Sub(QQQ4, QQQ2)  QQQ3 = Mul(a, QQQ5) }
        <domain: "local", opset_import: ["" : 18]>
        QQQ1 <QQQ2> (QQQ1) => (QQQ2) { QQQ2 = LeakyRelu <alpha: float = @QQQ2> (QQQ1) }"""
    path = saved(tmp_path, text, QQQ5=np.float32([3]))
    wanted = with_onnxruntime(path, x := normal(5), y := normal(5, seed=1))
    whole = path.read_bytes().replace(b"QQQ1", b"N\xff\xfeE").replace(b"QQQ2", b"N\xfe\xffE")
    path.write_bytes(whole.replace(b"QQQ", b"\x80" * 3).replace(b"local", b"l\xf6cal"))
    model = staged.onnx.load(path)
    assert model.input_names == (r"N\xff\xfeE", r"N\xfe\xffE")
    assert_same(staged.compile(model.apply)(model.params, x, y), wanted)
    path.write_bytes(whole.replace(b"Sub", b"S\xfcb"))
    with pytest.raises(UnsupportedError, match=r"S\\xfcb is not supported"):
        staged.onnx.load(path)


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = classifier(folder)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


@pytest.mark.parametrize("name", [b"data", pytest.param(b"d\xe4ta", marks=on_linux)])
def test_external_data(external, name):
    x = normal(2, 16)
    wanted = with_onnxruntime(external, x)
    external.write_bytes(external.read_bytes().replace(b"data", name))
    external.with_name("data").rename(external.with_name(os.fsdecode(name)))
    model = staged.onnx.load(external)
    assert_same(staged.compile(model.apply)(model.params, x), wanted, 1e-6, terms=1)


@pytest.mark.parametrize(
    ("contents", "words"), [(None, "missing"), (b"short", "truncated"), (POINTER, "git lfs pull")]
)
def test_external_data_that_is_not_there(external, contents, words):
    (data := external.with_name("data")).unlink()
    if contents:
        data.write_bytes(contents)
    with pytest.raises(ModelError, match=f"'data'.*{words}"):
        staged.onnx.load(external)


@pytest.mark.parametrize("location", ["../data", "{}/data", "link"])
def test_external_data_outside_the_folder(tmp_path, external, location):
    external.with_name("data").rename(tmp_path / "data")
    if location == "link":
        symlink(external.with_name("link"), tmp_path / "data")
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(tmp_path)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        staged.onnx.load(external)


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    text = """m (float[a, b] x) => (int64[c, d] where, float[a, b] y, float[a, b] z) {
        ["first"] where = TfIdfVectorizer(x)
        ["second"] y = local.Mystery(x)
        ["third"] z = com.microsoft.nchwc.ReorderInput(x) }"""
    with pytest.raises(UnsupportedError) as caught:
        loaded(tmp_path, text)
    for words in (
        "TfIdfVectorizer is not supported: at 'first'",
        "local.Mystery is not supported: at 'second'",
        "ORT_ENABLE_EXTENDED or load the original: at 'third'",
    ):
        assert words in str(caught.value)


@pytest.mark.parametrize(("opset", "words"), [(5, "too old"), (999, "newer than")])
def test_an_opset_out_of_range(tmp_path, opset, words):
    with pytest.raises(UnsupportedError, match=words):
        loaded(tmp_path, "m (float[a] x) => (float[a] y) { y = Clip(x) }", opset)
