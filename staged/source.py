"""Finds the line of the user's program on whose behalf the library is running."""

from __future__ import annotations

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

# The bundled models are written on the public interface, so their lines count as a user's.
_USER_PACKAGES = ("staged.models.resnet", "staged.models.bert", "staged.models.gpt2")
_LIBRARY_PACKAGES = frozenset({"staged", "numpy", "optree", "contextlib", "functools", "runpy"})


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def with_text(self) -> str:
        return f"{self}  {linecache.getline(self.file, self.line).strip()}".rstrip()


def user_line() -> SourceLine | None:
    """The innermost line on the stack that is not the library's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        spec = frame.f_globals.get("__spec__")
        module = str(getattr(spec, "name", None) or frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _LIBRARY_PACKAGES or module in _USER_PACKAGES:
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
