"""Takes apart what a traced function returns, and puts it together again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import optree

from staged import trees
from staged.frozen import flatten_thawed
from staged.ir.tracing import Array, Tracer
from staged.leaves import is_static, normalised
from staged.numpy._promotion import operand


@dataclass(frozen=True)
class Results:
    """The shape of what a function returned. Static leaves pass through, by their position."""

    structure: optree.PyTreeSpec
    static: dict[int, Any]

    @staticmethod
    def flatten(returned: Any) -> tuple[Results, list[Array]]:
        leaves, structure = flatten_thawed(returned, "the result")
        arrays = [
            leaf if isinstance(leaf, Tracer) else operand(normalised(leaf, name))
            for leaf, name in zip(leaves, trees.leaf_names(structure, "the result"), strict=True)
            if not is_static(leaf)
        ]
        return Results(structure, {at: x for at, x in enumerate(leaves) if is_static(x)}), arrays

    def unflatten(self, arrays: Sequence[Array]) -> Any:
        if not self.static:
            return self.structure.unflatten(arrays)
        leaves = list(arrays)
        for position, value in self.static.items():
            leaves.insert(position, value)
        return self.structure.unflatten(leaves)
