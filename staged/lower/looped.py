"""A launch that holds a loop: one workgroup makes many trips through its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from staged.ir.sizes import most
from staged.lower.kernel import Blocked, Kernel


class Loop(NamedTuple):
    """At most `turns` times: runs `test`, leaves if the buffer `flag` holds 0, and runs `body`."""

    test: Body
    flag: int
    body: Body
    turns: int


class Branch(NamedTuple):
    """Runs `taken` unless the buffer `flag` holds 0, and `otherwise` if it does."""

    taken: Body
    flag: int
    otherwise: Body


Body: TypeAlias = tuple[Kernel | Loop | Branch, ...]


def _runs(body: Body, times: int = 1) -> Iterator[tuple[Kernel, int]]:
    """Each kernel, and how often it may run."""
    for part in body:
        if isinstance(part, Kernel):
            yield part, times
        else:
            yield from _runs(part[0] + part[2], times * getattr(part, "turns", 1))


@dataclass(frozen=True, repr=False)
class Looped:
    """Of its kernels' buffers, the first `shared` are the launch's, and the others are scratch."""

    body: Body
    shared: int
    #: The share of its turns that a launch makes on average. 0 if that is not known.
    share: Fraction
    is_copy = False

    @property
    def stages(self) -> tuple[Kernel, ...]:
        return tuple(kernel for kernel, _ in _runs(self.body))

    @property
    def watched(self) -> list[int]:
        return [number for stage in self.stages for number in stage.watched]

    def summary(self, now: Callable[[int], int] = most) -> str:
        return f"loop around {max(self.stages, key=lambda x: most(x.work)).summary(now)}"

    @property
    def work(self) -> int:
        return sum(kernel.work * times for kernel, times in _runs(self.body))

    @property
    def flops(self) -> int:
        at_most = sum(kernel.flops * times for kernel, times in _runs(self.body))
        return at_most * self.share.numerator // self.share.denominator

    @property
    def nbytes(self) -> int:
        return sum(b.size * b.dtype.itemsize for b in self.stages[0].buffers[: self.shared])

    def __repr__(self) -> str:
        return "\n".join(_lines(self.body))


#: What one launch runs.
Launched: TypeAlias = Kernel | Blocked | Looped


def _lines(body: Body) -> Iterator[str]:
    for part in body:
        if isinstance(part, Kernel):
            yield from repr(part).splitlines()
            continue
        first, second = ([f"  {line}" for line in _lines(its)] for its in (part[0], part[2]))
        if isinstance(part, Loop):
            yield from [f"up to {part.turns} times:", *first, f"  leave unless b{part.flag}"]
        else:
            yield from [f"if b{part.flag}:", *first, "otherwise:"]
        yield from second
