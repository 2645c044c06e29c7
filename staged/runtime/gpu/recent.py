"""Keeps what recent calls needed, up to a limit."""

from __future__ import annotations

from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


def with_newest(entries: dict[_K, _V], key: _K, value: _V, most: int) -> dict[_K, _V]:
    """The last `most` entries once this is added. It is a copy, as other threads may be reading."""
    return dict([*entries.items(), (key, value)][-most:])
