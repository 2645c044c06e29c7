"""The limits that Linux's control groups, and so containers, put on this process."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """This process's groups and all above them, in either version. A container sees only some."""
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, own = _MOUNT / (controller if controllers else ""), Path(group.lstrip("/"))
                yield from (root / level for level in (own, *own.parents))


def _numbers(controller: str, *choices: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in each choice of files that a group has. "max" and -1 mean no limit."""
    for folder in _folders(controller):
        for names in choices:
            with contextlib.suppress(OSError, ValueError):
                numbers = [int(w) for name in names for w in (folder / name).read_text().split()]
                if min(numbers) > 0:
                    yield numbers


def processors() -> float:
    quotas = _numbers("cpu", ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min((pair[0] / pair[-1] for pair in quotas), default=math.inf)


def memory_bytes() -> float:
    limits = _numbers("memory", ("memory.max",), ("memory.limit_in_bytes",))
    return min((limit[0] for limit in limits), default=math.inf)
