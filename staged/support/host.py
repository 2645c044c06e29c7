"""Facts about the machine that this process runs on."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
from pathlib import Path
from typing import Any

from staged.errors import SizeError, TargetError
from staged.support import cgroups
from staged.support.internals import llvmlite_lock
from staged.support.interrupts import uninterrupted
from staged.support.locks import delays_fork, wait_before_fork
from staged.support.settings import integer_setting

MOST_THREADS = 256
ALWAYS_FITS = 32 << 20
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_REQUEST_AMX = 158, 0x1023, 18  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA.


@functools.cache
def load_llvm() -> Any:
    """llvmlite's binding. Loading it is slow, so importing staged does not."""
    with uninterrupted(), delays_fork:
        import llvmlite.binding as llvm

        wait_before_fork(llvmlite_lock(llvm))
    return llvm


@functools.cache
@uninterrupted()
def processor() -> tuple[str, str, tuple[str, ...]]:
    """The architecture, and LLVM's names for the model and for the features that it has."""
    llvm, architecture = load_llvm(), _ARCHITECTURES.get(platform.machine().lower())
    if architecture is None:
        raise TargetError(f"the CPU target needs x86-64 or AArch64, not {platform.machine()}")
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        return architecture, "generic", ()
    found = sorted(name for name in features if features[name])
    if "amx-tile" in found and not _may_use_amx():
        found = [name for name in found if not name.startswith("amx")]
    return architecture, llvm.get_host_cpu_name(), tuple(found)


def _may_use_amx() -> bool:
    """Asks Linux, which kills a process that uses AMX without leave. A forked child inherits it."""
    return platform.system() == "Linux" and ctypes.CDLL(None).syscall(*_REQUEST_AMX) == 0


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
    if setting := integer_setting("STAGED_NUM_THREADS", 1, MOST_THREADS, TargetError):
        return setting
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    return math.ceil(min(allowed, cgroups.processors(), MOST_THREADS))


def memory_bytes() -> float:
    """The machine's memory, or the container's if that is less. Infinite where it is unknown."""
    try:
        installed: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):
        installed = math.inf
    return min(installed, cgroups.memory_bytes())


def check_memory(nbytes: int, what: str) -> None:
    """Refuses what cannot fit: the system would grant it, and kill the process for using it."""
    if nbytes > ALWAYS_FITS and nbytes > (limit := memory_bytes()):
        raise SizeError(
            f"{what} needs {nbytes:,} bytes of memory, and the limit here is {limit:,}",
            "Use a smaller batch, or work through the data in parts.",
        )
