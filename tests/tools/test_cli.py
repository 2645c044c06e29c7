"""`staged run`, `bench`, `report` and `export`."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest

import staged
from staged.cli import progress
from staged.cli.job import Job
from staged.cli.main import main
from staged.runtime.hexagon.emulator import as_emulated
from staged.support import host
from tests import cpu_only
from tests.harness import assert_same, normal
from tests.onnx.onnx_models import classifier, saved, with_onnxruntime

PAIR = """m (float[n] x, int32[n] y) => (float[n] file, float[n] quotient) {
    real = Cast <to = 1> (y)  file = Sub(x, real)  quotient = Div(x, real) }"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier(tmp_path).rename("classifier.onnx")
    saved(tmp_path, PAIR).rename("pair.onnx")
    np.save("x.npy", normal(3, 16, dtype=np.float64))


@pytest.mark.parametrize("target", ["cpu", "vulkan", "opencl"])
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


def test_vulkan_beside_opencl(as_json):
    command = "run classifier.onnx --target vulkan --precision float16 -i x.npy --compare opencl"
    compared = as_json(command)["compared"]
    (scores,) = compared["outputs"]
    assert compared["target"].startswith("opencl (") and scores["name"] == "scores"
    assert scores["relative_error"] < 1e-5 and scores["largest"] < 1e-5


def test_what_a_comparison_counts(monkeypatch, capsys):
    np.savez("in.npz", x=[5.0, 0.0, 3.0], y=[2, 0, 1])  # It gives [3, 0, 2] and [2.5, NaN, 3].
    for others, rows in {
        ((3, 0, 2), (2.5, np.nan, 3)): "file 0 0 0 quotient 0 0 0",
        ((3, 0, 4), (2.5, 1, 3)): "file 0.4 2 1 quotient inf inf 1",
        ((np.nan, 0, 2), (2.5,)): "file inf inf 1 quotient - - its shape there is [1]",
    }.items():
        monkeypatch.setattr(Job, "call_on", lambda *_, xs=others: map(np.float32, xs))
        assert main(["run", "pair.onnx", "-i", "in.npz", "--compare", "cpu"]) == 0
        assert " ".join(capsys.readouterr().out.split()).endswith(f"that differ {rows}")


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
    assert Path(files["library"]) == Path("classifier-hexagon/model.o")
    assert "hexagon" in json.loads(Path(files["manifest"]).read_text())["target"]["triple"]
    assert Path(files["idl"]) == Path("classifier-hexagon/model_fastrpc.idl")


def test_an_export_for_another_system(as_json):
    files = as_json("export classifier.onnx --system android -i x.npy --precision float16")["files"]
    triple = json.loads(Path(files["manifest"]).read_text())["target"]["triple"]
    assert triple == "aarch64-unknown-linux-android"


def test_an_export_with_sizes_that_vary(as_json, capsys):
    found = as_json("export classifier.onnx --varying x=rows<=8,_ -i x.npy --precision float16")
    assert found["sizes"] == [{"name": "rows", "min": 1, "max": 8}]
    assert "int64_t size0_rows" in Path(found["files"]["header"]).read_text()
    assert main(["export", "pair.onnx", "--varying", "y=m<=9"]) == 0
    assert "It serves m from 1 to 9." in capsys.readouterr().out
    found = as_json("export pair.onnx --varying m<=9 --varying k<=5 --shape 2")
    assert found["varying"] == {"x": "m<=9", "y": "k<=5"} and len(found["conditions"]) == 1


@pytest.mark.long
def test_a_mask_varies_with_its_ids(as_json):
    found = as_json("export minilm --precision float16 --varying input_ids=batch<=8,length<=64")
    assert found["varying"]["attention_mask"] == "batch,length" and not found["conditions"]
    assert [(x["min"], x["max"]) for x in found["sizes"]] == [(1, 8), (1, 64)]


def test_run_and_bench_with_sizes_that_vary(as_json):
    found = as_json("run classifier.onnx -i x.npy --varying rows,... -o y.npy")
    assert found["varying"] == {"x": "rows,..."}
    assert_same(np.load("y.npy"), with_onnxruntime("classifier.onnx", normal(3, 16)), 1e-5)
    fixed, varying = (
        as_json(f"bench classifier.onnx --shape 8x16 --runs 1 --profile {flag}")["kernels"]
        for flag in ("", "--varying rows<=64,_")
    )
    assert sum(x["flops"] for x in varying) == sum(x["flops"] for x in fixed)


