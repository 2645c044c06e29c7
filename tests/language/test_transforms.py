"""Control flow, donation and the composition of transforms, against JAX."""

import copy
import pickle
import types

import jax
import numpy as np
import optree
import pytest

import staged
import staged.numpy as snp
from staged.errors import ArgumentError, TracerError
from staged.targets.program import Jump
from tests.harness import (
    assert_same,
    lowering_of,
    normal,
    on_each_target,
    on_the_quicker_targets,
    small_integers,
)

_NAMES = ["grad", "value_and_grad", "jvp", "vjp", "vmap"]
_CONTROL = ["cond", "scan", "while_loop", "fori_loop", "stop_gradient"]
OURS = types.SimpleNamespace(np=snp, **{n: getattr(staged, n) for n in _NAMES + _CONTROL})
JAX = types.SimpleNamespace(
    np=jax.numpy,
    **{n: getattr(jax, n) for n in _NAMES},
    **{n: getattr(jax.lax, n) for n in _CONTROL},
)
X, W = normal(4, 6), normal(6, 6) / 3


def recurrent(t, x, w, reverse=False):
    def step(state, row):
        hidden = t.np.tanh(t.np.matmul(state["h"], w) + row)
        return {"h": hidden, "total": state["total"] + hidden.sum()}, hidden * 2

    last, outputs = t.scan(step, {"h": t.np.zeros(6), "total": 0}, x, reverse=reverse)
    return t.np.add(last["total"], (outputs * x).sum())


def branching(t, x, w):
    return t.cond(t.np.sum(x) > 0, lambda x: t.np.sin(x @ w).sum(), lambda x: (x * x).max(), x)


def doubling(t, x):
    return t.while_loop(lambda c: abs(c[0]).max() < 50, lambda c: (c[0] * 2, c[1] + 1), (x, 0))


def nested(t, x, w):
    def outer(i, c):
        inner = t.fori_loop(0, i, lambda j, y: y + t.np.asarray(x)[j % 4] @ w, c[0])
        return t.cond(i % 2 == 0, lambda: (c[1], inner), lambda: (inner / 2, c[1].at[i].add(1)))

    return t.fori_loop(0, 5, outer, (x[0], x[1]))


CASES = {
    "scan": lambda t, x, w: [recurrent(t, x, w), recurrent(t, x, w, True), recurrent(t, x[:0], w)],
    "cond": lambda t, x, w: [
        branching(t, x, w),
        branching(t, -x, w),
        t.cond(True, lambda: 1, lambda: 2),
    ],
    "while": lambda t, x, w: [doubling(t, x), doubling(t, x * 100)],
    "nested": nested,
    "grad of scan": lambda t, x, w: t.value_and_grad(lambda *a: recurrent(t, *a), (0, 1))(x, w),
    "grad of cond": lambda t, x, w: [
        t.grad(lambda *a: branching(t, *a), (0, 1))(y, w) for y in (x, -x)
    ],
    "jvp of loops": lambda t, x, w: [
        t.jvp(lambda *a: recurrent(t, *a, True), (x, w), (x * x, w.T)),
        t.jvp(lambda x: [doubling(t, x)[0], nested(t, x, w)], (x,), (x * x,)),
    ],
    "vmap of loops": lambda t, x, w: [
        t.vmap(lambda x: recurrent(t, x, w))(t.np.stack([x, -x])),
        t.vmap(lambda row: [doubling(t, row), branching(t, row, w)], 0, 0)(x),
        t.vmap(lambda w: [nested(t, x, w), branching(t, x, w)], -1)(t.np.stack([w, w.T], -1)),
    ],
    "second order": lambda t, x, w: [
        t.grad(lambda w: (t.grad(lambda x: recurrent(t, x, w))(x) ** 2).sum())(w),
        t.jvp(t.grad(lambda x: branching(t, x, w)), (x,), (x,)),
        t.grad(t.grad(t.grad(t.np.tanh)))(x[0, 0]),
    ],
    "vmap and grad": lambda t, x, w: [
        t.vmap(t.grad(lambda w, row: branching(t, row, w)), (None, 0), 1)(w, x),
        t.grad(lambda w: t.vmap(lambda row: branching(t, row, w))(x).sum())(w),
    ],
    "aux and vjp": lambda t, x, w: [
        t.grad(lambda p: ((p["x"] * t.stop_gradient(p["x"])).sum(), p), has_aux=True)(
            {"x": x, "w": w}
        ),
        t.vjp(lambda x, w: (t.np.matmul(x, w), x), x, w)[1]((x, x)),
    ],
}


def expected(name):
    return optree.tree_map(np.asarray, CASES[name](JAX, *map(jax.numpy.asarray, (X, W))))


@on_the_quicker_targets
@pytest.mark.parametrize("name", CASES)
def test_compiled(target, name):
    f = staged.compile(lambda x, w: CASES[name](OURS, x, w), target=target)
    assert_same(f(X, staged.freeze(W)), expected(name), tolerance=1e-5, terms=4)


