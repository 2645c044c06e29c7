"""Updates in loops, and the gradients of reads, touch only the elements that they name."""

import functools
import random
import types

import jax
import numpy as np
import optree
import pytest

import staged
import staged.numpy as snp
from staged.ir.index import volume
from staged.lower.looped import Looped
from staged.targets.program import Jump, Launch
from tests.harness import assert_same, check, lowering_of, mostly_long, normal, on

CLOSE = {"tolerance": 1e-4, "terms": 4}
_SLICES = ["dynamic_slice", "dynamic_update_slice"]
_NAMES = ["grad", "jvp", "vmap"]
_CONTROL = ["cond", "scan", "while_loop", "fori_loop"]
OURS = types.SimpleNamespace(
    np=snp,
    **{name: getattr(staged, name) for name in _NAMES + _CONTROL},
    **{name: getattr(snp, name) for name in _SLICES},
)
JAX = types.SimpleNamespace(
    np=jax.numpy,
    **{name: getattr(jax, name) for name in _NAMES},
    **{name: getattr(jax.lax, name) for name in _CONTROL + _SLICES},
)


def each(body, columns=None):
    """A loop of `body(t, i, x)` along a vector, or along the rows of a table."""

    def loop(t, x):
        x = x.reshape(-1, columns) if columns else x
        return t.fori_loop(1, len(x), lambda i, x: body(t, i, x), x)

    return loop


