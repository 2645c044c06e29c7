"""`staged run`, `bench`, `report` and `export`."""

import json
import re
import subprocess
import sysconfig
import threading
from pathlib import Path

import numpy as np
import pytest

import staged
from staged.cli import progress
from staged.cli.main import main
from tests.harness import assert_same, normal
from tests.onnx_models import classifier, saved, with_onnxruntime

PAIR = """m (float[n] x, int32[n] y) => (float[n] file, float[n] quotient) {
    real = Cast <to = 1> (y)  file = Sub(x, real)  quotient = Div(x, real) }"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier(tmp_path).rename("classifier.onnx")
    saved(tmp_path, PAIR).rename("pair.onnx")
    np.save("x.npy", normal(3, 16, dtype=np.float64))


@pytest.fixture
def as_json(capsys):
    def run(command):
        assert main([*command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_run(as_json, target):
    found = as_json(f"run classifier.onnx --target {target} --precision float16 -i x.npy -o y.npy")
    assert_same(np.load("y.npy"), with_onnxruntime("classifier.onnx", normal(3, 16)), 5e-3)
    assert found["target"].startswith(target) and found["inputs"][0]["from"] == "x.npy"
    assert found["outputs"][0]["first_values"] == np.load("y.npy").flat[:6].tolist()


@pytest.mark.parametrize(
    "inputs", ["-i named.npz", "-i plain.npz", "-i a.npy -i b.npy", "-i b.npy -i x=a.npy"]
)
def test_ways_to_give_inputs(as_json, inputs):
    x, y = [5.0, 1.0], [2, 0]
    np.savez("named.npz", y=y, x=x)
    np.savez("plain.npz", x, y)
    np.save("a.npy", x)
    np.save("b.npy", y)
    found = as_json(f"run pair.onnx {inputs} -o out.npz")
    assert found["outputs"][1]["first_values"] == [2.5, "Infinity"]
    assert np.load("out.npz")["file"].tolist() == [3, 1]


def test_a_bundled_model_on_a_seeded_shape(capsys):
    assert main(["run", "minilm", "--shape", "2,9"]) == 0
    printed = capsys.readouterr().out
    assert "attention_mask: int32[2,9] (seeded)" in printed
    assert re.search(r"last_hidden_state +float32\[2,9,384\]", printed)


def test_bench(as_json):
    found = as_json("bench classifier.onnx --shape x=8x16 --runs 7 --threads 1 --profile")
    assert found["runs"] == 7 and 0 < found["min_ms"] <= found["median_ms"] <= found["p90_ms"]
    assert any("classifier.onnx:/hidden/Gemm" in kernel["sources"] for kernel in found["kernels"])


def test_report_with_a_saved_policy(as_json):
    staged.Policy(scopes={"head": "never"}).save("policy.json")
    found = as_json("report classifier.onnx --precision policy.json -o report.html")
    assert [site["dtype"] for site in found["sites"]] == ["float16", "float32"]
    assert found["outputs"][0]["name"] == "scores" and 0 < found["outputs"][0]["error"] < 5e-3
    assert "/hidden/Gemm" in Path("report.html").read_text()


def test_export(as_json):
    files = as_json("export classifier.onnx --target hexagon")["files"]
    assert files["library"] == "classifier-hexagon/model.o"
    assert "hexagon" in json.loads(Path(files["manifest"]).read_text())["target"]["triple"]


def test_the_installed_command_passes_on_a_warning():
    np.save("x.npy", normal(3, 16) * 1e6)
    command = [Path(sysconfig.get_path("scripts"), "staged"), "run", "classifier.onnx"]
    command += ["-i", "x.npy", "--precision", "float16"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"^warning: [\s\S]*/hidden/Gemm", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "required"),
        ("run resnet", "resnet50, bert"),
        ("run none.onnx", "No such file"),
        ("run x.npy", "not an ONNX"),
        ("run classifier.onnx --target cuda", "invalid choice"),
        ("run classifier.onnx --precision half", "float16"),
        ("run classifier.onnx --device 0", "--target vulkan"),
        ("run classifier.onnx -i none.npy", "No such file"),
        ("run classifier.onnx -i pair.onnx", "not a whole .npy"),
        ("run classifier.onnx -i y=x.npy", "no input 'y'"),
        ("run classifier.onnx -i x.npy -i x.npy", "too many"),
        ("run classifier.onnx --shape 3,15", "takes float32[batch,16]"),
        ("run classifier.onnx --shape 3,-1", "not a shape"),
        ("run classifier.onnx --shape 99999999999,16", "memory"),
        ("run classifier.onnx -o none/y.npy", "no folder"),
        ("run pair.onnx -o y.npy", "2 outputs"),
        ("run pair.onnx -i x.npy", "no file gives the input 'y'"),
        ("run pair.onnx -i x.npy -i x.npy", "do not fit 'y'"),
        ("run pair.onnx --shape 2 --shape 3", "at pair.onnx:Sub"),
        ("bench classifier.onnx --runs 0", "positive"),
        ("export classifier.onnx --target vulkan", "cannot be exported"),
        ("export classifier.onnx -o x.npy/model.o", "x.npy"),
    ],
)
def test_bad_input_gets_one_line(capsys, command, words):
    try:
        status = main(command.split())
    except SystemExit as exit:
        status = exit.code
    printed, errors = capsys.readouterr()
    (line,) = (line for line in errors.splitlines() if not line.endswith("..."))
    assert status and not printed and line.startswith("error: ") and words in line


def test_only_a_long_step_shows(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 600)
    with progress.step("Quick"):
        pass
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    before = set(threading.enumerate())
    with progress.step("Slow"):
        for clock in set(threading.enumerate()) - before:
            clock.join()
    assert capsys.readouterr() == ("", "Slow...\n")
