"""`profile`: where the time of a compiled function goes."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from staged.ir.sizes import most, substituted
from staged.jit.chain import Chain
from staged.jit.compilation import Compilation
from staged.jit.execution import LoadedProgram
from staged.jit.function import arguments_for, as_compiled, call
from staged.jit.platforms import platform_of
from staged.jit.specialization import Specialization
from staged.runtime.device_array import on_host
from staged.support.tables import aligned
from staged.targets.program import Launch
from staged.targets.target import Target

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.5, 3, 50
_MOST_SOURCES = 4


class KernelProfile(NamedTuple):
    """One kernel, over all of its launches in a call. Equal layers share a kernel.

    name: as in `f.lower(*args).as_text()`.
    description: what kind of kernel it is, and its sizes.
    sources: the user's files and lines that it computes.
    nbytes: what it must read and write at least once.
    """

    name: str
    description: str
    sources: tuple[str, ...]
    launches: int
    seconds: float
    flops: int
    nbytes: int

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / self.seconds / 1e9

    @property
    def bandwidth(self) -> float:
        """GB/s."""
        return self.nbytes / self.seconds / 1e9


@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` returns. It prints as a table, and `kernels` has the slowest first."""

    target: str
    kernels: tuple[KernelProfile, ...]

    @property
    def seconds(self) -> float:
        """The time of all the kernels of one call."""
        return sum(kernel.seconds for kernel in self.kernels)

    def __repr__(self) -> str:
        rows = [
            [
                kernel.name,
                kernel.description,
                str(kernel.launches),
                f"{kernel.seconds * 1e3:.3f}",
                f"{kernel.seconds / self.seconds:.1%}",
                f"{kernel.gflops:.1f}",
                f"{kernel.bandwidth:.1f}",
                " ".join(kernel.sources[:_MOST_SOURCES])
                + " ..." * bool(kernel.sources[_MOST_SOURCES:]),
            ]
            for kernel in self.kernels
        ]
        heading = ["kernel", "work", "launches", "ms", "share", "GFLOP/s", "GB/s", "source"]
        return f"{self.seconds * 1e3:.3f} ms on {self.target}\n{aligned([heading, *rows])}"


def what_runs(target: Target) -> str:
    """In words, the code that a call for `target` runs on this machine, and any emulator."""
    platform = platform_of(target)
    called = platform.as_called(platform.resolve(target))
    emulators = [device.name for device in platform.devices() if device.kind == "emulator"]
    return f"{called}, under the emulator {emulators[0]}" if emulators else str(called)


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Times each kernel of a compiled function on these arguments. A plain one runs on the CPU.

    Launches run one at a time, in their real order, and each time is the median of several calls.
    On a GPU the device's own clock is read. Donated arguments stay as they are.
    """
    function = as_compiled(fn)
    return call(function, arguments_for(function, args, kwargs), run=_profile)  # type: ignore[no-any-return]


def _profile(specialization: Specialization, leaves: Sequence[Any]) -> Profile:
    specialization.run(leaves := on_host(leaves))  # Packs the weights, and lets the guard settle.
    compilation = specialization.compilation
    if isinstance(chain := compilation.load(), Chain):
        kernels = [
            kernel._replace(name=f"part{at}/{kernel.name}")
            for at, part in enumerate(chain.steps(leaves, {}))
            for kernel in _kernels(*part)
        ]
    else:
        kernels = _kernels(compilation, leaves)
    slowest_first = sorted(kernels, key=lambda kernel: -kernel.seconds)
    return Profile(what_runs(compilation.target), tuple(slowest_first))


def _kernels(compilation: Compilation, leaves: Sequence[Any]) -> list[KernelProfile]:
    loaded = compilation.load()
    assert isinstance(loaded, LoadedProgram)
    runs: list[dict[int, float]] = []
    counts: Counter[int] = Counter()

    def record(position: int, seconds: float) -> None:
        runs[-1][position] += seconds
        counts[position] += len(runs) == 1

    deadline = time.perf_counter() + _SECONDS
    while len(runs) < (_MOST_RUNS if time.perf_counter() < deadline else _FEWEST_RUNS):
        runs.append(defaultdict(float))
        loaded.timed(leaves, record)

    lowering = compilation.lower(loaded.target).lowering
    values = compilation.capture.sizes(leaves)

    def now(size: int) -> int:
        return most(substituted(size, values))

    kernels: dict[str, KernelProfile] = {}
    steps = [(at, s.kernel) for at, s in enumerate(lowering.program.steps) if isinstance(s, Launch)]
    for (at, number), fused in zip(steps, lowering.launches, strict=True):
        if counts[at]:
            blank = (
                (name := lowering.function(number).name),
                fused.kernel.summary(now),
                (),
                0,
                0.0,
                0,
                0,
            )
            so_far = kernels.setdefault(name, KernelProfile(*blank))
            kernels[name] = so_far._replace(
                sources=tuple(dict.fromkeys([*so_far.sources, *map(str, fused.sources)])),
                launches=so_far.launches + counts[at],
                seconds=so_far.seconds + statistics.median(run[at] for run in runs),
                flops=so_far.flops + counts[at] * now(fused.kernel.flops),
                nbytes=so_far.nbytes + counts[at] * now(fused.kernel.nbytes),
            )
    return list(kernels.values())
