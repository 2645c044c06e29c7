"""Puts off Ctrl-C, and other signals whose handlers may raise, until it is safe to unwind."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS: tuple[int, ...] = tuple(signal.valid_signals())


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers run after the block, rather than within it.

    Every use of llvmlite needs this: an exception between two of its lines can leave its lock
    held, or free a context before its module.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Handlers run on the main thread alone.
        return
    handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    pending: dict[int, FrameType | None] = {}
    waiting_process: int | None = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        # A fork, or a signal while the handlers are put back, leaves this one in place.
        if os.getpid() == waiting_process:
            pending[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, note)
        yield
    finally:
        waiting_process = None
        with contextlib.ExitStack() as afterwards:  # One handler's exception skips no other.
            for number, handler in handlers.items():
                signal.signal(number, handler)
                if number in pending:
                    afterwards.callback(handler, number, pending.pop(number))
