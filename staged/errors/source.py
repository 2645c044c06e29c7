"""Finds the line of the user's program on whose behalf the library is running."""

from __future__ import annotations

import inspect
import linecache
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

# The bundled networks are written on the public interface, so their lines count as a user's.
_NETWORKS = frozenset(
    f"staged.models.{name}" for name in ("bert", "detr", "gpt2", "llama", "resnet", "ssd", "t5")
)
_LIBRARY_PACKAGES = frozenset({"staged", "numpy", "optree", "contextlib", "functools", "runpy"})


class SourceLine(NamedTuple):
    """A place in the user's program: a line of Python, or a node of an ONNX file."""

    file: str
    line: int
    #: In a file that has no lines, the name of a node and what it does.
    node: str = ""
    code: str = ""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.node or self.line}"

    @property
    def text(self) -> str:
        return self.code or linecache.getline(self.file, self.line).strip()

    def with_text(self) -> str:
        return f"{self}  {self.text}".rstrip()


class _Attribution(threading.local):
    """The place that this thread reports in place of the stack's, if there is one."""

    source: SourceLine | None = None


_attribution = _Attribution()


@contextmanager
def attributed_to(source: SourceLine | None) -> Iterator[None]:
    """Within it, `source` is the user's line."""
    previous, _attribution.source = _attribution.source, source
    try:
        yield
    finally:
        _attribution.source = previous


def _user_frame() -> tuple[FrameType | None, int]:
    frame, depth = inspect.currentframe(), -1  # Its caller's caller has the depth 1.
    while frame is not None:
        spec = frame.f_globals.get("__spec__")
        module = str(getattr(spec, "name", None) or frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _LIBRARY_PACKAGES or module in _NETWORKS:
            break
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> SourceLine | None:
    """The innermost line on the stack that is not the library's own."""
    if _attribution.source is not None:
        return _attribution.source
    frame, _ = _user_frame()
    return None if frame is None else SourceLine(frame.f_code.co_filename, frame.f_lineno)


def user_depth() -> int:
    """The `stacklevel` that attributes a warning to that line."""
    return _user_frame()[1]
