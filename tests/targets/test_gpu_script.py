"""scripts/gpu: its report, and what it makes of a case that goes wrong."""

import getpass
import os
import resource
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.targets.gpu import plan
from benchmarks.targets.gpu.command import main
from benchmarks.targets.gpu.comparing import exactly, in_ulp, within
from benchmarks.targets.gpu.privacy import anonymous
from benchmarks.targets.gpu.records import Case, Outcome, Status
from benchmarks.targets.gpu.supervisor import ROOT, Supervisor
from tests.harness import mostly_long


def wrong(trial):
    trial.compare("count", np.int32([1, 2]), np.int32([1, 3]))


def crash(trial):
    trial.step("a bad shader")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def hang(trial):
    trial.step("a long wait")
    time.sleep(60)


def run_script(folder, *arguments, **environment):
    environment = {**os.environ, "PYTHON": sys.executable, "WHEELS": "", **environment}
    command = [ROOT / "scripts/gpu", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done, (folder / "gpu-report.md").read_text()


@pytest.mark.parametrize("target", mostly_long(["vulkan", "opencl"], "vulkan"))
def test_report(tmp_path, target):
    done, report = run_script(tmp_path, "check first", "time call", "--target", target)
    assert f" ms on {target} (" in report
    assert done.returncode == 0, done.stderr + report
    assert "| check first | right |" in report and "| time call | right |" in report
    assert "Median, ms" in report and "launches" in report and "shared_bytes=" in report
    assert ("This is not a GPU" in report) == ("Kind: software" in report)


def test_no_driver(tmp_path):
    missing = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(tmp_path / "none.json"))
    done, report = run_script(tmp_path, **missing)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert "no Vulkan driver" in done.stderr and "- check first: not run" in report


def test_failures_are_reported_and_the_rest_go_on(tmp_path):
    cases = [Case("check crash", crash), Case("check wrong", wrong)]
    assert main(["--out", str(tmp_path / "report.md")], cases) == 1
    report = (tmp_path / "report.md").read_text()
    # The table marks in bold exactly those outcomes that set the exit status.
    assert "| check crash | **crashed** |" in report and "| check wrong | **wrong** |" in report
    assert "in a bad shader" in report and "1 of 2 values: [1] is 2, not 3" in report
    assert str(ROOT) not in report and sys.prefix not in report


def test_a_hang_is_stopped():
    outcome = Outcome(Case("check hang", hang, timeout=0.2))
    Supervisor(0).run(outcome, time.monotonic() + 60)
    assert outcome.status is Status.TIMED_OUT
    assert "a long wait" in outcome.reason and "in hang" in outcome.log


def test_cases_that_cannot_run_say_why():
    outcomes = [Outcome(Case("check late", wrong)), Outcome(Case("big", wrong, needs="discrete"))]
    supervisor = SimpleNamespace(limits={}, platform="vulkan")
    list(plan.run_all(outcomes, supervisor, {"kind": "software"}, 0, None))
    assert [(outcome.status, outcome.reason) for outcome in outcomes] == [
        (Status.NOT_RUN, "the budget was spent"),
        (Status.SKIPPED, "needs `discrete`"),
    ]


@pytest.mark.parametrize("judge", [exactly, in_ulp, within("float16")])
@pytest.mark.parametrize("value", [1.1, 0, np.nan, np.inf])
def test_judges_see_a_wrong_value(judge, value):
    assert judge(np.float32([1, 1]), np.ones(2), ())[0] is Status.RIGHT
    assert judge(np.float32([1, value]), np.ones(2), ())[0] is Status.WRONG


def test_messages_lose_paths_and_names():
    text = f'File "/home/A B/x.py", line 1: /opt/a/lib.so for {getpass.getuser()}, 2 GB/s'
    assert anonymous(text) == 'File "x.py", line 1: lib.so for USER, 2 GB/s'