def test_the_installed_command_passes_on_a_warning():
    np.save("x.npy", normal(3, 16) * 1e6)
    installed = shutil.which("staged", path=sysconfig.get_path("scripts"))
    # Under an emulator, staged is on the path and is not installed.
    command = (
        [installed] if installed or not cpu_only.is_chosen else [sys.executable, "-m", "staged"]
    )
    command += ["run", "classifier.onnx"]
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
        ("run classifier.onnx --arch v73", "--target hexagon"),
        ("run classifier.onnx --target hexagon --features avx2", "--target cpu"),
        ("run classifier.onnx --features sse9", "avx2"),
        ("run classifier.onnx --target hexagon --arch v1", "v68"),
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
        ("run classifier.onnx --varying y=n,_", "no input 'y'"),
        ("run classifier.onnx --varying n<8,_", "'n<8' in 'n<8,_' is invalid"),
        ("run classifier.onnx --varying n", "one term for each axis"),
        ("run classifier.onnx --varying n<=2,_ -i x.npy", "past the bound n<=2"),
        ("export classifier.onnx --varying n,_", "n has no bound"),
        ("bench classifier.onnx --runs 0", "positive"),
        ("export classifier.onnx --target vulkan -o a.o", "End it in '.c'"),
        ("export classifier.onnx -o x.npy/model.o", "x.npy"),
    ],
)
def test_bad_input_gets_one_line(refusal, command, words):
    assert words in refusal(command)[1]


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_damaged_input_gets_one_line(refusal, name):
    np.savez("x.npz", x=normal(3, 16))
    whole = bytearray(Path(name).read_bytes())
    # A bracket left open in the header, or a method of compression that does not exist.
    whole[whole.index(b"}") if name == "x.npy" else whole.index(b"PK\1\2") + 10] = ord("(")
    Path(name).write_bytes(whole)
    assert f"cannot read {name}" in refusal(f"run classifier.onnx -i {name}")[1]


def test_an_input_too_large_to_seed(tmp_path, refusal):
    saved(tmp_path, f"m (float[{2**40}, {2**40}] x) => (float[a, b] y) {{ y = Neg(x) }}")
    assert "the input 'x' needs" in refusal("run model.onnx")[1]


@pytest.mark.skipif(host.processor()[0] != "x86_64", reason="It runs x86-64 code.")
def test_the_cpu_s_features(as_json):
    found = as_json("run classifier.onnx --features baseline --threads 1")
    assert found["target"] == "cpu (x86-64, 128-bit vectors, 1 threads)"


@pytest.mark.parametrize(
    ("flags", "cpu", "features", "words"),
    [
        ("--features neon", "generic", ["neon"], "aarch64"),
        ("--target hexagon --arch v73 --hvx off", "hexagonv73", [], "v73, no HVX"),
    ],
)
def test_export_says_what_it_wrote(as_json, flags, cpu, features, words):
    found = as_json(f"export pair.onnx {flags}")
    target = json.loads(Path(found["files"]["manifest"]).read_text())["target"]
    assert (target["cpu"], target["features"]) == (cpu, features) and words in found["target"]


def test_it_says_which_code_ran(as_json, capsys):
    ran = f"{as_emulated(staged.Target.hexagon('v69'))}, under the emulator QEMU"
    flags = "pair.onnx --target hexagon --arch v69 --shape 4"
    assert as_json(f"run {flags}")["target"] == ran
    assert main(f"bench {flags} --runs 1 --profile".split()) == 0
    assert capsys.readouterr().out.count(ran) == 2


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_step_shows_a_count_and_the_time(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 600)
    steps = progress.Progress(3)
    with steps.step("Quick"):
        pass
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with steps.step("Slow", calls=range(1200)):
        while not sys.stderr.getvalue():
            time.sleep(0.01)
    line, erase = r"Step 2 of 3, \d+ s: Slow, 1,200 calls timed\.\.\.", r"\r\x1b\[K"
    printed, shown = capsys.readouterr()
    assert not printed
    assert re.fullmatch(f"({erase}{line})+{erase}" if is_terminal else f"({line}\n)+", shown)


def test_a_reader_that_leaves_early_is_no_error():
    words = [sys.executable, "-m", "staged", "run", "classifier.onnx", "-i", "x.npy"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        said = [line for line in process.stderr if not line.startswith(b"Step ")]
        assert (said, process.wait()) == ([], 141)
