"""Shows that a long step is under way. It writes to stderr, so results can be piped."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS, _TICK_SECONDS = 1.0, 0.5


@contextmanager
def step(description: str) -> Iterator[None]:
    """On a terminal, a line with a running clock that is erased afterwards. Elsewhere, one line.

    A step that ends within a second shows nothing.
    """
    start, finished = time.perf_counter(), threading.Event()

    def show() -> None:
        if finished.wait(_QUIET_SECONDS):
            return
        if not sys.stderr.isatty():
            print(f"{description}...", file=sys.stderr, flush=True)
            return
        while not finished.is_set():
            elapsed = time.perf_counter() - start
            print(f"\r{description}... {elapsed:.0f} s", end="", file=sys.stderr, flush=True)
            finished.wait(_TICK_SECONDS)
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    clock = threading.Thread(target=show, daemon=True)
    clock.start()
    try:
        yield
    finally:
        finished.set()
        clock.join()
