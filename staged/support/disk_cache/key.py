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
    """None where staged is bundled without its source, and so cannot tell its versions apart."""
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
    #: "cpu", "vulkan" or "hexagon".
    platform: str
    #: By name. The first is a digest of what is compiled, and the others say how.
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
