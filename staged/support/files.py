"""Writes files so that a failure leaves the earlier contents whole."""

from __future__ import annotations

import contextlib
import errno
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

#: How the file starts that Git leaves in place of a large one.
LFS_POINTER = b"version https://git-lfs"
_Chunks = Iterable[bytes | memoryview]


def write_atomically(path: str | os.PathLike[str], contents: str | bytes) -> None:
    write_together({Path(path): contents.encode() if isinstance(contents, str) else contents})


def write_privately(path: Path, chunks: _Chunks) -> None:
    """Writes a file that only this user can read. A link at `path` is replaced, not followed."""
    _replace({path: chunks}, {path: path}, 0o600)


def write_together(files: Mapping[Path, bytes | memoryview]) -> None:
    """No file is replaced until all are written. They are then renamed in their order."""
    finals = {path: Path(os.path.realpath(path)) for path in files}
    _replace({path: [contents] for path, contents in files.items()}, finals, 0o666)


def _replace(files: Mapping[Path, _Chunks], finals: dict[Path, Path], mode: int) -> None:
    partials = {path: finals[path].with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, chunks in files.items():
            if finals[path].is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            with open(partials[path], "xb", opener=lambda p, how: os.open(p, how, mode)) as file:
                file.writelines(chunks)
        for path in files:
            partials[path].replace(finals[path])
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()
