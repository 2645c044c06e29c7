"""Keeps generated code between processes.

Such an entry is one file: a line with a checksum, a line with its key's parts as JSON, and then its
contents, compressed. The checksum covers the rest of the file.
"""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from staged.support.disk_cache import entries, folder
from staged.support.disk_cache.key import Key, digest

__all__ = ["Key", "digest", "is_on", "load", "remembered", "store"]


def load(key: Key, label: str) -> bytes | None:
    """An entry's contents, or None on a miss. `label` names them in the log."""

    def own_contents(file: BinaryIO) -> bytes:
        parts, contents = _read(file)
        if parts != key.parts:
            raise ValueError("it holds another entry")
        return zlib.decompress(contents)

    return entries.read(key, label, own_contents, lambda root: _why_missing(root, key))


def is_on() -> bool:
    return folder.location() is not None


def store(key: Key, contents: bytes) -> None:
    if is_on():
        checked = json.dumps(key.parts).encode() + b"\n" + zlib.compress(contents, 1)
        entries.write(key, [digest(checked).encode() + b"\n", checked])


def remembered(key: Key, label: str, make: Callable[[], bytes]) -> bytes:
    if (contents := load(key, label)) is None:
        store(key, contents := make())
    return contents


def _read(file: BinaryIO) -> tuple[dict[str, str], bytes]:
    checksum, _, checked = file.read().partition(b"\n")
    if checksum != digest(checked).encode():
        raise ValueError("it is damaged")
    parts, _, contents = checked.partition(b"\n")
    return json.loads(parts), contents


def _why_missing(root: Path, key: Key) -> str:
    """How the key differs from the nearest one with the same first part."""
    changes: list[list[str]] = []
    for path in root.glob(f"*/{key.subject}-*.entry"):
        with contextlib.suppress(OSError, ValueError):
            old, _ = entries.parsed(path, _read)
            pairs = ((name, old.get(name), new) for name, new in key.parts.items())
            changes.append([f"{name} changed from {a} to {b}" for name, a, b in pairs if a != b])
    if not changes:
        return f"its {next(iter(key.parts))} is new, or has changed"
    nearest = min(changes, key=len)
    return "; ".join(nearest)
