"""Weights that stay in their checkpoint: they act as arrays, take no memory, and never go stale."""

import copy
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import optree
import pytest

import staged
import staged.numpy as snp
from staged.errors import ModelError
from staged.jit.checking.reference import estimate
from staged.models import load
from staged.models.stored import StoredTensor
from tests.harness import assert_same, run_python
from tests.models.tiny_llamas import IDS, tensors_of, write

WORDS = tensors_of("llama")["model.embed_tokens.weight"]
X = np.ones((1, 32), np.float32)


@pytest.fixture
def model(tmp_path):
    return load(write(tmp_path, "llama"))


@pytest.fixture
def reads(monkeypatch):
    """The name of each tensor that is read from now on."""
    names, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda x, *a: names.append(x.name) or read(x, *a))
    return names


def test_they_read_like_arrays(model):
    words = model.params["words"]
    for use in [
        np.asarray, np.array, np.sum, np.exp, snp.asarray, snp.tanh, list, abs,
        lambda w: w.T, lambda w: w[3, 1:], lambda w: w[IDS], lambda w: 2 * w - w, lambda w: w > 0,
        lambda w: X @ w.T, lambda w: w @ X.T, lambda w: w.astype(np.float16), lambda w: w.max(0),
        lambda w: w.reshape(-1), lambda w: np.concatenate([w, w]), lambda w: np.asarray(w, float),
        lambda w: np.asarray(pickle.loads(pickle.dumps(w))), lambda w: copy.deepcopy(w)[0],
    ]:  # fmt: skip
        assert_same(np.asarray(use(words)), np.asarray(use(WORDS)))
    assert "float32[20,32], model.embed_tokens.weight" in repr(words)


def test_they_are_read_only(model):
    words = model.params["words"]
    for change in [
        lambda: words.__setitem__(0, 1), lambda: words.__iadd__(1), lambda: words.fill(0),
        lambda: words[0].fill(0), lambda: np.asarray(words).fill(0), lambda: np.add.at(words, 0, 1),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match="read-only"):
            change()
    assert words.copy().flags.writeable and np.array(words).flags.writeable


def test_nothing_is_read_to_freeze_or_to_trace(model, reads):
    params, words = staged.freeze(model.params), model.params["words"]
    for name in "shape", "dtype", "ndim", "size", "nbytes", "itemsize":
        assert getattr(words, name) == getattr(WORDS, name)
    assert len(words) == len(WORDS) and params["words"] is words
    assert repr(pickle.loads(pickle.dumps(params))) == repr(params)
    staged.compile(model.apply).trace(params, IDS)
    staged.compile(lambda ids: model.apply(model.params, ids)).trace(IDS)
    assert reads == []


def test_every_way_of_passing_them(model):
    def f(w, x):
        return snp.matmul(x, snp.transpose(w)) + snp.take(w, np.arange(1), 0).sum()

    def looped(w):
        return staged.fori_loop(0, 2, lambda _, y: y + f(w, X), np.zeros((1, 20), np.float32))

    for call in [
        lambda w: staged.compile(f)(w, X),
        lambda w: staged.compile(f)(staged.freeze(w), X),
        lambda w: staged.compile(lambda x: f(w, x))(X),
        lambda w: staged.compile(lambda layer, x: f(layer.w, x))(SimpleNamespace(w=w), X),
        lambda w: staged.compile(lambda w: w)(staged.freeze(w)),
        lambda w: staged.compile(lambda x: w @ x.T)(X),
        lambda w: staged.grad(lambda w: f(w, X).sum())(w),
        lambda w: staged.vjp(lambda x: f(w, x), X)[1](np.ones((1, 20), np.float32)),
        lambda w: staged.vmap(snp.sum)(w),
        looped,
    ]:
        assert_same(call(model.params["words"]), call(WORDS))


def test_the_report_and_an_export(model, tmp_path):
    def f(w, x):
        return x @ w.T

    found = []
    for name, words in ("file", model.params["words"]), ("array", WORDS):
        (folder := tmp_path / name).mkdir()
        narrow, arguments = staged.compile(f, precision="float16"), (staged.freeze(words), X)
        staged.export(narrow, *arguments, path=folder / "f.o")
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        found.append((files, staged.precision_report(narrow, *arguments).outputs))
    assert found[0] == found[1] and found[0][0]


