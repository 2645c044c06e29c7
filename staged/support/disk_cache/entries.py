"""Reads and writes an entry's file, whatever it holds. Nothing that goes wrong fails a call."""

from __future__ import annotations

import contextlib
import logging
import os
import stat
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, TypeVar

from staged.errors import CacheWarning
from staged.errors.source import user_depth
from staged.support.disk_cache import folder
from staged.support.disk_cache.key import Key
from staged.support.files import write_privately

_Contents = TypeVar("_Contents")
_log = logging.getLogger("staged.cache")
#: Neither a link nor a pipe in an entry's place is followed or waited for.
_READING = sum(
    getattr(os, name, 0) for name in ("O_RDONLY", "O_NOFOLLOW", "O_NONBLOCK", "O_BINARY")
)
_complained: set[Path] = set()


def read(
    key: Key, label: str, parse: Callable[[BinaryIO], _Contents], why_missing: Callable[[Path], str]
) -> _Contents | None:
    """What `parse` makes of the entry, or None on a miss. It raises a `ValueError` for damage."""
    if (root := folder.location()) is None:
        return None
    path = root / key.platform / key.name
    try:
        contents = parsed(path, parse)
    except OSError:
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s is not on disk: %s", label, why_missing(root))
        return None
    except ValueError as error:
        folder.remove(path)
        message = f"the cache entry {path} cannot be used, as {error}. It is being made again."
        warnings.warn(message, CacheWarning, stacklevel=user_depth())
        return None
    _mark_used(path)
    _log.info("%s was found in %s", label, path)
    return contents


def parsed(path: Path, parse: Callable[[BinaryIO], _Contents]) -> _Contents:
    """Raises a `ValueError` for an entry that is there, but cannot be trusted."""
    with open(path, "rb", opener=lambda name, _: os.open(name, _READING)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a plain file")
        # An entry is machine code, and a checksum proves nothing about who wrote it.
        if os.name == "posix" and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o22):
            raise ValueError("another user can write to it")
        return parse(file)


def write(key: Key, chunks: Iterable[bytes | memoryview]) -> None:
    if (root := folder.location()) is None:
        return
    path = root / key.platform / key.name
    try:
        for level in (root, path.parent):
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_privately(path, chunks)
    except OSError as error:
        # Another process was first, and is reading the entry: Windows replaces no open file.
        if not (os.name == "nt" and isinstance(error, PermissionError) and os.path.isfile(path)):
            _complain(root, error)
    _mark_used(path)
    folder.trim(root, folder.most_bytes())


def _complain(root: Path, error: OSError) -> None:
    _log.log(
        logging.INFO if root in _complained else logging.WARNING,
        "staged cannot write to its cache, so other processes will compile again: %s. "
        "Set STAGED_CACHE_DIR to another folder, or to 'off'.",
        error,
    )
    _complained.add(root)


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # The file system's own clock is too coarse to put entries in order.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))
