"""Exports that take sizes, called from C on buffers that lie against unreadable pages."""

import ctypes
import json
import re

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import ArgumentError, ShapeError, TargetError, TracerError
from tests.harness import ROOT, assert_same, normal, shared_library, small_integers
from tests.tools.test_export import command, run_bare

OK, OUT_OF_RANGE, MISALIGNED, OUT_OF_BOUNDS = 0, 1, 2, 4
W = staged.freeze(small_integers(40, 70))

_CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include "model.h"

enum { THREADS = 3, FENCE = 1 << 24 };
static int at_end;

/* Filled with NaN. It ends where memory does, or else starts there. */
static void *fenced(size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE), room = (bytes + page - 1) / page * page;
    char *start = mmap(0, room + 2 * FENCE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start += FENCE, room, PROT_READ | PROT_WRITE);
    memset(start, 0xff, room);
    return bytes ? start + at_end * (room - bytes) : NULL;
}

static void *filled(size_t bytes) {
    void *buffer = fenced(bytes);
    if (fread(buffer, 1, bytes, stdin) != bytes)
        exit(1);
    return buffer;
}

static void backwards(void *pool, staged_task run, void *launch, int32_t count) {
    for (int32_t task = count; task--;)
        run(launch, task, THREADS - 1 - task %% THREADS);
}

int main(int count, char **words) {
    model_layout layout;
    at_end = atoi(words[1]);
    if (model_measure(%(sizes)s, THREADS, &layout))
        return 2;
    if (layout.workspace_bytes > MODEL_WORKSPACE_MAX_BYTES(THREADS))
        return 3;
    %(buffers)s
    int64_t status = model_run(%(sizes)s, %(passed)s, fenced(layout.workspace_bytes),
                               at_end ? backwards : NULL, NULL);
    fwrite(&status, 8, 1, stdout);
    %(results)s
}
"""


class Caller:
    """A C program that knows an export's shapes and bytes only through its header."""

    def __init__(self, f, *examples, folder):
        self.exported = staged.export(f, *examples, path=folder / "model.o")
        self.manifest = manifest = json.loads(self.exported.manifest.read_text())
        names = [f"{its['role']}{at}" for at, its in enumerate(manifest["tensors"])]
        buffers, results = [], []
        for name, tensor in zip(names, manifest["tensors"], strict=True):
            making = "fenced" if tensor["role"] == "output" else "filled"
            buffers.append(f"void *{name} = {making}(layout.{name}_bytes);")
            buffers.append(f"if (layout.{name}_bytes > MODEL_{name.upper()}_MAX_BYTES) return 4;")
            if tensor["role"] != "input":
                if rank := len(tensor["shape"]):
                    results.append(f"fwrite(layout.{name}_shape, 8, {rank}, stdout);")
                results.append(f"fwrite({name}, 1, layout.{name}_bytes, stdout);")
        if self.exported.weights:
            buffers.append("void *weights = filled(MODEL_WEIGHTS_BYTES);")
        parts = {
            "sizes": ", ".join(f"atoll(words[{at + 2}])" for at in range(len(manifest["sizes"]))),
            "passed": ", ".join(names + ["weights"] * bool(self.exported.weights)),
            "buffers": "\n".join(buffers),
            "results": "\n".join(results),
        }
        (folder / "main.c").write_text(_CALLER % parts)
        command("gcc", "-Wall", "-Werror", "main.c", "model.o", "-o", "main", cwd=folder)
        self._program = folder / "main"

    def __call__(self, sizes, *arrays):
        """The status, and the donated arrays and outputs."""
        given = b"".join(x.tobytes() for x in arrays)
        given += self.exported.weights.read_bytes() if self.exported.weights else b""
        first, data = (command(self._program, at_end, *sizes, input=given) for at_end in (0, 1))
        assert first == data
        status, data, results = np.frombuffer(data, np.int64, 1)[0], data[8:], []
        for tensor in (its for its in self.manifest["tensors"] if its["role"] != "input"):
            shape = np.frombuffer(data, np.int64, len(tensor["shape"]))
            flat = np.frombuffer(data, tensor["dtype"], shape.prod(), shape.nbytes)
            results.append(flat.reshape(shape))
            data = data[shape.nbytes + flat.nbytes :]
        return status, tuple(results)


