"""Runs cases in a worker process, and turns its crash or hang into that case's outcome."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.targets.gpu.records import Status

ROOT = Path(__file__).parents[3]
#: How long a worker may outlive its own timer before it is killed.
_GRACE_SECONDS = 3
_START_SECONDS = 60
_LOG_BYTES = 6000


class Supervisor:
    """Starting a driver is slow, so one worker serves until a case fails or is stopped."""

    def __init__(self, device, platform="vulkan"):
        self._device, self.platform, self._process = device, platform, None
        self.limits = {}

    def _start(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self._log, self._log_start = tempfile.TemporaryFile(), 0  # noqa: SIM115
        # Empty, so that a first call compiles. Not off, or a profile would tune its tiles again.
        self._cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", "-m", f"{__package__}.worker", str(theirs.fileno())],
                env={**os.environ, "STAGED_CACHE_DIR": self._cache.name, "PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent, and must not look like a crash.
            )

    def _new_log(self):
        start, end = self._log_start, os.fstat(self._log.fileno()).st_size
        start, self._log_start = max(start, end - _LOG_BYTES), end
        return os.pread(self._log.fileno(), end - start, start).decode(errors="replace").strip()

    def _exit_code(self):
        """None for a process that is stuck in the kernel's driver, where no signal ends it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_GRACE_SECONDS)

    def _listen(self, outcome):
        """Returns whether the case came to its end. Each step brings a new time limit."""
        while self._pipe.poll(max(self._limit + _GRACE_SECONDS - time.monotonic(), 0)):
            match self._pipe.recv():
                case "step", (text, limit):
                    outcome.step, self._limit = text, limit
                case "comparison", comparison:
                    outcome.comparisons.append(comparison)
                case "figures", figures:
                    outcome.figures |= figures
                case "profile", text:
                    outcome.profile = text
                case "end", ending:
                    outcome.ending, outcome.reason = ending
                    return True
        return False

    def run(self, outcome, deadline):
        """Fills in `outcome` by `deadline`, plus a few seconds if the worker must be stopped."""
        if self._process is None:
            self._start()
        began, has_ended = time.monotonic(), False
        self._limit = min(began + _START_SECONDS, deadline)
        outcome.ending, outcome.reason = Status.UNFINISHED, "the run was interrupted"
        try:
            with contextlib.suppress(EOFError, OSError):
                self._pipe.send((outcome.case, self.platform, self._device, self.limits, deadline))
                has_ended = self._listen(outcome)
            if not has_ended and time.monotonic() >= self._limit:
                is_hung = self._limit < deadline
                outcome.ending = Status.TIMED_OUT if is_hung else Status.UNFINISHED
                cause = "the step's time limit passed" if is_hung else "the budget ran out"
                outcome.reason = f"{cause}, in {outcome.step}"
            elif not has_ended:
                outcome.ending = Status.CRASHED
                outcome.reason = f"{_cause(self._exit_code())}, in {outcome.step}"
        finally:
            outcome.seconds, outcome.log = time.monotonic() - began, self._new_log()
            # A failure may have left the device in a state that would spoil the next case.
            if not has_ended or outcome.status.is_failure:
                self.kill()

    def close(self, outcome):
        """Lets the worker release the device and exit, which is another place to crash."""
        if self._process is None:
            outcome.ending, outcome.reason = Status.SKIPPED, "the last worker was stopped"
            return
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        try:
            code = self._process.wait(outcome.case.timeout)
            outcome.ending, outcome.reason = (Status.CRASHED, _cause(code)) if code else (None, "")
        except subprocess.TimeoutExpired:
            outcome.ending, outcome.reason = Status.TIMED_OUT, "the worker did not exit"
        outcome.log = self._new_log()
        self.kill()

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._exit_code()
            self._pipe.close()
            self._log.close()
            self._cache.cleanup()
            self._process = None


def _cause(code):
    if code is not None and code < 0:
        return f"signal {-code} ({signal.strsignal(-code)})"
    return f"exit status {code}"
