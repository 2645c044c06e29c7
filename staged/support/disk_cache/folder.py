"""The cache's folder: where it is, what it holds, and its bound.

The folder may be one that the user has other uses for, so only files that are named as entries
are ever counted or removed.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from staged.support.disk_cache import key
from staged.support.settings import integer_setting

WEIGHTS = "weights"
#: The subfolders that hold entries. The table of platforms adds its names here.
PLATFORMS = [WEIGHTS]
_DEFAULT_MEGABYTES = 4000  # Room for the quantised weights of a few billion parameters.
#: Every write lists the folder, so the number of entries is bounded too.
_MOST_ENTRIES = 5000
_ENTRY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{40}\.entry")
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
#: A partial file of this age was left by a writer that died.
_ABANDONED_SECONDS = 3600


class Listed(NamedTuple):
    """A file in the cache's folder. `last_used` is in nanoseconds."""

    last_used: int
    nbytes: int
    path: str


def most_bytes() -> int:
    megabytes = integer_setting("STAGED_CACHE_MB", 0)
    return (_DEFAULT_MEGABYTES if megabytes is None else megabytes) * 10**6


def location() -> Path | None:
    """The cache's folder. None if the cache is turned off."""
    setting = os.environ.get("STAGED_CACHE_DIR", "")
    if setting.lower() == "off" or not most_bytes() or key.LIBRARY is None:
        return None
    return Path(os.path.expanduser(setting or platformdirs.user_cache_dir("staged", False)))


def _listed(folder: Path, names: re.Pattern[str]) -> Iterator[Listed]:
    with contextlib.suppress(OSError), os.scandir(folder) as items:
        for item in items:
            if names.fullmatch(item.name):
                with contextlib.suppress(OSError):  # Another process has removed it.
                    status = item.stat(follow_symlinks=False)
                    yield Listed(status.st_mtime_ns, status.st_size, item.path)


def entries(root: Path, platform: str) -> list[Listed]:
    return list(_listed(root / platform, _ENTRY))


def remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def trim(root: Path, nbytes: int, abandoned_after: float = _ABANDONED_SECONDS) -> None:
    """Keeps each entry that fits in `nbytes` beside those that were used after it."""
    for platform in PLATFORMS:
        for partial in _listed(root / platform, _PARTIAL):
            if time.time() - partial.last_used / 1e9 >= abandoned_after:
                remove(partial.path)
    found = sorted((entry for name in PLATFORMS for entry in entries(root, name)), reverse=True)
    for count, entry in enumerate(found):
        if max(entry.nbytes, 1) > nbytes or count >= _MOST_ENTRIES:
            remove(entry.path)
        else:
            nbytes -= max(entry.nbytes, 1)
