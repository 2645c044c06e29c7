"""What the command line and the tools do with a user's files, and with the names in them."""

import html
import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import staged
from staged.cli.main import main
from staged.errors import ArgumentError
from tests.harness import assert_same, mostly_long, shared_library, symlink
from tests.onnx.onnx_models import proto, saved
from tests.tools.test_export import call, command, exported_by

PRODUCT = "m (float[2, 4] features) => (float[2, 3] scores) { scores = MatMul(features, w) }"
W, X = np.ones((4, 3), np.float32), np.ones((2, 4), np.float32)
NAMES = ["input.1", "params", "class", "path", "arr_0", "a/b", "a=b", "*/", "<b>&", "größe 名"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, PRODUCT, w=W).rename("m.onnx")
    np.save("x.npy", X)


def tensor_names(manifest):
    return [tensor["name"] for tensor in json.loads(Path(manifest).read_text())["tensors"]]


def save_renamed(input, output):
    graph = (model := proto(PRODUCT, w=W)).graph
    graph.input[0].name = graph.node[0].input[0] = input
    graph.output[0].name = graph.node[0].output[0] = output
    onnx.save(model, "m.onnx")


@pytest.mark.parametrize("name", NAMES)
def test_names_survive_the_command_line(as_json, name):
    save_renamed(name, output := f"{name}:0")
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.write("x.npy", f"{name}.npy")
    for given in "x.npz", f"{name}=x.npy", f"{name}=x.npz":
        found = as_json(["run", "m.onnx", "-i", given, "-o", "y.npz"])
        assert (found["inputs"][0]["name"], found["outputs"][0]["name"]) == (name, output)
        assert_same(dict(np.load("y.npz")), {output: X @ W})
    assert as_json("report m.onnx -o r.html")["outputs"][0]["name"] == output
    assert f"<td>{html.escape(output)}</td>" in Path("r.html").read_text("utf-8")
    assert tensor_names(as_json("export m.onnx -o o/model.o")["files"]["manifest"]) == [
        name,
        output,
    ]
    command("gcc", "-Wall", "-Werror", "-fsyntax-only", "o/model.h")


@pytest.mark.parametrize("name", mostly_long(NAMES, "input.1", "params"))
def test_names_survive_in_python(name):
    save_renamed(name, "scores")
    model = staged.onnx.load("m.onnx")
    f, params = staged.compile(staged.mixed_precision(model.apply)), staged.freeze(model.params)
    assert tensor_names(staged.export(f, params, X, path="a.o").manifest) == [name, "scores"]
    if name != "path":  # That keyword is export's own.
        exported = staged.export(f, params, **{name: X}, path="b.o")
        assert tensor_names(exported.manifest) == [name, "scores"]
    unfrozen = staged.export(model.apply, model.params, X, path="c.o")
    assert tensor_names(unfrozen.manifest) == ["params['w']", name, "scores"]
    assert "\nscores " in repr(staged.precision_report(f, params, X))


def test_outputs_keep_their_order_and_names(tmp_path, as_json):
    text = """m (float[2] z, float[2] unused, float[2] a) => (float[2] y, float[2] a, float[2] b) {
        y = Sub(z, a)  b = Identity(y) }"""
    manifest = as_json(f"export {saved(tmp_path, text).name}")["files"]["manifest"]
    assert tensor_names(manifest) == ["z", "unused", "a", "y", "a", "b"]


@pytest.mark.long
def test_a_bundled_model_s_names(as_json):
    names = tensor_names(as_json("export minilm --shape 1,4")["files"]["manifest"])
    assert names[0] == "input_ids" and names[-1] == "last_hidden_state"


def test_a_name_is_only_text_on_any_terminal(monkeypatch):
    save_renamed("größe", "\x1b[2J")
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["run", "m.onnx"]) == 0
    assert all(name in stream.buffer.getvalue() for name in (rb"gr\xf6\xdfe", rb"\x1b[2J"))