@pytest.mark.parametrize("name", CASES)
def test_outside_a_trace(name):
    assert_same(CASES[name](OURS, X, W), expected(name), tolerance=1e-5, terms=4)


@on_each_target
def test_a_transform_of_a_compiled_function_runs_on_its_target(target, monkeypatch):
    loss = staged.compile(lambda x: (x @ x).sum(), target=target)
    monkeypatch.setattr(staged.transforms.functions, "interpret", None)
    misses = staged.jit.function._compiled_graph.cache_info().misses
    for seed in range(3):
        x = small_integers(5, 5, seed=seed)
        assert_same(staged.grad(loss)(x), x.sum(0)[:, None] + x.sum(1))
    assert staged.jit.function._compiled_graph.cache_info().misses == misses + 1


def test_loops_are_real_and_their_weights_are_prepared():
    f = staged.compile(
        lambda w, x, n: staged.fori_loop(0, n, lambda i, x: x @ w, x), static_argnums=2
    )
    short, lowered = (f.lower(staged.freeze(W), X, trips) for trips in (2, 10_000))
    assert len(lowered.kernels) == len(short.kernels) and "packed" in lowered.as_text("prepare")
    assert any(isinstance(step, Jump) for step in lowering_of(lowered).program.steps)


@on_each_target
def test_a_branch_not_taken_does_not_run(target):
    def f(n):
        forever = lambda: staged.while_loop(lambda i: i != n, lambda i: i + 2, 0)  # noqa: E731
        return staged.cond(n % 2 == 0, forever, lambda: -1)

    compiled = staged.compile(f, target=target)
    assert [int(compiled(n)) for n in (6, 7)] == [6, -1]


def test_while_loop_refuses_reverse_mode():
    with pytest.raises(TracerError, match="no reverse-mode derivative"):
        staged.grad(lambda x: doubling(OURS, x)[0].sum())(X)


@on_each_target
def test_a_donated_cache_is_updated_in_place_and_stays_on_the_device(target):
    @staged.compile(target=target, donate_argnums=0)
    def append(cache, row, at):
        cache = {k: snp.dynamic_update_slice_in_dim(v, row[None], at, 0) for k, v in cache.items()}
        return cache["k"].sum(0), cache

    first = {"k": np.zeros((64, 6), np.float32), "v": np.ones((64, 6), np.float32)}
    _, cache = append(first, X[0], 0)
    buffer = cache["k"]._buffer
    for at in range(1, 4):
        stale, (total, cache) = cache, append(cache, X[at], at)
    assert isinstance(cache["k"], staged.DeviceArray) and cache["k"]._buffer is buffer
    assert_same(
        [total, np.asarray(cache["v"])[:5]], [X.sum(0), np.vstack([X, first["v"][0]])], 1e-6
    )
    assert not first["k"].any() and append.cache_info().misses == 1
    lowering = lowering_of(append.lower(first, X[0], 0))
    assert not any(fused.kernel.is_copy for fused in lowering.launches)
    with pytest.raises(ArgumentError, match="was donated"):
        append(stale, X[0], 0)


@on_each_target
def test_copies_of_handles_and_functions_are_safe(target):
    f = staged.compile(lambda x: x + 1, target=target, donate_argnums=0)
    compiled, handle = f.lower(X).compile(), f(X)
    copies = [copy.copy(handle), copy.deepcopy(handle), pickle.loads(pickle.dumps(handle))]
    compiled(handle)
    assert_same(copies, [X + 1] * 3)
    assert copy.deepcopy([f, compiled]) == [f, compiled]


@on_each_target
def test_old_values_survive_an_update_in_place(target):
    def f(a, b):
        return b.at[0].set(a[1]), a.at[1].set(a[::-1][0]), a * 2, b

    a, b = small_integers(3, 8), small_integers(3, 8, seed=1)
    actual = staged.compile(f, target=target, donate_argnums=(0, 1))(a, b)
    assert_same(
        list(map(np.asarray, actual)), list(map(np.asarray, f(*map(jax.numpy.asarray, (a, b)))))
    )


@on_each_target
def test_a_long_scatter(target):
    positions = np.random.default_rng(0).integers(0, 9, 100_000, np.int32)
    counts = staged.compile(lambda i: snp.zeros(9, int).at[i].add(1), target=target)(positions)
    assert counts.tolist() == np.bincount(positions).tolist()


def test_numpy_and_einops_code_traces():
    from einops import array_api as einops

    def f(x):
        joined = np.concatenate([np.exp(x), np.clip(x, 0, 1)], axis=0)
        return np.linalg.norm(joined, axis=1), np.add.reduce(x), np.where(x > 0, x, np.mean(x))

    def g(x):
        return einops.reduce(einops.rearrange(x, "a (b c) -> c a b", c=2), "c a b -> a c", "max")

    assert_same(staged.compile(lambda x: (f(x), g(x)))(X), (f(X), g(X)), tolerance=1e-6, terms=4)
