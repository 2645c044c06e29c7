"""The time that the range guard adds to a model in float16."""

import statistics

from benchmarks.models.contenders import SHAPES, ours
from benchmarks.support.contest import contest


def guard(options):
    rows = []
    for name in ("resnet50", "bert"):
        # Where a process's memory lands moves its time by a few percent, so each side has several.
        contenders = {
            (action, copy): ours(name, SHAPES[name][0], "float16", options.threads, "cpu", action)
            for copy in range(4)
            for action in ("ignore", "raise")
        }
        found = contest(contenders, 3 * options.rounds)
        ratios = (found["raise", copy].over(found["ignore", copy]) for copy in range(4))
        cost = statistics.geometric_mean(ratios) - 1
        rows.append({"The range guard": name, "Time added, %": 100 * cost})
    return [rows]