def test_an_optional_input(tmp_path, as_json, refusal):
    text = "m (float[2] skipped, float[2] k, float[2] x) => (float[2] y) { y = Mul(x, k) }"
    saved(tmp_path, text, skipped=np.float32([0, 0]), k=np.float32([2, 2]))
    np.save("x.npy", [1, 2])
    np.savez("both.npz", k=[5, 6], x=[1, 2])
    for flags, wanted in {
        "-i x.npy": [2, 4],
        "-i x.npy -i k=x.npy": [1, 4],
        "-i x.npy -i x.npy -i x.npy": [1, 4],
        "-i both.npz": [5, 12],
    }.items():
        assert as_json(f"run model.onnx {flags}")["outputs"][0]["first_values"] == wanted
    assert tensor_names(as_json("export model.onnx -i both.npz")["files"]["manifest"]) == [*"xky"]
    assert "has a default" in refusal("run model.onnx --shape k=2")[1]


@pytest.mark.parametrize(
    ("command", "link", "given"),
    [
        ("export m.onnx --precision model.json -o model.o", None, "model.json"),
        ("export m.onnx --precision model.json -o .", None, "model.json"),
        ("export m.onnx --precision model.json -o a.o", "a.json", "model.json"),
        ("export m.onnx -o a.o", "a.o", "m.onnx"),
        ("export external.onnx -o data.o", None, "data.o"),
        ("export m.onnx -i x.npy -o a.o", "a.weights", "x.npy"),
        ("run m.onnx -i features=x.npy -o ./x.npy", None, "x.npy"),
        ("run m.onnx -i x.npy -o y.npz", "y.npz", "x.npy"),
        ("report m.onnx -o r.html", "r.html", "m.onnx"),
    ],
)
def test_nothing_that_was_given_is_overwritten(refusal, command, link, given):
    staged.Policy().save("model.json")
    external = {"save_as_external_data": True, "location": "data.o", "size_threshold": 0}
    onnx.save(onnx.load("m.onnx"), "external.onnx", **external)
    if link:
        symlink(link, given)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, line = refusal(command)
    assert status == 1 and "would overwrite" in line and given in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.long
def test_a_checkpoint_is_not_overwritten(refusal):
    from huggingface_hub import hf_hub_download

    for name in "config.json", "model.safetensors":
        shutil.copy(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name), name)
    assert "the checkpoint's file" in refusal("export minilm --weights . -o config.o")[1]


@pytest.mark.parametrize("name", ["a.json", "a.h", "a.weights"])
def test_export_replaces_only_an_export_s_files(name):
    def export():
        return staged.export(np.matmul, X, staged.freeze(W), path="a.o")

    Path(name).write_text('{"format": "mine"}')
    with pytest.raises(ArgumentError, match=f"would replace {name}"):
        export()
    assert Path(name).read_text() == '{"format": "mine"}' and not Path("a.o").exists()
    Path(name).write_text("")
    assert export() == export() and Path(name).stat().st_size


@pytest.mark.filterwarnings("default::staged.errors.PrecisionWarning")
@pytest.mark.parametrize("flags", ["", "--features neon", "--target hexagon"])
def test_export_widens_what_the_inputs_need(tmp_path, as_json, flags):
    text = """m (float[2, 4] x) => (float[2, 3] y, float[2, 3] z, float[2, 3] u) {
        ["large"] y = MatMul(x, w)  t = Tanh(x)  ["fine"] z = MatMul(t, w)
        s = Sigmoid(x)  ["pinned"] u = MatMul(s, w) }"""
    saved(tmp_path, text, w=W)
    np.savez("data.npz", x=1e5 * X)
    staged.Policy(scopes={"pinned": "never"}).save("p.json")
    library = Path(shared_library("m"))
    found = as_json(f"export model.onnx --precision p.json -i data.npz -o {library} {flags}")
    assert found["widened"] == ["large/matmul:0"]
    written = library.read_bytes()
    staged.Policy(scopes={"pinned": "never", "large": "never"}).save("p.json")
    assert as_json(f"export model.onnx --precision p.json -o {library} {flags}")["widened"] == []
    assert library.read_bytes() == written
    if not flags:
        status, outputs = call(exported_by(found), 1e5 * X)
        assert status == 0 and [x[0, 0] for x in outputs] == [400000, 4, 4]
