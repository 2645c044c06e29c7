"""An export for Vulkan is built by a C compiler, and run under the validation layer."""

import ctypes
import json
import os
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import ArgumentError
from staged.jit import platforms
from staged.runtime.gpu import watchdog
from staged.tools.exporting.vulkan import tables
from tests.harness import ROOT, assert_same, has_float64, normal, relative_error, small_integers
from tests.models.resnet_inputs import INPUTS
from tests.tools.test_export import W, X, command, layer

pytestmark = pytest.mark.each_driver
STRICT = "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"
VALIDATING = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}
NO_DEVICE = 5


class Session:
    """An export as a shared library, called from its manifest alone."""

    def __init__(self, exported, weights=None, device=None):
        self.manifest, path = json.loads(exported.manifest.read_text()), exported.library
        command("gcc", *STRICT, "-shared", "-fPIC", path, "-o", path.with_suffix(".so"), "-ldl")
        self.library, self.handle = ctypes.CDLL(str(path.with_suffix(".so"))), ctypes.c_void_p()
        given = [(weights or exported.weights).read_bytes()] if exported.weights else []
        self.status = self.library[self.manifest["open"]](*given, device, ctypes.byref(self.handle))

    def __call__(self, *arrays, sizes=()):
        pointers = (x if x is None else ctypes.c_void_p(x.ctypes.data) for x in arrays)
        return self.library[self.manifest["entry"]](
            self.handle, *map(ctypes.c_int64, sizes), *pointers
        )

    def __del__(self):
        self.library[self.manifest["close"]](self.handle)


def exported_to(path, function, *args, target="vulkan", **options):
    return staged.export(staged.compile(function, target=target, **options), *args, path=path)


def run_the_caller_in_the_docs(exported, x):
    (source,) = re.findall(
        r"```c\n(.*?)```", (ROOT / "docs/vulkan-export.md").read_text(), re.DOTALL
    )
    folder = exported.library.parent
    (folder / "main.c").write_text(source)
    x.tofile(folder / "input")
    command("gcc", *STRICT, "main.c", "model.c", "-o", "main", "-ldl", cwd=folder)
    said = command(
        "./main", "model.weights", "input", "output", cwd=folder, env=os.environ | VALIDATING
    )
    assert b"VUID" not in said and b"HAZARD" not in said, said.decode()
    return np.fromfile(folder / "output", np.float32)


def _block(w, x):
    y = nn.relu(x @ w[0])
    y = staged.cond(x[0, 0] > 0, lambda: y + 1, lambda: y - 1)
    heads = y.reshape(1, -1, 2, 32) / 16
    return nn.dot_product_attention(heads, heads, heads).reshape(y.shape) @ w[1]


@pytest.mark.parametrize("has_a_gpu", [False, True])
def test_a_c_program_needs_only_the_loader(tmp_path, monkeypatch, device, has_a_gpu):
    """With a GPU the export uses all that it has. The driver here stands in for one."""
    monkeypatch.setattr(device.physical, "kind", "integrated" if has_a_gpu else "software")
    monkeypatch.setattr(tables, "_CHUNK_BYTES", 1024)
    monkeypatch.setitem(watchdog.MOST_WORK, "software", 1 << 18)
    w, x = staged.freeze([small_integers(40, 64), small_integers(64, 12)]), small_integers(90, 40)
    exported = exported_to(tmp_path, _block, w, x, precision="float16")
    assert [path.name for path in exported] == ["model.c", "model.h", "model.weights", "model.json"]
    assert json.loads(exported.manifest.read_text())["version"] == 3
    expected = staged.compile(_block, precision="float16")(w, x)
    assert relative_error(run_the_caller_in_the_docs(exported, x), expected.ravel()) < 1e-3
    without = os.environ | {"VK_DRIVER_FILES": "/none", "VK_ICD_FILENAMES": "/none"}
    words = "./main", "model.weights", "input", "output"
    assert subprocess.run(words, cwd=tmp_path, env=without, check=False).returncode == NO_DEVICE


@pytest.mark.parametrize("profile", [None, "mobile", "minimum"])
def test_loops_and_several_results(tmp_path, profile):
    target = Target.vulkan(profile=profile)
    session = Session(
        exported_to(tmp_path / "my layer.c", layer, staged.freeze(W), X, target=target)
    )
    assert session.manifest["entry"] == "my_layer_run"
    for x in X, X + 1, X + 2:
        outputs = np.zeros((9, 70), np.float32), np.zeros(9, np.float32)
        assert session(x, *outputs) == 0
        assert_same(outputs, layer(W, x))


