"""`staged calibrate`, `--tolerance`, and an export under a tolerance."""

from pathlib import Path

import numpy as np
import pytest

import staged
from staged.cli.main import main
from staged.errors import PrecisionWarning
from tests.harness import normal, relative_error, shared_library
from tests.onnx.onnx_models import saved
from tests.precision.rounding_cases import folded_scaler
from tests.tools.test_export import call, exported_by

SCALER, (OFFSET, W) = folded_scaler()
EXPECTED = SCALER(np.float64(OFFSET), np.float64(W))
_NODES = """{ ["scaler"] p = MatMul(x, w)  y = Sub(p, b)  t = Sin(x)  ["fine"] z = MatMul(t, w) }"""
pytestmark = pytest.mark.filterwarnings("default::staged.errors.PrecisionWarning")


def save_model(rows):
    text = f"m (float[{rows}, 16] x) => (float[{rows}, 8] y, float[{rows}, 8] z) {_NODES}"
    saved(Path(), text, w=W, b=2000 * W.sum(0))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(64)
    np.savez("rough.npz", x=OFFSET)
    np.savez("mild.npz", x=normal(64, 16))


def test_a_policy_is_found_saved_and_used(as_json, capsys):
    found = as_json("calibrate model.onnx -i rough.npz --tolerance 1e-3 -o policy.json")
    assert found["widened"] == ["scaler/matmul:0"] and found["samples"] == 1
    assert staged.Policy.load("policy.json").sites == found["policy"]["sites"]
    command = "run model.onnx -i rough.npz --precision policy.json -o y.npz"
    assert main(command.split()) == 0
    assert "warning" not in capsys.readouterr().err
    assert relative_error(np.load("y.npz")["y"], EXPECTED) < 1e-3


@pytest.mark.parametrize(
    ("rows", "files", "count"),
    [
        (64, "-i mild.npz -i rough.npz -i mild.npz", 3),
        (64, "-i mild.npy -i x=rough.npz", 2),
        (64, "-i stack.npz", 2),
        (1, "-i rough.npz", 64),
        ("n", "-i rough.npz", 1),
    ],
)
def test_the_ways_to_give_several_samples(as_json, rows, files, count):
    save_model(rows)
    np.save("mild.npy", normal(64, 16))
    np.savez("stack.npz", x=np.stack([normal(64, 16), OFFSET]))
    found = as_json(f"calibrate model.onnx {files}")
    assert found["samples"] == count and "scaler/matmul:0" in found["widened"]


def test_seeded_inputs_are_said_to_be(capsys):
    assert main(["calibrate", "model.onnx"]) == 0
    printed, errors = capsys.readouterr()
    assert "seeded inputs" in errors and "precision=staged.Policy('float16')" in printed


def test_run_bench_and_report(as_json, capsys):
    flags = "model.onnx -i rough.npz --precision float16"
    assert main(f"run {flags}".split()) == 0
    assert "rounding of scaler/matmul:0" in capsys.readouterr().err
    assert as_json(f"run {flags} --tolerance 1e-3 -o y.npz")["widened"] == ["scaler/matmul:0"]
    assert relative_error(np.load("y.npz")["y"], EXPECTED) < 1e-3
    assert as_json(f"bench {flags} --tolerance 1e-3 --runs 2")["widened"] == ["scaler/matmul:0"]
    found = as_json(f"report {flags} --tolerance 1e-3")
    assert "above 0.001" in found["verdict"] and found["policy"]["sites"]


def test_an_export_meets_it_on_the_inputs_that_it_is_given(as_json, tmp_path):
    flags = f"--precision float16 --tolerance 1e-3 -o {shared_library('m')}"
    exported = exported_by(as_json(f"export model.onnx -i rough.npz {flags}"))
    f = staged.compile(SCALER, precision="float16", tolerance=1e-3)
    with pytest.warns(PrecisionWarning, match="matmul:0 is now in float32"):
        from_python = staged.export(
            f, OFFSET, staged.freeze(W), path=tmp_path / shared_library("f")
        )
    for library in exported, from_python:
        status, outputs = call(library, OFFSET)
        assert status == 0 and relative_error(outputs[0], EXPECTED) < 1e-3


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run model.onnx --tolerance 0", "not a positive number"),
        ("calibrate model.onnx --tolerance nan", "not a positive number"),
        ("calibrate model.onnx --tolerance 1%", "not a positive number"),
        ("calibrate model.onnx -o policy.txt", "does not end in .json"),
        ("calibrate model.onnx --precision p.json -o p.json", "would overwrite the policy"),
        ("calibrate model.onnx -i odd.npy", "65"),
    ],
)
def test_refusals(refusal, command, cause):
    staged.Policy().save("p.json")
    np.save("odd.npy", normal(65, 16))
    assert cause in refusal(command)[1]


def test_the_commands_know_the_quantised_rungs(as_json):
    text = "m (float[4, 64] x) => (float[4, 32] y) { y = MatMul(x, w) }"
    saved(Path(), text, w=(w := normal(64, 32)))
    np.savez("x.npz", x=(x := normal(4, 64)))
    command = "calibrate model.onnx -i x.npz --precision int4 --tolerance 0.02 -o policy.json"
    assert list(as_json(command)["policy"]["sites"].values()) == ["int8"]
    assert as_json("report model.onnx -i x.npz --precision int4")["sites"][0]["dtype"] == "int4"
    for precision, low, high in ("int4", 0.03, 0.1), ("policy.json", 1e-3, 0.02):
        as_json(f"run model.onnx -i x.npz --precision {precision} -o y.npz")
        assert low < relative_error(np.load("y.npz")["y"], x @ w) < high
        found = as_json(f"export model.onnx --precision {precision} -o {shared_library(low)}")
        status, (y,) = call(exported_by(found), x)
        assert status == 0 and np.array_equal(y, np.load("y.npz")["y"])
