"""Entries that hold large arrays, which are read and written one at a time.

Such a file has a line with its key's parts as JSON, and then each array's bytes and their checksum.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import xxhash

from staged.support.disk_cache import entries, folder
from staged.support.disk_cache.key import Key

#: Of the cache's limit. A larger entry would push out the code that it is for.
_LARGEST_SHARE = 0.8


def would_keep(nbytes: int) -> bool:
    return folder.location() is not None and 0 < nbytes <= _LARGEST_SHARE * folder.most_bytes()


def store(key: Key, arrays: Iterable[np.ndarray[Any, Any]]) -> None:
    def chunks() -> Iterator[bytes | memoryview]:
        yield _heading(key)
        for data in map(_bytes_of, arrays):
            yield data
            yield xxhash.xxh3_128_digest(data)

    entries.write(key, chunks())


def load(key: Key, label: str, arrays: Iterable[np.ndarray[Any, Any]]) -> bool:
    """Fills each of the contiguous `arrays` before it takes the next. False on a miss."""

    def read(file: BinaryIO) -> bool:
        if file.read(len(heading := _heading(key))) != heading:
            raise ValueError("it holds another entry")
        for data in map(_bytes_of, arrays):
            file.readinto(data)  # type: ignore[attr-defined]
            if (checksum := xxhash.xxh3_128_digest(data)) != file.read(len(checksum)):
                raise ValueError("it is damaged")
        return True

    return bool(entries.read(key, label, read, lambda root: "they are new"))


def _heading(key: Key) -> bytes:
    return json.dumps(key.parts).encode() + b"\n"


def _bytes_of(array: np.ndarray[Any, Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
