"""What checking against float32 costs: at a first call, between checks, and to keep state safe."""

import os
import statistics
import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np

import staged
from benchmarks.models import engines
from benchmarks.models.contenders import SHAPES, ours
from benchmarks.support.contest import Contender, contest
from staged.jit.specialization import Specialization


def _unchecked(*arguments):
    """The same code, with its guard."""
    Specialization._is_due = lambda self: False
    return engines.with_staged(*arguments)


def _starts(options, name):
    checked = ours(name, SHAPES[name][0], "float16", options.threads)
    pair = {"checked": checked, "unchecked": replace(checked, build=_unchecked)}

    def added():
        # The first finds memory that the last process left warm, so they take turns.
        orders = (pair, dict(reversed(pair.items()))) * options.rounds
        found = [contest(order, 0) for order in orders]
        ratios = (x["checked"].cold_start / x["unchecked"].cold_start for x in found)
        return 100 * (statistics.median(ratios) - 1)

    row = {"The first call's check adds": name, "To a cold start, %": added()}
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, STAGED_CACHE_DIR=cache),
    ):
        contest({"": checked}, 0)
        return {**row, "To a warm one, %": added()}


def _small_call(tolerance):
    x, w = np.ones((4, 16), "f"), staged.freeze(np.ones((16, 16), "f"))
    f = staged.compile(lambda x, w: x @ w, precision="float16", tolerance=tolerance)
    return lambda: lambda: f(x, w)


def _minilm(tolerance):
    inputs = engines.model_inputs("minilm", SHAPES["minilm"][0])
    model = staged.models.load("minilm")
    return engines.compiling(model, inputs, precision="float16", tolerance=tolerance)


def _between_checks(options, title, build):
    found = contest(
        {x: Contender(build, (x,), options.threads) for x in (None, 1e-2)}, 3 * options.rounds
    )
    return {
        "A call between checks": title,
        "Without a tolerance, µs": 1e6 * found[None].seconds,
        "With one, over that": found[1e-2].over(found[None]),
    }


def _cache_step(capacity):
    w = np.eye(256, dtype="f")

    def step(cache, x, at):
        return cache.at[at].set(x @ w)

    f, x = staged.compile(step, precision="float16", donate_argnums=0), np.ones(256, "f")
    state = [np.zeros((capacity, 256), "f")]

    def run():
        state[0] = f(state[0], x, 3)
        return 0

    return lambda: run


def _undoable(options):
    contenders = {n: Contender(_cache_step, (n,), options.threads, None) for n in (1_000, 100_000)}
    return [
        {"A guarded step that updates one row of": f"{n:,}", "µs": 1e6 * result.seconds}
        for n, result in contest(contenders, options.rounds).items()
    ]


def checks(options):
    calls = {"4 x 16 x 16 matmul": _small_call, "minilm": _minilm}
    return [
        [_starts(options, name) for name in ("resnet50", "bert")],
        [_between_checks(options, *pair) for pair in calls.items()],
        _undoable(options),
    ]
