"""Writes files so that a failure leaves the earlier contents whole."""

from __future__ import annotations

import errno
import os
import uuid
from collections.abc import Mapping
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], contents: str | bytes) -> None:
    write_together({Path(path): contents.encode() if isinstance(contents, str) else contents})


def write_together(files: Mapping[Path, bytes | memoryview]) -> None:
    """None is replaced until all are written. They are then renamed in their order."""
    finals = {path: Path(os.path.realpath(path)) for path in files}
    partials = {path: finals[path].with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, contents in files.items():
            if finals[path].is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            partials[path].write_bytes(contents)
        for path in files:
            partials[path].replace(finals[path])
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        for partial in filter(Path.exists, partials.values()):
            partial.unlink()