def test_a_first_call_holds_about_one_layer(tmp_path, reads):
    """It packs the weights, and checks the result against float32. A second shape packs nothing."""
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 12}
    tensors = tensors_of("llama", **sizes)
    params = staged.freeze(load(write(tmp_path, "llama", tensors, **sizes)).params)

    def mlps(params, x):
        for layer in params["layers"]:
            x = x + snp.tanh(x @ layer["up"]["weight"].T) @ layer["down"]["weight"].T
        return x

    f, x = staged.compile(mlps, precision="float16"), np.ones((2, 128), np.float32)
    reads.clear()
    peaks, read = [], StoredTensor.read

    def measured(*arguments):
        """Counts only NumPy's blocks that `read` made, so compiling adds nothing."""
        tracemalloc.is_tracing() or tracemalloc.start()
        values = read(*arguments)
        own = tracemalloc.Filter(True, "*/models/stored.py")
        peaks.append(sum(x.size for x in tracemalloc.take_snapshot().filter_traces([own]).traces))
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredTensor, "read", measured)
        try:
            f(params, x)
        finally:
            tracemalloc.stop()
    assert len(reads) == 2 * 24 and max(peaks) < 3.5 * params["layers"][0]["up"]["weight"].nbytes
    f(params, x)
    assert len(reads) == 2 * 24


def test_a_large_table_leaves_the_check_to_the_interpreter():
    """A compiled reference would hold every weight in float32."""
    table = np.broadcast_to(np.float32(0), (150_000, 1024))
    traced = staged.compile(lambda table, ids: snp.take(table, ids, 0)).trace(table, IDS)
    assert estimate(traced.graph).is_interpreted


def _overwrite(file):
    """In place, with the same length and times."""
    before, contents = file.stat(), file.read_bytes()
    with file.open("r+b") as opened:
        opened.seek(contents.index(WORDS.tobytes()) + 5)
        opened.write(b"\x01\x02")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        _overwrite,
        lambda file: os.truncate(file, 100),
        lambda file: file.unlink(),
        lambda file: write(file.parent, "llama", tensors_of("llama", seed=1)),
    ],
    ids=["overwritten", "truncated", "deleted", "saved again"],
)
def test_a_changed_file_is_an_error(model, tmp_path, change):
    f = staged.compile(lambda params, x: x @ params["words"].T)
    packed, unread, pickled = (
        staged.freeze(model.params),
        staged.freeze(model.params),
        pickle.dumps(model),
    )
    before, copied = f(packed, X), optree.tree_map(np.array, model.params)
    change(tmp_path / "model.safetensors")
    for use in [
        lambda: f(unread, X),
        lambda: f(model.params, X),
        lambda: model.apply(pickle.loads(pickled).params, IDS),
    ]:
        with pytest.raises(ModelError, match=r"model\.safetensors has changed since"):
            use()
    assert_same(f(packed, X), before)
    assert_same(copied["words"], WORDS)


def test_a_file_that_changes_while_it_is_loaded(tmp_path, monkeypatch):
    checksum, file = StoredTensor.checksum, write(tmp_path, "llama") / "model.safetensors"
    monkeypatch.setattr(StoredTensor, "checksum", lambda x: os.utime(file, (1, 1)) or checksum(x))
    with pytest.raises(ModelError, match="changed while"):
        load(tmp_path)


def test_the_same_contents_are_no_change(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, "llama"))
    words = load(".").params["words"]
    monkeypatch.chdir(write(tmp_path, "llama").parent)
    with ThreadPoolExecutor(4) as threads:
        assert_same(list(threads.map(np.asarray, [words] * 16)), [WORDS] * 16)


@pytest.mark.long
def test_a_forked_process(tmp_path):
    program = f"""
import os, numpy as np, staged
words = staged.models.load({str(write(tmp_path, "llama"))!r}).params["words"]
before, child = np.array(words), os.fork()
assert all((words == before).all() for _ in range(100))
assert not child or os.waitpid(child, 0)[1] == 0
"""
    assert run_python(program).returncode == 0
