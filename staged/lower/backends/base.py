"""What lowering asks of a target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from staged.ir.graph import Node
from staged.lower.algorithms.lines import Lines
from staged.lower.fusion.attention import BlockRows
from staged.lower.fusion.bindings import Bindings
from staged.lower.fusion.quantising import Threads
from staged.lower.kernel import Blocked, Kernel, Panel
from staged.lower.looped import Launched, Looped
from staged.lower.loops import Loops
from staged.targets.dots import ByteDot
from staged.targets.program import Code


class Backend(Protocol):
    """A target as lowering sees it: its limits, its choice of schedules, and its emitter."""

    #: The forms that `text` can print, from the earliest to the last.
    forms: tuple[str, ...]
    #: For each dtype that may use Winograd's algorithm, a direct convolution's relative speed.
    direct_speeds: Mapping[str, float]
    block_rows: BlockRows
    bindings: Bindings
    lines: Lines
    #: None where a task is too small to keep anything in a cache.
    threads: Threads | None
    #: For `staged.lower.small_loops`. None where a launch costs next to nothing.
    most_turns: Callable[[Looped], int] | None
    #: Whether it has the schedule for `staged.lower.few_rows`.
    streams: bool
    #: Whether its runtime can run launches at the same time, as `staged.lower.joining` allows.
    joins: bool
    #: Whether a product may write an element of a buffer that it reads under another number.
    aliases: bool

    def panel(self, node: Node, frozen: bool) -> Panel | None:
        """None for a right operand that is better read where it lies."""

    def byte_dot(self, bits: int) -> ByteDot:
        """What multiplies small integers, for a right operand of this many bits."""

    def runs_attention(self, blocked: Blocked) -> bool:
        """Whether it has a schedule for these stages in one launch."""

    def depth_parts(self, kernel: Kernel) -> int:
        """Into how many parts, at most, `staged.lower.split_sums` should divide a product."""

    def schedule(self, kernel: Launched, name: str) -> Loops:
        """Raises a `TargetError` for what the target cannot run."""

    def text(self, functions: Sequence[Loops], form: str) -> str: ...

    def code(self, functions: Sequence[Loops]) -> Code: ...
