"""Shows that a long step is under way. It writes to stderr, so results can be piped."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def step(description: str) -> Iterator[None]:
    """On a terminal, a line with a running clock that is erased afterwards. Elsewhere, one line."""
    if not sys.stderr.isatty():
        print(f"{description}...", file=sys.stderr, flush=True)
        yield
        return
    start, finished = time.perf_counter(), threading.Event()

    def tick() -> None:
        while True:
            elapsed = time.perf_counter() - start
            print(f"\r{description}... {elapsed:.0f} s", end="", file=sys.stderr, flush=True)
            if finished.wait(0.5):
                return

    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield
    finally:
        finished.set()
        clock.join()
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
