"""What an entry of the disk cache is found by."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable

import numpy as np


def digest(contents: str | bytes) -> str:
    return hashlib.sha256(contents.encode() if isinstance(contents, str) else contents).hexdigest()


def _sources(folder: Traversable) -> Iterator[bytes]:
    for item in sorted(folder.iterdir(), key=lambda item: item.name):
        if item.name.endswith((".py", ".ll")):
            yield item.name.encode() + item.read_bytes()
        elif item.name != "__pycache__" and item.is_dir():
            yield from _sources(item)


def _library() -> str | None:
    """Identifies this version of staged by its source. None where it is bundled without that."""
    try:
        sources = b"\0".join(_sources(resources.files("staged")))
    except OSError:
        return None
    # Constants are folded by NumPy.
    return f"staged {digest(sources)[:32]}, numpy {np.__version__}" if sources else None


#: Read at import, so that an upgrade on disk is not taken for the code that is running.
LIBRARY = _library()


@dataclass(frozen=True)
class Key:
    """Named parts, so that a miss can say which of them changed."""

    #: Names the entry's subfolder.
    platform: str
    #: The first part is a digest of what is compiled, and the others say how.
    parts: Mapping[str, str]

    @staticmethod
    def of(platform: str, **parts: str) -> Key:
        return Key(platform, {**parts, "library": str(LIBRARY)})

    @property
    def subject(self) -> str:
        """The start of the name of every entry that has the same first part."""
        return digest(next(iter(self.parts.values())))[:16]

    @property
    def name(self) -> str:
        return f"{self.subject}-{digest(json.dumps(self.parts))[:40]}.entry"
