"""Exported code is linked and run without Python: from C, and under the emulators."""

import ctypes
import hashlib
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import ArgumentError, PrecisionWarning, RangeError
from staged.runtime.host_memory import aligned_bytes
from staged.support import host
from staged.targets import machine_code
from staged.targets.linking.tools import link
from staged.tools.exporting.paths import Exported
from tests import cpu_only
from tests.harness import ROOT, assert_same, normal, shared_library, small_integers
from tests.models.resnet_inputs import INPUTS

W, X = small_integers(40, 70), small_integers(9, 40)


def layer(w, x):
    y = staged.fori_loop(0, x[0, 0].astype(snp.int32) % 3 + 1, lambda i, y: y - i, nn.relu(x @ w))
    return y, snp.sqrt(y.max(1) ** 2)


def command(*words, **options):
    cpu_only.needs(words[0])
    done = subprocess.run(list(map(str, words)), capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def exported_by(printed):
    """The files of `staged export --json`."""
    files = {kind: printed["files"].get(kind) for kind in Exported._fields}
    return Exported(**{kind: name and Path(name).resolve() for kind, name in files.items()})


def call(exported, *inputs, weights=None):
    """The status and the outputs of a shared library, from its manifest alone."""
    manifest = json.loads(exported.manifest.read_text())
    given, outputs = iter(inputs), []
    arrays = []
    for tensor in manifest["tensors"]:
        if tensor["role"] == "output":
            outputs.append(np.zeros(tensor["shape"], tensor["dtype"]))
        arrays.append(outputs[-1] if tensor["role"] == "output" else next(given))
    if manifest["weights_bytes"]:
        arrays.append(np.fromfile(weights or exported.weights, np.uint8))
    arrays.append(aligned_bytes(manifest["workspace_bytes"] + manifest["thread_bytes"] + 1)[1:])
    entry = ctypes.CDLL(str(exported.library))[manifest["entry"]]
    return entry(*(ctypes.c_void_p(x.ctypes.data) for x in arrays), None, None), outputs


@pytest.mark.parametrize("link_params", [True, False])
def test_a_shared_library_and_its_manifest(tmp_path, link_params):
    f = staged.compile(layer, target=Target.cpu(link_params=link_params), precision="float16")
    exported = staged.export(
        f, staged.freeze(W), X, path=tmp_path / "new" / shared_library("my-layer")
    )
    status, outputs = call(exported, X)
    assert status == 0
    assert_same(tuple(outputs), f(staged.freeze(W), X))
    manifest = json.loads(exported.manifest.read_text())
    assert (manifest["version"], manifest["entry"]) == (1, "my_layer_run")
    assert (exported.weights is None) == link_params
    assert sorted(tmp_path.glob("new/*")) == sorted(filter(None, exported))
    for file in manifest["files"].values():
        contents = (tmp_path / "new" / file["name"]).read_bytes()
        assert hashlib.sha256(contents).hexdigest() == file["sha256"]
    assert command("nm", "-D", exported.library).split()[1:] == [b"T", b"my_layer_run"]


def test_complex_tensors_have_numpy_s_layout(tmp_path):
    z = np.complex64(X + 1j * X[::-1])
    exported = staged.export(
        lambda z: snp.fft.fft(z) * 2j, z, path=tmp_path / shared_library("spectrum")
    )
    status, (spectrum,) = call(exported, z)
    assert status == 0
    assert_same(spectrum, np.fft.fft(z) * 2j, 1e-6, terms=100)
    command("gcc", "-std=c99", "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", exported.header)


def test_each_status(tmp_path):
    f = staged.compile(snp.matmul, precision="float16")
    exported = staged.export(f, X, staged.freeze(W), path=tmp_path / shared_library("a"))
    retrained = staged.export(f, X, staged.freeze(-W), path=tmp_path / shared_library("b"))
    other = staged.export(f, X[:2], staged.freeze(W), path=tmp_path / shared_library("c"))
    assert call(exported, X * 1e5)[0] == call(exported, X * 1e-9)[0] == 1
    assert call(exported, aligned_bytes(X.nbytes + 1)[1:])[0] == 2
    assert call(exported, X, weights=other.weights)[0] == 3
    status, (product,) = call(exported, X, weights=retrained.weights)
    assert status == 0 and (product == X @ -W).all()


def test_donated_plain_and_empty_arguments(tmp_path):
    def step(scale, state, nothing):
        return state["sum"].max(), {"sum": state["sum"] * scale}, nothing

    state, args = {"sum": X.copy()}, (np.float32(3), np.zeros((0, 2), np.int8))
    f = staged.compile(step, donate_argnums=1)
    exported = staged.export(
        f, args[0], state, nothing=args[1], path=tmp_path / shared_library("3")
    )
    status, (largest, _) = call(exported, np.array(args[0]), state["sum"], args[1])
    assert (status, largest) == (0, X.max()) and (state["sum"] == 3 * X).all()
    command("gcc", "-std=c99", "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", exported.header)


def test_a_weight_out_of_range_is_widened_before_export(tmp_path):
    args, path = (X, staged.freeze(W * 2**16)), tmp_path / shared_library("wide")
    with pytest.raises(RangeError):
        staged.export(
            staged.compile(snp.matmul, precision="float16", on_overflow="raise"), *args, path=path
        )
    with pytest.warns(PrecisionWarning):
        exported = staged.export(staged.compile(snp.matmul, precision="float16"), *args, path=path)
    assert (call(exported, X)[1][0] == X @ W * 2**16).all()


def test_a_failure_leaves_the_earlier_files(tmp_path):
    exported = staged.export(layer, staged.freeze(W), X, path=tmp_path / "layer.o")
    exported.manifest.unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    exported.manifest.mkdir()
    with pytest.raises(OSError, match=r"layer\.json"):
        staged.export(layer, staged.freeze(-W), X[:3], path=exported.library)
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


def test_what_cannot_be_exported(tmp_path):
    with pytest.raises(ArgumentError, match=r"End it in '\.c'"):
        staged.export(staged.compile(layer, target="vulkan"), W, X, path=tmp_path / "a.o")
    for path in tmp_path / "a.exe", None:
        with pytest.raises(ArgumentError, match=r"End it in '\.o' or '\.\w+'"):
            staged.export(layer, W, X, path=path)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_the_c_caller_in_the_docs_runs_resnet_on_its_own_threads(tmp_path):
    model, x = staged.models.load("resnet50"), np.ascontiguousarray(INPUTS["photo"]())
    f = staged.compile(model.apply, target=Target.cpu(link_params=True), precision="float16")
    params = staged.freeze(model.params)
    exported = staged.export(f, params, x, path=tmp_path)
    neighbour = staged.export(layer, staged.freeze(W), X, path=tmp_path / "neighbour.o")
    assert command("nm", "--undefined-only", exported.library) == b""
    source, _ = re.findall(r"```c\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    (tmp_path / "main.c").write_text(source)
    objects = exported.library, neighbour.library
    command("gcc", "-Wall", "-Werror", "-fopenmp", "main.c", *objects, "-o", "main", cwd=tmp_path)
    assert command(tmp_path / "main", input=x.tobytes()) == f(params, x).tobytes()


#: By architecture: the words of `system_call(a, b, c, number)`, and the emulator.
_BARE_MACHINES = {
    "hexagon": ([0x7063C006, 0x5400C004, 0x529FC000], ["qemu-hexagon", "-cpu", "v67"]),
    "aarch64": ([0xAA0303E8, 0xD4000001, 0xD65F03C0], ["qemu-aarch64"]),
}


def run_bare(target, exported, x, folder, **sizes):
    """Calls the entry point from a program with no C library, and returns its outputs."""
    manifest, (words, emulator) = (
        json.loads(exported.manifest.read_text()),
        _BARE_MACHINES[target.architecture],
    )
    outputs = [
        np.zeros([eval(str(size), dict(sizes)) for size in its["shape"]], its["dtype"])
        for its in manifest["tensors"][1:]
    ]
    given = [x.tobytes(), *(its.tobytes() for its in outputs)]
    given += [exported.weights.read_bytes()] if exported.weights else []
    given.append(bytes(manifest["workspace_bytes"] + manifest["thread_bytes"]))
    passed = "".join(f"i64 {size}, " for size in sizes.values())
    passed += "".join(f"ptr @data{at}, " for at in range(len(given)))
    types = ["i64"] * len(sizes) + ["ptr"] * (len(given) + 2)
    lines = [
        f"@data{at} = global [{len(data)} x i8] [{', '.join(f'i8 {x}' for x in data)}], align 128"
        for at, data in enumerate(given)
    ]
    lines += [
        f"@system_call = constant [3 x i32] [{', '.join(f'i32 u{word:#x}' for word in words)}], "
        'section ".text.system_call", align 16',
        f"declare i32 @{manifest['entry']}({', '.join(types)})",
        "define void @_start() {",
        f"%status = call i32 @{manifest['entry']}({passed}ptr null, ptr null)",
        *(
            f"call i32 @system_call(i32 1, ptr @data{at}, i32 {its.nbytes}, i32 64)"
            for at, its in enumerate(outputs, 1)
        ),
        "call i32 @system_call(i32 %status, ptr null, i32 0, i32 93)\nunreachable\n}",
    ]
    objects = machine_code.object_file("\n".join(lines), target), exported.library.read_bytes()
    link(objects, ["-static", "-e", "_start"], folder / "main")
    written = command(*emulator, folder / "main", cwd=folder)
    starts = np.cumsum([0, *(its.nbytes for its in outputs)])
    return tuple(
        np.frombuffer(written, its.dtype, its.size, start).reshape(its.shape)
        for its, start in zip(outputs, starts, strict=False)
    )


@pytest.mark.parametrize("link_params", [True, False])
@pytest.mark.parametrize("machine", ["hexagon", "aarch64"])
def test_another_machine_s_object_runs_under_its_emulator(tmp_path, machine, link_params):
    def model(w, x):
        image = nn.conv(x.reshape(1, 4, 9, 10), w[:8, :36].reshape(8, 4, 3, 3), padding=1)
        return *layer(w, x), image, nn.softmax(nn.gelu(x @ w) / 8)

    target = Target.hexagon(hvx=False, link_params=link_params)
    target = (
        target if machine == "hexagon" else Target.cpu(features="neon", link_params=link_params)
    )
    f, w = staged.compile(model, target=target, precision="float16"), staged.freeze(W)
    if machine == "aarch64" != host.processor()[0]:
        assert re.search(r"fmla\s+v\d+\.4s", f.lower(w, X).as_text("assembly"))
    actual = run_bare(target, staged.export(f, w, X, path=tmp_path / "model.o"), X, tmp_path)
    assert_same(actual, staged.compile(model, precision="float16")(w, X), 1e-6, terms=1)


@pytest.mark.parametrize(
    "target", [Target.hexagon("v73"), Target.cpu(features="neon", system="linux")], ids=str
)
def test_another_machine_s_shared_library_needs_nothing(tmp_path, target):
    def f(w, x, n):
        return nn.softmax(x @ w), snp.sqrt(x), n // (n + 3), n.astype(snp.float64) / (n + 1)

    args = staged.freeze(normal(40, 70)), X, np.arange(5)
    exported = staged.export(staged.compile(f, target=target), *args, path=tmp_path / "libf.so")
    dynamic = command("readelf", "--dynamic", "--dyn-syms", exported.library).decode()
    assert "f_run" in dynamic and dynamic.count("UND") == 1  # The null symbol.
    assert "NEEDED" not in dynamic and "TEXTREL" not in dynamic
