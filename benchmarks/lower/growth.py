"""Each job at its usual size and at ten times that, beside `jax.jit`. Linear growth is 10."""

import functools
import types

import numpy as np

from benchmarks.support.contest import Contender, contest

_FACTOR = 10


def _engine(name):
    """The functions that staged and JAX share, under one name."""
    if name == "staged":
        import staged

        return types.SimpleNamespace(
            **{**vars(staged), "np": staged.numpy, "jit": staged.compile, "put": np.asarray}
        )
    import jax

    return types.SimpleNamespace(
        **{
            **vars(jax.lax),
            "np": jax.numpy,
            "jit": jax.jit,
            "grad": jax.grad,
            "put": jax.device_put,
        }
    )


def _recurrence(e, x):
    return e.fori_loop(1, len(x), lambda i, x: x.at[i].set(x[i - 1] / 2 + x[i]), x)


def _swaps(e, x):
    return e.fori_loop(1, len(x), lambda i, x: x.at[i].set(x[i // 2]).at[i // 2].set(x[i]), x)


def _table(e, x):
    def cell(i, j, t):
        return t.at[i, j].add(e.np.minimum(t[i - 1, j], t[i, j - 1]))

    def row(i, t):
        return e.fori_loop(1, 50, functools.partial(cell, i), t)

    return e.fori_loop(1, len(x) // 50, row, x.reshape(-1, 50))


def _reads(e, x):
    return e.scan(lambda c, t: (c + x[t] ** 2, None), np.float32(0), e.np.arange(len(x)))[0]


def _carried_reads(e, x):
    def trip(carry, t):
        return (carry[0] + carry[1][t] ** 2, carry[1]), None

    return e.scan(trip, (np.float32(0), x), e.np.arange(len(x)))[0][0]


def _gradient(f):
    return lambda e, x: e.grad(lambda x: (f(e, x) ** 2).sum())(x)


def _isin(e, x):
    steps = (x * len(x)).astype(np.int32)
    return e.np.isin(steps, 2 * steps)


#: Functions of a vector.
_RUNS = {
    "An update that reads its array": _recurrence,
    "Swaps": _swaps,
    "A table, in nested loops": _table,
    "The gradient of reads": _gradient(_reads),
    "The same, of a carried array": _gradient(_carried_reads),
    "The gradient of updates": _gradient(_recurrence),
    "isin": _isin,
    "sort": lambda e, x: e.np.sort(x),
    "cumsum": lambda e, x: e.np.cumsum(x),
}


def _layers(e, arrays):
    return functools.reduce(lambda x, w: e.np.tanh(x @ w), arrays).sum()


#: Functions of a list of small matrices, and whether that is donated.
_COMPILES = {
    "Donated arrays": (lambda e, arrays: [x + 1 for x in arrays], True),
    "A loop's carried arrays": (
        lambda e, arrays: e.fori_loop(0, 3, lambda _, xs: [x + 1 for x in xs], arrays),
        False,
    ),
    "Layers": (_layers, False),
    "The gradient of layers": (lambda e, xs: e.grad(functools.partial(_layers, e))(xs), False),
}


def running(engine, job, size):
    e = _engine(engine)
    x, f = (
        e.put(np.random.default_rng(0).random(size, "f")),
        e.jit(functools.partial(_RUNS[job], e)),
    )
    return lambda: lambda: np.asarray(f(x))


def compiling(engine, job, size):
    e, (function, donates) = _engine(engine), _COMPILES[job]
    turns = np.linalg.qr(np.random.default_rng(0).standard_normal((size, 8, 8), "f"))[0]
    arrays = list(map(e.put, turns))
    f = e.jit(functools.partial(function, e), donate_argnums=(0,) * donates)
    e.jit(lambda x: x + 1)(arrays[0])  # Starts the compiler, which would hide the growth.
    return lambda: lambda: f(arrays)


def _rows(options, title, build, jobs, size, rounds):
    rows = []
    for job in jobs:
        seconds = {}
        for n in size, _FACTOR * size:
            both = {
                e: Contender(build, (e, job, n), options.threads, 1e-3) for e in ("jax", "staged")
            }
            for engine, result in contest(both, rounds).items():
                seconds[engine, n] = result.seconds if rounds else result.cold_start
        small, large = (seconds["staged", n] for n in (size, _FACTOR * size))
        rows.append(
            {
                title: job,
                f"{size:,}, ms": small * 1e3,
                f"{_FACTOR * size:,}, ms": large * 1e3,
                "Growth": large / small,
                "jax.jit's growth": seconds["jax", _FACTOR * size] / seconds["jax", size],
                "Over jax.jit, at the larger": large / seconds["jax", _FACTOR * size],
            }
        )
    return rows


def growth(options):
    return [
        _rows(options, "A call, by elements", running, _RUNS, 5_000, options.rounds),
        _rows(options, "A first call, by arrays", compiling, _COMPILES, 100, rounds=0),
    ]
