"""Functions that donate: an alarm loses nothing, and small rows are scaled."""

import random

import numpy as np
import pytest
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import nn
from staged.errors import ArgumentError, PrecisionWarning, RangeError
from staged.targets.program import Launch, Space
from tests.harness import (
    assert_same,
    given_on_target,
    interpreted,
    lowering_of,
    mostly_long,
    normal,
    on,
    on_each_target,
    on_the_quicker_targets,
    relative_error,
    small_integers,
)
from tests.precision.test_guard import half, with_one_warning

W, SMALL = small_integers(8, 8), small_integers(2, 8)
LARGE = SMALL * 2**15


def _in_layers(cache, rows, at, reverse=False):
    def layer(cache, number):
        cache = cache.at[number, at].add(rows[0] + number)
        return cache.at[(number + 1) % 3, at].set(rows[1] + cache[number, at]), None

    return staged.scan(layer, cache, snp.arange(3), reverse=reverse)[0]


def _each_member(cache, rows, at):
    def update(own, flag):
        return staged.cond(flag, lambda: own.at[at].set(rows[0]).at[0].add(rows[1]), lambda: own)

    return staged.vmap(update)(cache, snp.arange(3) != at % 3)


#: Each takes a cache [3, 40, 8], rows [2, 8] and a position. These write little of the cache.
IN_PLACE = {
    "one": lambda c, rows, at: c.at[:, at].set(rows[0]),
    "repeated": lambda c, rows, at: c.at[1, at].add(rows[0]).at[1, at].mul(2).at[1, 99 * at].set(1),
    "slice": lambda c, rows, at: snp.dynamic_update_slice(c, rows[None], (2, at, 0)),
    "unsigned": lambda c, rows, at: c.at[:, snp.stack([at, at]).astype(np.uint8)].add(rows),
    "large": lambda c, rows, at: c.at[:, at + snp.arange(20)].set(rows[0]),
    "untouched": lambda c, rows, at: c,
    "scan": _in_layers,
    "reversed": lambda *args: _in_layers(*args, reverse=True),
    "branch": lambda c, rows, at: staged.cond(
        at > 3, lambda: _in_layers(c, rows, at), lambda: c.at[0, at].set(rows[1])
    ),
    "batched branch": _each_member,
}
REWRITTEN = {
    "whole": lambda c, rows, at: c + rows[0],
    "updated after": lambda c, rows, at: (2 * c).at[0, at].set(rows[0]),
    "while": lambda c, rows, at: staged.fori_loop(0, at, lambda i, c: c.at[0, i].add(rows[0]), c),
    "replaced in a loop": lambda c, rows, at: staged.fori_loop(
        0, 2, lambda i, c: c.at[i, at].add(rows[0]) + 1, c
    ),
}


def stepping(update):
    def step(cache, x, at):
        cache = update(cache, rows := x @ W, at)
        return cache, cache[:, at].sum() + rows

    return step


def check_an_alarm(target, update, **options):
    step, cache = stepping({**IN_PLACE, **REWRITTEN}[update]), small_integers(3, 40, 8)
    strict = half(step, target, donate_argnums=0, on_overflow="raise", **options)
    state, _ = strict(cache, SMALL, 5)
    before = np.asarray(state)
    assert_same(before, interpreted(step, cache, SMALL, 5)[0])
    for at in 5, 2:
        with pytest.raises(RangeError):
            strict(state, LARGE, at)
        assert_same(np.asarray(state), before)


@pytest.mark.parametrize("update", [*IN_PLACE, *REWRITTEN])
def test_an_alarm_leaves_the_state_as_it_was(update):
    check_an_alarm("cpu", update)


@on("vulkan", "hexagon", long=["desktop"])
@pytest.mark.parametrize("update", mostly_long([*IN_PLACE, *REWRITTEN], "one", "whole"))
def test_so_it_does_on_the_other_targets(target, update):
    check_an_alarm(target, update)


@on("cpu", long=["vulkan", "hexagon"])
@pytest.mark.parametrize("update", mostly_long([*IN_PLACE, *REWRITTEN], "scan", "whole"))
def test_so_it_does_where_the_state_varies(target, update):
    check_an_alarm(target, update, shapes=("_, n<=64, _", None, None))


def random_updates(seed, tables, value, depth):
    """Nested updates of two tables [40, 50], which collide, and may start from an old version."""
    choices, versions = random.Random(seed), [[table] for table in tables]
    for _ in range(choices.randint(1, 4)):
        own, inner = choices.choice(versions), choices.random()
        kind, latest = choices.randrange(3 + 2 * bool(depth)), [its[-1] for its in versions]
        row = value.astype(np.int32) % 3 - choices.randrange(2)
        if kind < 3:
            table = choices.choice([*own, *own[-1:] * 6])
            index = choices.choice([(row, 1), (1, row), (row, slice(3)), (snp.stack([row, 0]), 1)])
            new = getattr(table.at[index], choices.choice(["set", "add", "max"]))(value)
            own.append(choices.choice([*[new] * 8, snp.where(row > 0, new, table), 1 + new]))
            value = (value + new[1, 1] + 1) % 64
            continue

        def nested(state, _=None, inner=inner):
            return random_updates(inner, *state, depth - 1), None

        state = latest[:: choices.choice([1] * 9 + [-1])], value
        if kind == 3:
            state, _ = staged.scan(nested, state, length=3, reverse=inner < 0.5)
        else:
            state, _ = staged.cond(row > 0, nested, lambda state: (state, None), state)
        for its, new in zip(versions, state[0], strict=True):
            its.append(new)
        value = state[1]
    return [its[-1] for its in versions], value


