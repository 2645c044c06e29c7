"""Reads the JSON files that people edit."""

from __future__ import annotations

import json
from typing import Any


def parse_json(text: str | bytes) -> Any:
    """As `json.loads`, but a key twice is an error: one of its values would be lost.

    Every error is a `ValueError` whose message can follow a file's name.
    """
    if isinstance(text, str):
        text = text.removeprefix("\N{BYTE ORDER MARK}")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has the key {key!r} twice")
        found[key] = value
    return found