def summed(read):
    """A sum of `read(t, i, x)`, where the loop closes over `x`."""
    return lambda t, x: t.scan(
        lambda c, i: (c + (read(t, i, x) ** 2).sum(), None), np.float32(0), t.np.arange(len(x) // 4)
    )[0]


def swap(t, i, x):
    return x.at[i].set(x[i // 2]).at[i // 2].set(x[i])


def old_values(t, x):
    def step(state, i):
        x, total = state
        new = x.at[i].set(total / 2)
        return (new, t.np.sin(total + x[i])), x[i - 1] * new[i]

    (x, total), ys = t.scan(step, (x, x[0]), t.np.arange(len(x)))
    return x + ys + total


def table(t, x):
    def row(i, x):
        return t.fori_loop(
            1, 32, lambda j, x: x.at[i, j].set(x[i - 1, j] * x[i, j - 1] / 2 + 0.5), x
        )

    return t.fori_loop(1, len(x) // 32, row, x.reshape(-1, 32))


def inner_reads(t, i, x):
    return x.at[i].set(t.fori_loop(1, 3, lambda j, s: t.np.sin(s * x[i - j]), x[i]))


def later_branch(t, i, x):
    new = x.at[i].set(x[i] / 2)
    return t.cond(i % 2 == 0, lambda: new.at[i - 1].add(x[i]), lambda: new)


def two_buffers(t, x):
    def step(i, p):
        return {"a": p["a"].at[i].set(p["b"][i - 1]), "b": p["b"].at[i].add(p["a"][i] * p["b"][i])}

    last = t.fori_loop(1, len(x), step, {"a": x, "b": x * 2})
    return last["a"] + last["b"]


def carried(t, x):
    def step(i, state):
        return t.fori_loop(0, 2, lambda j, s: (s[0], s[1] + s[0][i - j] ** 2), state)

    return t.fori_loop(1, len(x), step, (x, np.float32(0)))[1]


def searching(t, x):
    def step(state):
        i, x = state
        return i + 1, x.at[i].set(x[i - 1] + x[i] / 8)

    return t.while_loop(lambda s: (s[0] < len(x)) & (s[1][s[0] - 1] < 1e3), step, (1, x))[1]


def previous(t, i, x):
    return x.at[i].set(t.np.sin(x[i - 1] * x[i]) + 1)


LOOPS = {
    "previous": each(previous),
    "swap": each(swap),
    "old values": old_values,
    "add": each(lambda t, i, x: x.at[i].add(x[i - 1] / 2)),
    "max": each(lambda t, i, x: x.at[i].max(x[i - 1] - 0.25)),
    "multiply": each(lambda t, i, x: x.at[i].multiply(t.np.cos(x[i - 1]))),
    "static": each(lambda t, i, x: x.at[0].set(t.np.sin(x[0] + x[-1] * x[i]))),
    "rows": each(previous, 4),
    "row products": each(lambda t, i, x: x.at[i].set(t.np.tanh(x[i - 1] @ normal(4, 4) / 4)), 4),
    "a column": each(lambda t, i, x: x.at[i, 0].set(t.np.sin(x[i - 1, 0] * x.T[1][i])), 32),
    "windows": each(
        lambda t, i, x: t.dynamic_update_slice(
            x, t.np.sin(t.dynamic_slice(x, (i - 1, i % 2), (2, 2))), (i, 1)
        ),
        4,
    ),
    "table": table,
    "inner reads": each(inner_reads),
    "branch": each(lambda t, i, x: t.cond(x[i] > 0, lambda: previous(t, i, x), lambda: x)),
    "reading branch": each(
        lambda t, i, x: x.at[i].set(t.cond(i % 3 == 0, lambda: x[i] ** 2, lambda: x[i - 1] / 2))
    ),
    "later branch": each(later_branch),
    "where": each(lambda t, i, x: t.np.where(x[i] > 0, swap(t, i, x), x)),
    "where not": each(lambda t, i, x: t.np.where(i % 3 == 0, x, x.at[i, 1].add(x[i - 1, 0])), 4),
    "vmap of a branch": lambda t, x: t.vmap(lambda x: LOOPS["branch"](t, x))(x.reshape(2, -1)),
    "two buffers": two_buffers,
    "vmap": lambda t, x: t.vmap(lambda x: each(previous)(t, x))(x.reshape(2, -1)),
    "closed over": summed(lambda t, i, x: x[i]),
    "repeated positions": summed(lambda t, i, x: x[t.np.stack([i, i, i // 2])] + x[0]),
    "closed over in a branch": summed(
        lambda t, i, x: t.cond(i % 2 == 0, lambda: x[i] ** 2, lambda: x[i + 1])
    ),
    "closed over twice": summed(
        lambda t, i, x: t.fori_loop(0, 4, lambda j, s: s + x[4 * i + j] ** 2, np.float32(0))
    ),
    "carried": carried,
}
TRANSFORMS = {
    "value": lambda t, f, x: f(x),
    "grad": lambda t, f, x: t.grad(lambda x: t.np.sin(f(x)).sum())(x),
    "jvp": lambda t, f, x: t.jvp(f, (x,), (t.np.cos(x),)),
}
CASES = {
    f"{transform} of {name}": lambda t, x, loop=loop, apply=apply: apply(t, lambda x: loop(t, x), x)
    for name, loop in {**LOOPS, "while": searching}.items()
    for transform, apply in TRANSFORMS.items()
    if (name, transform) != ("while", "grad")
}
CASES["vmap of while"] = lambda t, x: t.vmap(lambda x: searching(t, x))(x.reshape(2, -1) * 900)
#: In these, two arrays of derivatives are added at each trip.
DENSE = {"grad of later branch"} | {
    f"{transform} of {name}"
    for transform in ("grad", "jvp")
    for name in ("where", "where not", "vmap of a branch")
}


def work_in_loops(lowering):
    """The most elements that a launch within a loop runs over."""
    steps = lowering.program.steps
    spans = [range(s.to, at) for at, s in enumerate(steps) if isinstance(s, Jump)]
    places = [at for at, step in enumerate(steps) if isinstance(step, Launch)]
    kernels = []
    for at, fused in zip(places, lowering.launches, strict=True):
        if isinstance(fused.kernel, Looped) or any(at in span for span in spans):
            kernels += getattr(fused.kernel, "stages", [fused.kernel])
    return max(volume(kernel.axes + kernel.inner) for kernel in kernels)


@pytest.mark.parametrize("name", [name for name in CASES if name not in DENSE])
def test_no_trip_passes_over_the_whole_array(name):
    x = normal(8192)
    lowering = lowering_of(staged.compile(lambda x: CASES[name](OURS, x)).lower(x))
    assert work_in_loops(lowering) <= 32
    assert lowering.program.arena_bytes <= 10 * x.nbytes


@on("vulkan", "minimum", "hexagon")
@pytest.mark.parametrize("name", ["value of swap", "grad of previous", "grad of closed over"])
def test_other_targets_work_in_place_too(target, name):
    f = staged.compile(lambda x: CASES[name](OURS, x), target=target)
    assert work_in_loops(lowering_of(f.lower(normal(8192)))) == 1


@functools.cache
def expected(name):
    return optree.tree_map(np.asarray, jax.jit(lambda x: CASES[name](JAX, x))(normal(128)))


@on("cpu", "vulkan", long=["hexagon"])
@pytest.mark.parametrize(
    "name",
    mostly_long(
        CASES, "value of swap", "grad of old values", "grad of branch", "grad of closed over twice"
    ),
)
def test_values_are_those_of_jax(target, name):
    actual = check(lambda x: CASES[name](OURS, x), normal(128), target=target, **CLOSE)
    assert_same(actual, expected(name), **CLOSE)


@on("cpu", "vulkan", "hexagon")
def test_a_donated_array_is_read_before_it_is_updated(target):
    def step(x, i):
        return swap(OURS, i, x), x[i + 1]

    x, f = normal(512), staged.compile(step, target=target, donate_argnums=0)
    launches = lowering_of(f.lower(x, 9)).launches
    assert [fused.kernel.axes for fused in launches] == [()] * len(launches)
    assert_same(list(map(np.asarray, f(x, 9))), list(step(jax.numpy.asarray(x), 9)))


@on("cpu", "vulkan")
def test_a_read_does_not_draw_a_loop_out_of_its_branch(target):
    def f(x, n):
        new = x.at[0].set(1)
        forever = lambda: x[staged.while_loop(lambda i: i != n, lambda i: i + 2, 0)]  # noqa: E731
        return new, staged.cond(n % 2 == 0, forever, lambda: new[0])

    compiled = staged.compile(f, target=target, donate_argnums=0)
    assert [float(compiled(np.arange(64, dtype="f"), n)[1]) for n in (0, 6, 7)] == [0, 6, 1]


@pytest.mark.parametrize("trips, repeats", [(1, 3000), (3000, 1), (3, 1000)])
def test_narrow_gradients_of_reads_are_summed_in_float32(trips, repeats):
    def loss(x):
        read = lambda i, total: total + x[snp.zeros(repeats, int)].astype("f").sum()  # noqa: E731
        return staged.fori_loop(0, trips, read, np.float32(0))

    gradient = staged.compile(staged.grad(loss))(np.ones(50_000, np.float16))
    assert_same(gradient, np.pad(np.float16([3000]), (0, 49_999)))


def random_loop(t, seed, x):
    """A loop of random reads and updates, each of any earlier version of two tables."""

    def index(choices, i):
        row = (i * choices.randrange(4) + choices.randrange(8)) % 9  # 8 is out of range.
        column = (i + choices.randrange(8)) % 8
        return choices.choice([(row, column), (row, 3), (-2, column), (1, 5), (row, slice(2, 4))])

    def block(seed, i, tables, value, depth):
        # Each block has a seed of its own, since it may be traced any number of times.
        choices, versions = random.Random(seed), [[table] for table in tables]
        for _ in range(choices.randint(2, 4)):
            own = choices.choice(versions)
            table, kind = choices.choice([*own, own[-1], own[-1]]), choices.randrange(4 + 2 * depth)
            latest = [its[-1] for its in versions]
            if kind < 2:
                row, column = index(choices, i)
                value = t.np.sin(value + table[t.np.minimum(row, 7), column].sum())
            elif kind < 4:
                method = choices.choice(["set", "set", "add", "multiply", "max"])
                new = getattr(table.at[index(choices, i)], method)(value, unique_indices=True)
                own.append(t.np.where(i % 2 == 0, new, table) if choices.random() < 0.2 else new)
            else:
                latest, value = nested(choices.random(), i, latest, value, depth - 1, kind % 2)
                for its, new in zip(versions, latest, strict=True):
                    its.append(new)
        return [its[-1] for its in versions], value

    def nested(seed, i, tables, value, depth, is_loop):
        if is_loop:
            return t.fori_loop(
                0, 2, lambda j, state: block(seed, i + j, *state, depth), (tables, value)
            )
        return t.cond(
            i % 3 == 0,
            lambda: block(seed, i, tables, value, depth),
            lambda: block(seed / 2, i, tables, value, depth) if seed < 0.5 else (tables, value),
        )

    def step(state, i):
        tables, value = block(seed, i, *state, 2)
        return (tables, value), value * state[0][0][i, 1]

    ((a, b), value), ys = t.scan(step, ([x, x.T * 2], x[0, 0]), t.np.arange(6))
    return a * b + value + ys.sum()


@on("cpu", long=["vulkan"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("seed", mostly_long(range(12), 0))
def test_random_loops(target, transform, seed):
    def f(t, x):
        return TRANSFORMS[transform](t, lambda x: random_loop(t, seed, x), x)

    actual = check(lambda x: f(OURS, x), normal(8, 8), target=target, **CLOSE)
    assert_same(actual, jax.jit(lambda x: f(JAX, x))(normal(8, 8)), **CLOSE)
