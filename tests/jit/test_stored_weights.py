"""Narrowed weights in the disk cache."""

import numpy as np
import pytest

import staged
from staged.errors import CacheWarning
from staged.models.stored import FileArray
from tests.harness import assert_same, normal, on
from tests.models.tiny_llamas import tensors_of, write

X = normal(3, 32)


@pytest.fixture(autouse=True)
def entries(monkeypatch, tmp_path):
    monkeypatch.setenv("STAGED_CACHE_DIR", str(tmp_path / "cache"))
    write(tmp_path, "llama")
    return lambda: list(tmp_path.glob("cache/weights/*.entry"))


def product(params, x):
    return x @ params["words"].T + x @ (params["words"] * params["norm"]).T


def plain(params, x):
    return x @ params["words"].T


def call(folder, function=plain, change=lambda params: params, precision="int4", **options):
    params = staged.freeze(change(staged.models.load(folder).params))
    f = staged.compile(function, precision=precision, on_overflow="ignore", **options)
    return f(params, X)


@on("cpu", "vulkan", long=["desktop", "hexagon"])
def test_a_new_process_does_not_round_them_again(tmp_path, entries, monkeypatch, target):
    expected = call(tmp_path, target=target)
    monkeypatch.setattr(FileArray, "_fetch", None)
    assert_same(call(tmp_path, target=target), expected)
    assert len(entries()) == 1


def test_other_values_are_a_miss(tmp_path, entries):
    first = call(tmp_path)
    tensors = tensors_of("llama")
    tensors["model.embed_tokens.weight"] *= -2
    assert_same(call(write(tmp_path, "llama", tensors)), -2 * first, 1e-6, terms=1)
    assert len(entries()) == 2


def test_nothing_that_comes_from_memory_is_kept(tmp_path, entries):
    call(tmp_path, change=lambda params: {"words": np.array(params["words"])})
    assert not entries()
    call(tmp_path, product)
    without = call(tmp_path, product, lambda params: {**params, "norm": 0 * params["norm"]})
    assert_same(without, call(tmp_path))


def test_what_is_no_smaller_than_float32_or_too_large_is_not_kept(tmp_path, entries, monkeypatch):
    call(tmp_path, precision=None)
    monkeypatch.setattr("staged.support.disk_cache.folder.most_bytes", lambda: 100)
    call(tmp_path)
    assert not entries()


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-20], lambda x: x[:-20] + bytes([x[-20] ^ 1]) + x[-19:]]
)
def test_a_damaged_entry_is_made_again(tmp_path, entries, damage):
    expected = call(tmp_path)
    (entry,) = entries()
    entry.write_bytes(damage(whole := entry.read_bytes()))
    with pytest.warns(CacheWarning, match="damaged"):
        assert_same(call(tmp_path), expected)
    assert entry.read_bytes() == whole
