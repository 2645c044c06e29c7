"""Writes files so that a failure leaves the earlier contents whole."""

from __future__ import annotations

import os
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], contents: str | bytes) -> None:
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        partial.replace(final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if partial.exists():
            partial.unlink()
