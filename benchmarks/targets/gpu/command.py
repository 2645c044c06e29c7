"""Checks staged's results on a Vulkan or OpenCL device, times it, and writes one report.

The exit status is 1 if a case is wrong, raises, crashes or hangs, or if none ran; 2 if the run
cannot start; and 130 if it is interrupted.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.targets.gpu import plan, report
from benchmarks.targets.gpu.cases import CASES
from benchmarks.targets.gpu.device import describe
from benchmarks.targets.gpu.records import Case, Outcome, Status
from benchmarks.targets.gpu.supervisor import Supervisor

#: Stopping the last worker takes at most 20 s more, which leaves the whole under ten minutes.
_BUDGET_SECONDS = 540
_RELEASE = Case("check releasing the device", run=None, timeout=10)
_NO_DEVICE = {"name": "no device", "kind": "none", "driver": ""}


def _index_or_name(text):
    return int(text) if text.isdecimal() else text


def _seconds(text):
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def _options(arguments, cases):
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="run the cases whose names hold any of these")
    add("--list", action="store_true", help="print the cases' names, and run nothing")
    add("--target", choices=["vulkan", "opencl"], default="vulkan", help="by default %(default)s")
    add("--device", type=_index_or_name, default=0, help="an index or a part of a name")
    add("--out", type=Path, default=Path("gpu-report.md"), help="by default %(default)s")
    add("--budget", type=_seconds, default=_BUDGET_SECONDS, help="seconds in all: %(default)s")
    add("--timeout", type=_seconds, help="seconds after which a step of a case counts as hung")
    add("--spent", type=float, default=0, help=argparse.SUPPRESS)  # By the script's own set-up.
    parser.epilog = "To install dependencies offline, set WHEELS to a folder: see docs/vulkan.md."
    options = parser.parse_intermixed_args(arguments)
    for part in options.cases:
        if not any(part in case.name for case in cases):
            parser.error(f"no case has {part!r} in its name; --list shows them")
    if options.out.exists() and not options.out.is_file():
        parser.error(f"--out {options.out} is not a regular file")
    chosen = [c for c in cases if any(part in c.name for part in options.cases or [""])]
    options.cases = [replace(case, timeout=options.timeout or case.timeout) for case in chosen]
    return options


def _say(text):
    print(text, file=sys.stderr, flush=True)


def _run(options, supervisor):
    began = time.monotonic() - options.spent
    deadline, facts, device = began + options.budget, report.versions(), _NO_DEVICE
    finding = Outcome(Case("check finding the device", describe, (options.device,)))
    chosen, release = [Outcome(case) for case in options.cases], Outcome(_RELEASE)
    outcomes = [finding, *chosen, release]

    def write(state="Still running, or killed,"):
        state += f" after {time.monotonic() - began:.0f} s, of a budget of {options.budget:.0f} s."
        report.write(options.out, facts, device, outcomes, state)

    options.out.parent.mkdir(parents=True, exist_ok=True)
    write()
    try:
        supervisor.run(finding, deadline)
        if finding.status is not Status.RIGHT:
            write("Could not start")
            _say(f"scripts/gpu: {finding.reason}. See {options.out}")
            return 2
        device, finding.figures = finding.figures, {}
        supervisor.limits = device.get("limits", {})
        _say(f"{device['name']} ({device['kind']}): {len(chosen)} cases")
        for outcome in plan.run_all(chosen, supervisor, device, deadline, write):
            if outcome.status is not Status.NOT_RUN:
                _say(f"{outcome.status.value:>10} {outcome.seconds:5.1f} s  {outcome.case.name}")
        write()
        supervisor.close(release)
    except KeyboardInterrupt:
        write("Interrupted")
        _say(f"Interrupted. What was done is in {options.out}")
        return 130
    write("Ended")
    print(f"{report.tally(outcomes)}. The report is {options.out}")
    has_results = any(outcome.comparisons for outcome in chosen)
    return int(any(outcome.status.is_failure for outcome in outcomes) or not has_results)


def main(arguments=None, cases=CASES):
    options = _options(arguments, cases)
    if options.list:
        print(*(case.name for case in options.cases), sep="\n")
        return 0
    supervisor = Supervisor(options.device, options.target)
    try:
        return _run(options, supervisor)
    except OSError as error:
        _say(f"scripts/gpu: {error}")
        return 2
    finally:
        supervisor.kill()
