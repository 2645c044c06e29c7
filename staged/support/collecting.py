"""Keeps Python's cycle collector from going over a large graph again and again while it grows."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

#: Objects between collections. At Python's 700, they take a third of a compilation.
_THRESHOLD = 100_000
#: Held by the one thread that is to restore the setting.
_changing = threading.Lock()


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """A collector that is off, or is set to run even less often, is left as it is."""
    before = gc.get_threshold()
    if not 0 < before[0] < _THRESHOLD or not _changing.acquire(blocking=False):
        yield
        return
    try:
        gc.set_threshold(_THRESHOLD, *before[1:])
        yield
    finally:
        if gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(*before)
        _changing.release()
