"""Shows that a long step is under way. It writes to stderr, so results can be piped."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager

_QUIET_SECONDS, _TERMINAL_TICK_SECONDS, _PIPE_TICK_SECONDS = 1.0, 0.5, 10.0
#: The first step reads the user's files. In a log, its refusal should be the only line.
_FIRST_STEP_PATIENCE = 10
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """Counts the steps of one command."""

    def __init__(self, steps: int) -> None:
        self._steps, self._begun = steps, 0

    @contextmanager
    def step(self, description: str, calls: Sized = ()) -> Iterator[None]:
        """Shows the step's number, its time so far, and how many `calls` it has timed.

        On a terminal that is one line, which is erased afterwards. Elsewhere a line is added now
        and then. A step that ends quickly shows nothing.
        """
        self._begun += 1
        start, finished = time.perf_counter(), threading.Event()

        def line() -> str:
            place = f"Step {self._begun} of {self._steps}, {time.perf_counter() - start:.0f} s"
            return f"{place}: {description}{f', {len(calls):,} calls timed' if calls else ''}..."

        def show() -> None:
            is_terminal = sys.stderr.isatty()
            patience = 1 if is_terminal or self._begun > 1 else _FIRST_STEP_PATIENCE
            if finished.wait(patience * _QUIET_SECONDS):
                return
            while not finished.is_set():
                _write(f"{_ERASE_LINE}{line()}" if is_terminal else f"{line()}\n")
                finished.wait(_TERMINAL_TICK_SECONDS if is_terminal else _PIPE_TICK_SECONDS)
            _write(_ERASE_LINE * is_terminal)

        clock = threading.Thread(target=show, daemon=True)
        clock.start()
        try:
            yield
        finally:
            finished.set()
            clock.join()


def interject(text: str) -> None:
    """Writes a line to stderr, in place of any step that a terminal is showing."""
    _write(f"{_ERASE_LINE * sys.stderr.isatty()}{text}\n")


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
