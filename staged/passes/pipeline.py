"""The target-free passes that follow the precision rule, in order."""

from __future__ import annotations

from collections.abc import Callable

from staged.ir.graph import Graph
from staged.passes.fold import fold
from staged.passes.simplify import simplify

PASSES: dict[str, Callable[[Graph], Graph]] = {
    # Moves arithmetic ahead of broadcasts, where it is small enough to fold.
    "simplify": simplify,
    "fold": fold,
}
