"""Writes files so that a failure leaves the earlier contents whole."""

from __future__ import annotations

import contextlib
import errno
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

#: How the file starts that Git leaves in place of a large one.
LFS_POINTER = b"version https://git-lfs"


def write_atomically(path: str | os.PathLike[str], contents: str | bytes) -> None:
    write_together({Path(path): contents.encode() if isinstance(contents, str) else contents})


def write_privately(path: Path, contents: bytes) -> None:
    """For this user alone. A link at `path` is replaced, and not followed."""
    _replace({path: contents}, {path: path}, 0o600)


def write_together(files: Mapping[Path, bytes | memoryview]) -> None:
    """None is replaced until all are written. They are then renamed in their order."""
    _replace(files, {path: Path(os.path.realpath(path)) for path in files}, 0o666)


def _replace(files: Mapping[Path, bytes | memoryview], finals: dict[Path, Path], mode: int) -> None:
    partials = {path: finals[path].with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, contents in files.items():
            if finals[path].is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            with open(partials[path], "xb", opener=lambda p, how: os.open(p, how, mode)) as file:
                file.write(contents)
        for path in files:
            partials[path].replace(finals[path])
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()