class Library:
    """A shared library, for asking which sizes it accepts."""

    def __init__(self, function, shapes, *examples, folder):
        f = staged.compile(function, shapes=shapes)
        self.exported = staged.export(f, *examples, path=folder / shared_library("model"))
        self.manifest = json.loads(self.exported.manifest.read_text())
        self._library = ctypes.CDLL(str(self.exported.library))

    def measure(self, *sizes, threads=1):
        layout = np.full(64, -1, np.int64)
        address = ctypes.c_void_p(layout.ctypes.data)
        status = self._library.model_measure(*map(ctypes.c_int64, sizes), threads, address)
        return status, layout[layout >= 0].tolist()

    def accepts(self, *sizes):
        """Every pointer is null, so sizes that are accepted get as far as that status."""
        pointers = [None] * (len(self.manifest["tensors"]) + 4)
        status = self._library.model_run(*map(ctypes.c_int64, sizes), *pointers)
        measured, layout = self.measure(*sizes)
        assert (status, measured, bool(layout)) in [
            (MISALIGNED, OK, True),
            (OUT_OF_BOUNDS, OUT_OF_BOUNDS, False),
        ]
        return measured == OK


def encoder(w, x):
    y = nn.relu(x @ w)
    heads = y[..., :32].reshape(*x.shape[:2], 2, 16) / 64
    attended = nn.dot_product_attention(heads, heads, heads)
    return y, attended, y.mean(1), y.max()


@pytest.mark.parametrize(
    ("link_params", "precision"),
    [(False, "float16"), pytest.param(True, None, marks=pytest.mark.long)],
)
def test_each_size_gives_what_fixed_shapes_give(tmp_path, link_params, precision):
    options = {"target": Target.cpu(link_params=link_params), "precision": precision}
    f = staged.compile(encoder, shapes=(None, "batch<=4, length<=100, _"), **options)
    call = Caller(f, W, small_integers(1, 1, 40), folder=tmp_path)
    assert call.manifest["version"] == 2 and not call.manifest["conditions"]
    assert call.manifest["tensors"][2]["shape"] == ["batch", "length", 2, 16]
    assert command("nm", "--undefined-only", call.exported.library) == b""
    for sizes in (1, 1), (3, 17), (4, 100):
        x = small_integers(*sizes, 40)
        status, results = call(sizes, x)
        assert status == OK
        assert_same(results, staged.compile(encoder, **options)(W, x), 2e-3, terms=1)


def test_products_at_every_tile_edge_with_the_guard(tmp_path):
    f = staged.compile(snp.matmul, precision="float16", shapes=("m<=65, k<=40", "k, n<=130"))
    call = Caller(f, small_integers(0, 1), small_integers(1, 0), folder=tmp_path)
    edges = [1, 2, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65]
    for m, n in zip(edges, edges[::-1], strict=True):
        for k, columns in (min(m, 40), n), (40, 2 * n):
            a, b = small_integers(m, k), small_integers(k, columns, seed=1)
            status, (product,) = call((m, k, columns), a, b)
            assert status == OK
            assert_same(product, a @ b)
    a[-1, -1] = 1e6
    assert call((m, k, columns), a, b)[0] == OUT_OF_RANGE


