"""Takes apart what a traced function returns, and puts it together again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from staged.ir.sizes import Symbolic
from staged.ir.tracing import Array, Tracer
from staged.ops.operands import operand
from staged.pytrees import trees
from staged.pytrees.frozen import flatten_thawed
from staged.pytrees.leaves import is_static, normalised


@dataclass(frozen=True)
class Results:
    """The structure of what a function returned, and its leaves that are not arrays."""

    structure: optree.PyTreeSpec
    static: dict[int, Any]
    #: How many results follow the function's own, to tell the sizes that depend on data.
    counts: int = 0
    #: Prints the arrays that follow those, as `staged.debug.print` asked.
    show: Callable[[Sequence[Any]], object] | None = None
    printed: int = 0

    @staticmethod
    def flatten(returned: Any) -> tuple[Results, list[Array]]:
        leaves, structure = flatten_thawed(returned, "the result")
        arrays = [
            operand(leaf if isinstance(leaf, Tracer | Symbolic) else normalised(leaf, name))
            for leaf, name in zip(leaves, trees.leaf_names(structure, "the result"), strict=True)
            if not is_static(leaf)
        ]
        return Results(structure, {at: x for at, x in enumerate(leaves) if is_static(x)}), arrays

    def names(self) -> list[str]:
        """Those of the arrays, such as `result[0]`."""
        names = trees.leaf_names(self.structure, "result")
        own = [name for at, name in enumerate(names) if at not in self.static]
        own += ["a size that depends on data"] * self.counts
        return own + [f"printed[{at}]" for at in range(self.printed)]

    def unflatten(self, arrays: Sequence[Array]) -> Any:
        if self.show:
            count = len(arrays) - self.printed
            self.show(list(map(np.asarray, arrays[count:])))
            arrays = arrays[:count]
        if self.counts:
            arrays = arrays[: -self.counts]
        if not self.static:
            return self.structure.unflatten(arrays)
        leaves = list(arrays)
        for position, value in self.static.items():
            leaves.insert(position, value)
        return self.structure.unflatten(leaves)
