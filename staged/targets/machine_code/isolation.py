"""Keeps LLVM in a child process, for back ends that abort on what they cannot select."""

from __future__ import annotations

import atexit
import os
import pickle
import sys
import threading
from typing import Any

from staged.errors import InternalError
from staged.support.locks import freed_by_fork
from staged.support.processes import Child
from staged.targets.machine_code import compiler

_child: Child | None = None
_lock = freed_by_fork(threading.Lock())


def compile_apart(options: list[str], request: tuple[Any, ...]) -> bytes:
    """`compile_module(*request)` in the child. LLVM keeps `options` until they are set again."""
    global _child
    with _lock:
        if _child is None or not _child.is_running:
            path = os.pathsep.join(map(str, sys.path))
            _child = Child([sys.executable, "-P", compiler.__file__], PYTHONPATH=path)
        child, _child = _child, None  # Dropped unless it answers: it would be out of step.
        try:
            child.send(pickle.dumps((options, request)))
            answer = pickle.load(child.output)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise InternalError(f"LLVM {child.stop(patience=5)}") from None
        except BaseException:
            child.stop()
            raise
        _child = child
    if isinstance(answer, str):
        raise RuntimeError(answer)
    return bytes(answer)


@atexit.register
def _stop() -> None:
    if _child is not None:
        _child.stop()