def test_donation_a_scan_and_results_that_may_be_empty(tmp_path):
    def step(state, x):
        total, sums = staged.scan(lambda total, row: (total + row,) * 2, snp.zeros(3), x)
        tail = x[1:] * 2
        return state + sums, total, tail, snp.concatenate([tail, x[:1]])

    f = staged.compile(step, donate_argnums=0, shapes=("n<=20, _", "n, _"))
    call = Caller(f, small_integers(1, 3), small_integers(1, 3), folder=tmp_path)
    assert call.manifest["tensors"][0]["role"] == "donated"
    for n in 1, 2, 20:
        state, x = small_integers(n, 3), small_integers(n, 3, seed=1)
        expected = state + x.cumsum(0), x.sum(0), x[1:] * 2, np.concatenate([x[1:] * 2, x[:1]])
        status, results = call([n], state, x)
        assert status == OK
        assert_same(results, expected)


def test_names_that_the_function_ties_together(tmp_path):
    def f(a, b, both, pairs):
        return snp.concatenate([a, b]) + both, pairs.reshape(-1, 2).sum(1)

    shapes = "a<=6", "b<=6", "both<=9", "pairs<=7"
    examples = [small_integers(n) for n in (2, 3, 5, 2)]
    library = Library(f, shapes, *examples, folder=tmp_path)
    header = library.exported.header.read_text()
    assert all(text in header for text in library.manifest["conditions"])
    for a, b, both, pairs in np.ndindex(8, 8, 11, 9):
        is_valid = 1 <= min(a, b) <= max(a, b) <= 6 and a + b == both <= 9 and pairs in (2, 4, 6)
        assert library.accepts(a, b, both, pairs) == is_valid
    call = Caller(staged.compile(f, shapes=shapes), *examples, folder=tmp_path)
    arrays = [small_integers(n) for n in (6, 1, 7, 6)]
    assert_same(call((6, 1, 7, 6), *arrays)[1], staged.compile(f)(*arrays))


def test_sizes_out_of_bounds_and_the_memory_that_others_need(tmp_path):
    def f(x):
        return nn.softmax(x @ x.T) @ x + (x @ x.T).sum()

    library = Library(f, ["n<=1000, one<=1"], normal(5, 1), folder=tmp_path)
    for size in 0, -1, 1001, 2**32 + 1, 2**63 - 1, -(2**63):
        assert not library.accepts(size, 1) and not library.accepts(1, size)
    assert library.accepts(1, 1) and library.accepts(1000, 1) and not library.accepts(1, 2)
    assert {library.measure(1, 1, threads=n)[0] for n in (0, -1, 2**16 + 1)} == {OUT_OF_BOUNDS}
    (*small, little), (*_, much) = (library.measure(n, 1)[1] for n in (10, 1000))
    assert small == [10, 1, 40, 10, 1, 40] and 50 * little < much
    assert much <= library.manifest["workspace_bytes"] + library.manifest["thread_bytes"]


@pytest.mark.parametrize(
    ("function", "sizes", "served"),
    [
        (lambda x, y: (x[1:].max(), y.sum()), (0, 1), {"n": (2, 9), "m": (1, 12)}),
        (lambda x, y: x.reshape(-1, 2) * y[0], (0, 0), {"n": (2, 8), "m": (1, 12)}),
        (lambda x, y: x * y, (1, 1), {"n": (1, 9), "m": (1, 9)}),
        (lambda x, y: x @ snp.ones(5) + y, (5, 1), {"n": (5, 5), "m": (1, 12)}),
    ],
)
def test_the_example_does_not_limit_the_sizes(tmp_path, function, sizes, served):
    library = Library(function, ("n<=9", "m<=12"), *map(normal, sizes), folder=tmp_path)
    assert {x["name"]: (x["min"], x["max"]) for x in library.manifest["sizes"]} == served
    assert all(library.accepts(*ends) for ends in zip(*served.values(), strict=True))


