"""Locks for a process that may fork or exit while another thread holds them."""

from __future__ import annotations

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from staged.support.internals import cached_property_lock, reset_lock

_Lock = TypeVar("_Lock")
_Value = TypeVar("_Value")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()

#: Held around work that a child could not take over half done. A fork or an exit waits for it.
delays_fork = threading.RLock()
_awaited = [delays_fork]


def freed_by_fork(lock: _Lock) -> _Lock:
    """Returns `lock`, and has a forked child release it: its holder does not exist there."""
    _locks.add(lock)
    return lock


def cached_property(method: Callable[[Any], _Value]) -> functools.cached_property[_Value]:
    """`functools.cached_property`, made safe to use after a fork."""
    cached = functools.cached_property(method)
    if lock := cached_property_lock(cached):
        freed_by_fork(lock)
    return cached


def wait_before_fork(lock: Any) -> None:
    """Makes a fork or an exit wait for a library's lock, so as not to find its state half set."""
    with delays_fork:
        _awaited.append(lock)


def _before() -> None:
    for lock in _awaited:
        lock.acquire()


def _after() -> None:
    for lock in reversed(_awaited):
        lock.release()


def _in_child() -> None:
    _after()
    for lock in _locks:
        reset_lock(lock)


class _Exit:
    """Keeps daemon threads out of LLVM, where they would crash as its globals are destroyed.

    It acts as it is dropped, after the last exit handler, which may still wait for those threads.
    """

    has_begun = False

    def begin(self) -> None:
        self.has_begun = True

    def __del__(self) -> None:
        if self.has_begun:  # multiprocessing drops a child's handlers without running them.
            _before()


atexit.register(_Exit().begin)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
