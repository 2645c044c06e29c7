"""The cache in memory: when a function is traced again, and what is let go."""

import functools
import gc
import logging
import sys
import types
import weakref

import numpy as np
import pytest

import staged
from staged.errors import RecompileWarning
from staged.runtime.vulkan import system
from tests.harness import assert_same, on, small_integers

X = small_integers(4)
SCALE = 2
settings = types.ModuleType("settings")
settings.scale = 2


def direct(x):
    return x * SCALE


class Layer:
    def __call__(self, x):
        return direct(x)


compiled_direct = staged.compile(direct)


@pytest.mark.parametrize(
    "function",
    [
        direct,
        lambda x: staged.cond(True, lambda: x * SCALE, lambda: x),
        lambda x: direct(x),
        lambda x: compiled_direct(x),
        functools.partial(lambda f, x: f(x), direct),
        staged.vmap(direct),
        Layer(),
        Layer().__call__,
        lambda x: x * settings.scale,
    ],
)
def test_rebinding_a_global_traces_again(function, monkeypatch):
    f = staged.compile(function)
    assert_same([f(X), f(X), f(X)], [X * 2] * 3)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3)
    monkeypatch.setattr(settings, "scale", 3)
    assert_same([f(X), f(X)], [X * 3] * 2)
    assert f.cache_info() == (3, 0, 2)


def test_rebinding_a_closure_variable_reaches_every_signature_and_static_functions():
    w = X

    def shift(x):
        return x + w

    f, apply = staged.compile(shift), staged.compile(lambda g, x: g(x))
    f(X), f(X[None]), apply(shift, X)
    w = -X
    assert not (f(X).any() or f(X[None]).any() or apply(shift, X).any())


def test_an_equal_number_or_the_function_s_own_assignment_is_no_change():
    traces, scale = 0, 0.5

    @staged.compile
    def f(x):
        nonlocal traces
        traces += 1
        return x * scale

    for _ in range(2):
        f(X), f(X[1:])
        scale = float("0.5")
    assert traces == 2
    scale = 0.0
    f(X)
    scale = -0.0
    assert np.signbit(f(np.abs(X))).all()


def test_repeated_compiling_warns_once_and_each_miss_is_logged(caplog):
    f = staged.compile(lambda fixed, tree: fixed + tree["rate"].sum())
    with pytest.warns(RecompileWarning) as heard, caplog.at_level(logging.INFO, "staged"):
        for size in range(12):
            f(X, {"rate": np.zeros(size, np.int8)})
    (warning,) = heard
    assert "the argument tree['rate'] keeps changing" in str(warning.message)
    assert warning.filename == __file__
    assert caplog.messages[2].endswith("tree['rate'] changed from int8[1] to int8[2]")


@on("cpu", "vulkan")
def test_the_least_recently_used_signature_is_freed(target, monkeypatch):
    monkeypatch.setenv("STAGED_CACHE_SIGNATURES", "2")
    gc.collect()
    allocator, f = system.open_device(), staged.compile(lambda x: x + 1, target=target)
    before, executables = allocator.bytes_in_use, {}
    for size in 1, 2, 1, 3:
        f(X[:size])
        newest = max(f._cache.entries.values(), key=lambda entry: entry.last_used)
        executables[size] = weakref.ref(newest.compiled._current[1]._executable)
    assert [size for size, alive in executables.items() if alive()] == [1, 3]
    del newest
    f.clear_cache()
    assert not any(alive() for alive in executables.values()) and allocator.bytes_in_use == before
    assert_same(f(X[:1]), X[:1] + 1)
    assert f.cache_info() == (1, 0, 4)