def test_names_stay_text_and_headers_of_both_kinds_mix(tmp_path):
    shapes = ["int<=2, workspace<=3, größe<=4, gr_e<=5, 长<=6, threads<=65536"]
    f, x = staged.compile(lambda x: x.reshape(-1)[::2], shapes=shapes), normal(*[1] * 6)
    exported = staged.export(f, x, path=tmp_path / "model.o")
    assert "/* größe, from 1 to 4 */" in exported.header.read_text(encoding="utf-8")
    staged.export(snp.negative, x, path=tmp_path / "fixed.o")
    source = b'#include "fixed.h"\n#include "model.h"\nint status = STAGED_OUT_OF_BOUNDS;\n'
    for language in "c", "c++":
        flags = "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", "-x", language, "-"
        command("gcc", *flags, input=source, cwd=tmp_path)


def test_auto_exports_the_shapes_that_it_is_given(tmp_path):
    f, x = staged.compile(snp.cumsum, shapes="auto"), normal(5)
    f(x[:2]), f(x[:3])
    auto = staged.export(f, x, path=tmp_path / "auto")
    fixed = staged.export(snp.cumsum, x, path=tmp_path / "fixed")
    assert auto.manifest.read_text() == fixed.manifest.read_text()


@pytest.mark.parametrize(
    ("function", "shapes", "error", "words"),
    [
        (snp.negative, "n<=8, m", ArgumentError, "m has no bound"),
        (snp.negative, "n<=2, _", ShapeError, "past the bound"),
        (lambda x: x.reshape(-1, 2), "n<=8, _", ShapeError, r"float32\[3,3\]"),
        (lambda x: x * len(x), "n<=8, _", TracerError, "needs the value of the size n"),
        (lambda x: x[0, 0], f"n<={2**40}, m<={2**40}", TargetError, "64 bits"),
    ],
)
def test_what_cannot_be_exported(tmp_path, function, shapes, error, words):
    with pytest.raises(error, match=words):
        staged.export(staged.compile(function, shapes=[shapes]), normal(3, 3), path=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("machine", ["hexagon", "aarch64"])
def test_another_machine_s_object_takes_sizes(tmp_path, machine):
    def model(w, x):
        return x @ w, nn.softmax(x[::3].T / 8)

    target = Target.hexagon(hvx=False) if machine == "hexagon" else Target.cpu(features="neon")
    f = staged.compile(model, target=target, precision="float16", shapes=(None, "n<=13, _"))
    exported = staged.export(f, W, small_integers(1, 40), path=tmp_path / "model.o")
    for n in 1, 13:
        x = small_integers(n, 40)
        assert_same(
            run_bare(target, exported, x, tmp_path, n=n), model(small_integers(40, 70), x), 1e-5
        )
    with pytest.raises(AssertionError, match=f"{OUT_OF_BOUNDS} == 0"):
        run_bare(target, exported, x, tmp_path, n=14)


@pytest.mark.long
def test_a_shared_library_for_hvx_needs_nothing(tmp_path):
    f = staged.compile(encoder, target=Target.hexagon("v73"), shapes=(None, "b<=4, n<=100, _"))
    exported = staged.export(f, W, normal(1, 1, 40), path=tmp_path / "libf.so")
    dynamic = command("readelf", "--dyn-syms", exported.library).decode()
    assert "f_run" in dynamic and "f_measure" in dynamic and dynamic.count("UND") == 1


def test_the_c_caller_in_the_docs(tmp_path):
    target, x = Target.cpu(link_params=True), small_integers(500, 40)
    f = staged.compile(lambda w, x: nn.relu(x @ w), target=target, shapes=(None, "rows<=512, _"))
    staged.export(f, W, x[:1], path=tmp_path)
    _, source = re.findall(r"```c\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    (tmp_path / "main.c").write_text(source)
    command("gcc", "-Wall", "-Werror", "main.c", "model.o", "-o", "main", cwd=tmp_path)
    expected = np.maximum(x @ small_integers(40, 70), 0)
    written = command(tmp_path / "main", 500, input=x.tobytes())
    assert_same(np.frombuffer(written, np.float32).reshape(500, 70), expected)
