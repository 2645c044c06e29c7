"""Facts about the machine that this process runs on."""

from __future__ import annotations

import functools
import os
import platform
from pathlib import Path

from staged.errors import TargetError

MOST_THREADS = 256
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


@functools.cache
def processor() -> tuple[str, str, tuple[str, ...]]:
    """The architecture, and LLVM's names for the model and for the features that it has."""
    import llvmlite.binding as llvm  # Loading LLVM is slow, so importing staged does not.

    architecture = _ARCHITECTURES.get(platform.machine().lower())
    if architecture is None:
        raise TargetError(f"the CPU target needs x86-64 or AArch64, not {platform.machine()}")
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        return architecture, "generic", ()
    return architecture, llvm.get_host_cpu_name(), tuple(sorted(f for f in features if features[f]))


@functools.cache
def cache_sizes() -> tuple[int, int]:
    """Bytes in one core's level 1 data cache and level 2 cache. Common sizes where unknown."""
    sizes = {"1": 32 << 10, "2": 512 << 10}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((cache / n).read_text().strip() for n in ("level", "type", "size"))
            if kind != "Instruction" and level in sizes:
                sizes[level] = max(int(size.removesuffix("K")) << 10, sizes[level] // 2)
        except (OSError, ValueError):
            continue
    return sizes["1"], sizes["2"]


def default_threads() -> int:
    setting = os.environ.get("STAGED_NUM_THREADS", "").strip()
    if not setting:
        affinity = getattr(os, "sched_getaffinity", None)
        return min(len(affinity(0)) if affinity else os.cpu_count() or 1, MOST_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
        raise TargetError(
            f"STAGED_NUM_THREADS={setting} is not an integer from 1 to {MOST_THREADS}"
        )
    return int(setting)
