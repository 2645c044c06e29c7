"""`staged cache`."""

from __future__ import annotations

from staged.errors import ArgumentError
from staged.support.disk_cache import folder
from staged.support.tables import aligned


def run_cache(action: str) -> str:
    if (root := folder.location()) is None:
        return "The disk cache is off."
    found = {platform: folder.entries(root, platform) for platform in folder.PLATFORMS}
    if action == "clear":
        folder.trim(root, 0, abandoned_after=0)
        if left := [entry for name in found for entry in folder.entries(root, name)]:
            raise ArgumentError(f"{len(left)} entries cannot be removed, such as {left[0].path}")
        return f"Removed {sum(map(len, found.values()))} entries from {root}"
    rows = [
        [platform, str(len(entries)), f"{sum(entry.nbytes for entry in entries) / 1e6:.2f}"]
        for platform, entries in found.items()
    ]
    limit = f"{root}, limited to {folder.most_bytes() / 1e6:,.0f} MB"
    return f"{limit}\n{aligned([['target', 'entries', 'MB'], *rows])}"