def test_each_status(tmp_path):
    def export(name, x, w):
        return exported_to(tmp_path / name, snp.matmul, x, staged.freeze(w), precision="float16")

    exported, retrained, other = export("a.c", X, W), export("b.c", X, -W), export("c.c", X[:2], W)
    session, y = Session(exported, retrained.weights), np.zeros((9, 70), np.float32)
    assert [session(X * 1e5, y), session(X * 1e-9, y), session(None, y), session(X, y)] == [
        1,
        1,
        2,
        0,
    ]
    assert_same(y, X @ -W)
    assert Session(other, exported.weights).status == 3
    assert Session(retrained, device=b"no such card").status == NO_DEVICE


def test_a_device_that_lacks_something_is_refused(tmp_path, monkeypatch, device):
    x = normal(9, dtype=np.float64)
    session = Session(exported_to(tmp_path / "doubles.c", lambda x: x * x, x))
    assert session.manifest["target"]["features"] == ["shaderFloat64"]
    assert session.status == (0 if has_float64("vulkan") else NO_DEVICE)
    monkeypatch.setattr(platforms, "ANY_GPU", replace(platforms.ANY_GPU, workgroup_count=2**31))
    monkeypatch.setattr(device.physical, "kind", "software")
    wide = exported_to(tmp_path / "wide.c", lambda x: snp.full(2**25, x), 1.0)
    assert Session(wide).status == (
        NO_DEVICE if device.physical.profile.workgroup_count < 2**17 else 0
    )


def test_a_donated_array_may_stay_on_the_device(tmp_path):
    def step(cache, at, row, nothing):
        cache = cache.at[at].set(row)
        return cache, cache.sum(0), nothing

    cache, rows, total = np.zeros((6, 5), np.float32), small_integers(6, 5), np.zeros(5, np.float32)
    session = Session(exported_to(tmp_path, step, cache, 0, rows[0], rows[:0], donate_argnums=0))
    assert session(None, np.array(0, np.int32), rows[0], None, total, None) == 2
    for at in range(6):
        assert (
            session(None if at else cache, np.array(at, np.int32), rows[at], None, total, None) == 0
        )
        assert_same(total, rows[: at + 1].sum(0))
    assert_same(cache[:2], rows[:2] * np.float32([[1], [0]]))


def test_sizes_that_vary(tmp_path):
    def pairs(w, x):
        sums = staged.scan(lambda total, row: (total + row,) * 2, snp.zeros(70), x @ w)[1]
        return sums.reshape(-1, 2, 70).max(1)

    options = {"shapes": (None, "rows<=300, _"), "precision": "float16"}
    session = Session(exported_to(tmp_path, pairs, staged.freeze(W), X[:8], **options))
    layout = np.zeros(6, np.int64)
    for rows in 8, 300, 2, 34, 34:
        measure = session.library[session.manifest["measure"]]
        assert measure(ctypes.c_int64(rows), ctypes.c_void_p(layout.ctypes.data)) == 0
        assert layout.tolist() == [rows, 40, rows * 160, rows // 2, 70, rows * 140]
        x, y = small_integers(rows, 40), np.zeros(layout[3:5], np.float32)
        assert session(x, y, sizes=[rows]) == 0
        assert_same(y, (x @ W).cumsum(0).reshape(-1, 2, 70).max(1))
    assert {session(x, y, sizes=[rows]) for rows in (0, 7, 302, -2, 2**62)} == {4}


def test_names_stay_text_and_a_source_file_is_not_replaced(tmp_path):
    name = '*/ "\n#error'
    exported = exported_to(tmp_path / 'a"b.c', lambda x: x[name] + 1, {name: X})
    assert Session(exported).status == 0 and exported.weights is None
    (tmp_path / "model.c").write_text("int main;")
    with pytest.raises(ArgumentError, match="which no export wrote"):
        exported_to(tmp_path, layer, W, X)


@pytest.mark.long
def test_the_command(tmp_path, as_json):
    files = as_json(f"export minilm --target vulkan -o {tmp_path}")["files"]
    assert files["library"] == str(tmp_path / "model.c")


@pytest.mark.long
def test_resnet(tmp_path):
    model, x = staged.models.load("resnet50"), np.ascontiguousarray(INPUTS["photo"]())
    exported = exported_to(
        tmp_path, model.apply, staged.freeze(model.params), x, precision="float16"
    )
    expected = staged.compile(model.apply)(model.params, x)
    assert relative_error(run_the_caller_in_the_docs(exported, x), expected.ravel()) < 5e-3
