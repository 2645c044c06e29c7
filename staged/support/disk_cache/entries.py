"""Keeps generated code between processes. Nothing that goes wrong here fails a call.

An entry is one file: a line with a checksum, a line with its key's parts as JSON, and then its
contents, compressed. The checksum covers the rest of the file.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import stat
import time
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

from staged.disk_cache import folder
from staged.disk_cache.key import Key, digest
from staged.errors import CacheWarning
from staged.files import write_privately
from staged.source import user_depth

__all__ = ["Key", "digest", "load", "remembered", "store"]

_log = logging.getLogger("staged.cache")
#: Neither a link nor a pipe in an entry's place is followed or waited for.
_READING = sum(
    getattr(os, name, 0) for name in ("O_RDONLY", "O_NOFOLLOW", "O_NONBLOCK", "O_BINARY")
)
_complained: set[Path] = set()


def load(key: Key, label: str) -> bytes | None:
    """`label` names the contents in the log."""
    if (root := folder.location()) is None:
        return None
    path = root / key.platform / key.name
    try:
        parts, contents = _read(path)
        if parts != key.parts:
            raise ValueError("it holds another entry")
    except OSError:
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s is not on disk: %s", label, _why_missing(root, key))
        return None
    except ValueError as error:
        folder.remove(path)
        message = f"the cache entry {path} cannot be used, as {error}. It is being made again."
        warnings.warn(message, CacheWarning, stacklevel=user_depth())
        return None
    _mark_used(path)
    _log.info("%s was found in %s", label, path)
    return zlib.decompress(contents)


def store(key: Key, contents: bytes) -> None:
    if (root := folder.location()) is None:
        return
    path = root / key.platform / key.name
    checked = json.dumps(key.parts).encode() + b"\n" + zlib.compress(contents, 1)
    try:
        for level in (root, path.parent):
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_privately(path, digest(checked).encode() + b"\n" + checked)
    except OSError as error:
        _log.log(
            logging.INFO if root in _complained else logging.WARNING,
            "staged cannot write to its cache, so other processes will compile again: %s. "
            "Set STAGED_CACHE_DIR to another folder, or to 'off'.",
            error,
        )
        _complained.add(root)
    _mark_used(path)
    folder.trim(root, folder.most_bytes())


def remembered(key: Key, label: str, make: Callable[[], bytes]) -> bytes:
    if (contents := load(key, label)) is None:
        store(key, contents := make())
    return contents


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # The file system's own clock is too coarse to put entries in order.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def _read(path: Path) -> tuple[dict[str, str], bytes]:
    """Raises a `ValueError` for an entry that is there, but cannot be trusted."""
    with open(path, "rb", opener=lambda name, _: os.open(name, _READING)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a plain file")
        # It is machine code, and a checksum proves nothing about who wrote it.
        if os.name == "posix" and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o22):
            raise ValueError("another user can write to it")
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
            old, _ = _read(path)
            pairs = ((name, old.get(name), new) for name, new in key.parts.items())
            changes.append([f"{name} changed from {a} to {b}" for name, a, b in pairs if a != b])
    if not changes:
        return f"its {next(iter(key.parts))} is new, or has changed"
    nearest = min(changes, key=len)
    return "; ".join(nearest)
