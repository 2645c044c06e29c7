"""Who answers a question about a size that its bounds leave open, and who is asking."""

from __future__ import annotations

import inspect
import itertools
import sys
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from staged.errors import InternalError, TracerError


class Oracle(Protocol):
    """Knows the sizes of the call that is being traced, and remembers what it was asked."""

    #: Whether the user's code may ask for what only that call's sizes can tell.
    answers_users: bool

    def holds(self, slack: Any) -> bool:
        """Whether `slack >= 0`. The trace then serves only sizes that give the same answer."""

    def knows(self, slack: Any) -> bool:
        """Whether an earlier trace has found that `slack >= 0` must be assumed."""

    def equals_zero(self, size: Any) -> bool:
        """Whether `size == 0`. The trace then serves only sizes that give the same answer."""

    def doubt(self, size: Any) -> None:
        """Notes that `size` was taken to differ from 0, only because it may."""

    def value(self, size: Any, use: str) -> int:
        """The size in this call, which then stays fixed."""

    def spelled(self, size: Any) -> None:
        """Notes that the user's code has made text of `size`."""


class _Asked(threading.local):
    """This thread's oracle. There is one only while a function with varying sizes is traced."""

    oracle: Oracle | None = None


asked = _Asked()


def escaped(size: object) -> TracerError:
    return TracerError(
        f"the size {size} is used outside the trace that made it",
        "Read sizes from the function's own arguments.",
    )


def oracle(size: object) -> Oracle:
    """Without one, either the user has kept a size, or a pass has asked what it may not."""
    if asked.oracle is not None:
        return asked.oracle
    if any(name.startswith(("staged.lower", "staged.runtime")) for name in _callers()):
        raise InternalError(f"the bounds of {size} do not decide a question about it")
    raise escaped(size)


def _callers() -> Iterator[str]:
    """The module of each frame on the stack, from the inside out."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield str(frame.f_globals.get("__name__"))


def is_user_asking() -> bool:
    """Whether a size's method was called by a traced function, and not by staged itself."""
    if asked.oracle is None:
        return False
    for module in itertools.islice(_callers(), 2, None):
        package = module.partition(".")[0]
        # The standard library works for its caller, except that the collector calls weakref.
        if package not in sys.stdlib_module_names or package == "weakref":
            return package not in ("staged", "weakref")
    return False
