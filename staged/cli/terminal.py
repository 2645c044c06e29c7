"""Makes text safe to print."""

from __future__ import annotations

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a file or a model may hold characters that a terminal would take as commands."""
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], text)
