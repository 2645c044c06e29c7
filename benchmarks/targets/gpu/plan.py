"""Spends the time budget on the cases."""

import time

from benchmarks.targets.gpu.records import Status

#: Checks that hang could use up the whole budget. Past this share, the rest wait for the timings.
_CHECKS_SHARE = 0.5
_LEAST_SECONDS = 1


def _in_turn(outcomes, checks_deadline):
    postponed = []
    for outcome in outcomes:
        if outcome.case.name.startswith("check") and time.monotonic() > checks_deadline:
            postponed.append(outcome)
        else:
            yield outcome
    yield from postponed


def run_all(outcomes, supervisor, device, deadline, save):
    """Fills in each outcome, and then yields it. `deadline` is on the monotonic clock.

    `save` is called before each case, so that one which takes the machine down is on record.
    """
    offered = {None, device["kind"], supervisor.platform}
    offered |= {name for name, has in supervisor.limits.items() if has}
    now = time.monotonic()
    for outcome in _in_turn(outcomes, now + _CHECKS_SHARE * (deadline - now)):
        case, left = outcome.case, deadline - time.monotonic()
        if case.needs not in offered:
            outcome.ending, outcome.reason = Status.SKIPPED, f"needs `{case.needs}`"
        elif left < _LEAST_SECONDS:
            outcome.reason = "the budget was spent"
        else:
            outcome.ending, outcome.reason = Status.UNFINISHED, "it had just started"
            save()
            supervisor.run(outcome, deadline)
        yield outcome