@on("cpu", long=["vulkan", "hexagon"])
@given_on_target(st.integers(0, 2**32), share=0.3)
def test_any_updates_are_undone(target, seed):
    def step(tables, x):
        return random_updates(seed, tables, snp.nan_to_num((x @ W)[0, 0]).clip(-60, 60), 2)

    f, first = half(step, target, donate_argnums=0, on_overflow="raise"), small_integers(2, 40, 50)
    tables, _ = f(list(first), SMALL)
    before = list(map(np.asarray, tables))
    with pytest.raises(RangeError):
        f(tables, LARGE)
    assert_same(list(map(np.asarray, tables)), before)
    tables, _ = f(tables, -SMALL)
    assert_same(list(map(np.asarray, tables)), interpreted(step, before, -SMALL)[0])


@pytest.mark.parametrize("update", IN_PLACE)
def test_the_cache_is_not_copied(update):
    cache = np.zeros((3, 4000, 8), "f")
    lowered = half(stepping(IN_PLACE[update]), donate_argnums=0).lower(cache, SMALL, 5)
    steps = [step for step in lowering_of(lowered).program.steps if isinstance(step, Launch)]
    others = [x for step in steps for x in step.buffers if x.space is not Space.DONATED]
    assert max(place.nbytes for place in others) < cache.nbytes / 50


@on_each_target
def test_the_call_runs_again(target):
    def step(state, x):
        return {"a": state["b"], "b": state["a"] + x @ W, "log": state["log"].at[3].add(x[0] @ W)}

    f = half(step, target, donate_argnums=0)
    first = {"a": SMALL, "b": 2 * SMALL, "log": np.zeros((64, 8), "f")}
    state = f(first, SMALL)
    with pytest.raises(PrecisionWarning):  # As an error, it too loses nothing.
        f(state, LARGE)
    f = half(step, target, donate_argnums=0)
    f(first, SMALL)
    results, _ = with_one_warning(f, state, LARGE)
    expected = interpreted(step, interpreted(step, first, SMALL), LARGE)
    assert_same({name: np.asarray(x) for name, x in results.items()}, expected)
    with pytest.raises(ArgumentError, match="was donated"):
        np.asarray(state["log"])


@on_the_quicker_targets
def test_training_goes_on_as_gradients_vanish(target):
    draw = np.random.default_rng(0).standard_normal
    x = draw((32, 8), "f")
    y = x @ draw((8, 4), "f")

    def step(w):
        return w - 0.5 * staged.grad(lambda w: snp.mean((x @ w - y) ** 2))(w)

    f, w = half(step, target, donate_argnums=0), np.zeros((8, 4), "f")
    for _ in range(300):
        w = f(w)
    assert relative_error(x @ np.asarray(w), y) < 1e-3
    assert set(f.policy.sites.values()) == {"scaled"}
    pinned = staged.Policy.from_json(f.policy.to_json())
    staged.compile(step, target=target, precision=pinned, donate_argnums=0, on_overflow="raise")(w)


@on("cpu", "vulkan", long=["hexagon", "minimum"])
def test_scaled_rows_keep_their_accuracy_at_any_size(target):
    def f(x, w, images, filters):
        return x @ w, staged.vmap(nn.conv)(images, filters)

    sizes = np.float32([1, 1e-5, 1e-12, 1e-25, 0])
    x, w = normal(5, 16) * sizes[:, None], normal(16, 9) * np.float32([1, 100, 1e-7] * 3)
    args = x, w, normal(5, 1, 2, 6) * sizes[:, None, None, None], normal(5, 3, 2, 3)
    policy = staged.Policy(ops={"matmul": "scaled", "conv": "scaled"})
    compiled = staged.compile(f, target=target, precision=policy, on_overflow="raise")
    results = compiled(*args)
    assert_same(results, interpreted(f, *args, precision=policy), 1e-4)
    for got, wanted in zip(results, f(*map(np.float64, args)), strict=True):
        assert all(1e-6 < relative_error(got[at], wanted[at]) < 2e-3 for at in range(4))
        assert not got[4].any()
    with pytest.raises(RangeError, match="overflows"):
        compiled(1e5 * x, *args[1:])


def test_only_a_policy_that_scales_needs_the_second_version():
    assert '"version": 1' in staged.Policy(sites={"matmul:0": "never"}).to_json()
    assert '"version": 2' in staged.Policy(sites={"matmul:0": "scaled"}).to_json()


@on("cpu", long=["vulkan", "hexagon"])
def test_small_values_in_a_cache_of_keys_are_scaled(target):
    def step(cache, x, at):
        cache = cache.at[0, at].set(x)
        lengths = (at + 1)[None]
        return cache, nn.dot_product_attention(
            x[None, None], cache, cache, key_value_seq_lengths=lengths
        )

    f, cache = half(step, target, donate_argnums=0), np.zeros((1, 64, 2, 8), "f")
    for at in range(3):
        x, before = 1e-7 * normal(2, 8, seed=at), np.asarray(cache)
        cache, result = f(cache, x, np.int32(at))
        assert relative_error(result, interpreted(step, before, x, np.int32(at))[1]) < 1e-3
    assert set(f.policy.sites.values()) == {"scaled"}
