"""Weights in a file that has no name: they act as any arrays do, and take no memory."""

import gc
import pickle
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import staged
from staged.support import spilling
from tests.harness import BFLOAT16, assert_same, normal, on, on_linux, small_integers


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setenv("STAGED_SPILL_MB", "0")


def is_spilled(array):
    return isinstance(array.base, spilling.Spilled)


def megabytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def test_a_snapshot_is_a_read_only_copy():
    tree = [normal(300, 200).T, normal(300, 300, dtype=BFLOAT16)[::-1], normal(3), 2.0]
    expected, frozen = pickle.loads(pickle.dumps(tree[:3])), staged.freeze(tree)
    for array in tree[:3]:
        array[...] = 0
    assert [is_spilled(x) for x in frozen[:3]] == [True, True, False]
    assert_same(frozen[:3], expected)
    assert_same(pickle.loads(pickle.dumps(frozen))[:3], expected)
    with pytest.raises(ValueError, match="WRITEABLE"):
        frozen[0].flags.writeable = True


def test_a_write_counts_before_a_freeze_and_not_after():
    w, same, other = spilling.spilled([*[normal(1100, 1000)] * 2, normal(200, 200)], True)
    assert w is same
    first = staged.freeze([w, other])
    w[-1, -1] = 7
    second = staged.freeze([w, other])
    w[0, 0] = other[0, 0] = 8
    assert_same(list(first), [normal(1100, 1000), normal(200, 200)])
    assert (second[0][-1, -1], second[0][0, 0]) == (7, first[0][0, 0])
    assert_same(second[1], first[1])
    assert (w[-1, -1], w[0, 0]) == (7, 8)


@on("cpu", "vulkan")
def test_a_table_and_a_matrix_serve_a_call(target):
    table, w, ids = small_integers(1100, 256), small_integers(256, 200), np.int32([3, 1099])
    f = staged.compile(lambda p, ids: p[0][ids] @ p[1], target=target, precision="float16")
    params = staged.freeze([table, w])
    for _ in range(2):
        assert_same(f(params, ids), table[ids] @ w)
        gc.collect()


@on_linux
def test_only_the_packed_weights_stay_in_memory():
    f, x = staged.compile(lambda ws, x: sum(x @ w for w in ws)), normal(1, 1024)
    f(staged.freeze([np.ones((1024, 2048), "f") for _ in range(8)]), x)
    gc.collect()
    before = megabytes()
    weights = spilling.spilled([np.ones((1024, 2048), "f") for _ in range(8)], True)
    f(params := staged.freeze(weights), x)
    assert is_spilled(params[0]) and megabytes() - before < 1.7 * 64


def test_without_room_on_the_disk_it_is_in_memory(monkeypatch):
    w = normal(300, 200)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert not is_spilled(staged.freeze([w])[0])
    monkeypatch.setattr("tempfile.tempdir", "/nowhere")
    assert_same(staged.freeze([w])[0], w)
