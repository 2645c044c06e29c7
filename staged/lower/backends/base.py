"""What lowering asks of a target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from staged.ir.graph import Node
from staged.lower.fusion.attention import BlockRows
from staged.lower.fusion.bindings import Bindings
from staged.lower.kernel import Blocked, Kernel, Panel
from staged.lower.loops import Loops
from staged.program import NativeCode, Shader


class Backend(Protocol):
    #: The forms that `text` can print, from the earliest to the last.
    forms: tuple[str, ...]
    #: For each dtype that may use Winograd's algorithm, the relative speed of doing without.
    direct_speeds: Mapping[str, float]
    block_rows: BlockRows
    bindings: Bindings

    def panel(self, node: Node, frozen: bool) -> Panel: ...

    def schedule(self, kernel: Kernel | Blocked, name: str) -> Loops:
        """Raises a `TargetError` for what the target cannot run."""

    def text(self, functions: Sequence[Loops], form: str) -> str: ...

    def code(self, functions: Sequence[Loops]) -> NativeCode | tuple[Shader, ...]: ...
