"""`profile`: where the time of a compiled function goes."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staged.api import CompiledFunction, compile
from staged.arguments import Arguments
from staged.program import Launch
from staged.resident import DeviceArray
from staged.tables import aligned

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.5, 3, 50
_MOST_SOURCES = 4


class KernelProfile(NamedTuple):
    """One kernel, over all of its launches in a call. Equal layers share a kernel."""

    #: As in `f.lower(*args).as_text()`.
    name: str
    #: What kind of kernel it is, and its sizes.
    description: str
    #: Each is a file and a line.
    sources: tuple[str, ...]
    launches: int
    seconds: float
    flops: int
    #: What it must read and write at least once.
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
    target: str
    #: The slowest first.
    kernels: tuple[KernelProfile, ...]

    @property
    def seconds(self) -> float:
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


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Times each kernel of a compiled function on these arguments. A plain one runs on the CPU.

    Launches run one at a time, in their real order, and each time is the median of several calls.
    On Vulkan the device's own clock is read. Donated arguments stay as they are.
    """
    function = fn if isinstance(fn, CompiledFunction) else compile(fn)
    arguments = Arguments(function._parameters, args, kwargs)
    leaves = [np.asarray(x) if isinstance(x, DeviceArray) else x for x in arguments.leaves]
    compiled = function._compiled(arguments)
    compiled._run(leaves)  # Packs the weights, and lets the guard settle.
    recipe, loaded = compiled._current

    runs: list[dict[int, float]] = []
    counts: Counter[int] = Counter()

    def record(position: int, seconds: float) -> None:
        runs[-1][position] += seconds
        counts[position] += len(runs) == 1

    deadline = time.perf_counter() + _SECONDS
    while len(runs) < (_MOST_RUNS if time.perf_counter() < deadline else _FEWEST_RUNS):
        runs.append(defaultdict(float))
        loaded.timed(leaves, record)

    lowering = recipe.as_called().build().lowering
    kernels: dict[int, KernelProfile] = {}
    steps = [(at, s.kernel) for at, s in enumerate(lowering.program.steps) if isinstance(s, Launch)]
    for (at, number), fused in zip(steps, lowering.launches, strict=True):
        if counts[at]:
            blank = lowering.functions[number].name, fused.kernel.summary, (), 0, 0.0, 0, 0
            so_far = kernels.setdefault(number, KernelProfile(*blank))
            kernels[number] = so_far._replace(
                sources=tuple(dict.fromkeys([*so_far.sources, *map(str, fused.sources)])),
                launches=so_far.launches + counts[at],
                seconds=so_far.seconds + statistics.median(run[at] for run in runs),
                flops=so_far.flops + counts[at] * fused.kernel.flops,
                nbytes=so_far.nbytes + counts[at] * fused.kernel.nbytes,
            )
    return Profile(str(loaded.target), tuple(sorted(kernels.values(), key=lambda k: -k.seconds)))
