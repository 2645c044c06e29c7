"""`show`: the one primitive with an effect. It has no result, and is never dropped or shared."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from staged.ir.dtypes import NDArray
from staged.ir.primitive import Kind, Primitive
from staged.ir.tracing import Array, bind
from staged.ops.rules import Batched, all_batched


@dataclass(frozen=True, repr=False)
class Message:
    """A format, and the structure of its (args, kwargs), with the leaves that are not arrays."""

    format: str
    structure: optree.PyTreeSpec
    static: tuple[tuple[int, Any], ...]

    def text(self, arrays: list[Any]) -> str:
        leaves = list(arrays)
        for position, value in self.static:
            leaves.insert(position, value)
        args, kwargs = self.structure.unflatten(leaves)
        return self.format.format(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.format)


def _show(*arrays: NDArray, message: Message, mapped: int) -> tuple[()]:
    for member in np.ndindex(arrays[0].shape[:mapped] if mapped else ()):
        print(message.text([x[member] for x in arrays]), flush=True)
    return ()


def _batching(xp: Any, batched: Batched, *operands: Array, message: Message, mapped: int) -> Any:
    return bind(show, *all_batched(xp, batched, *operands), message=message, mapped=mapped + 1)


#: Prints once for each member of its operands' first `mapped` axes.
show: Primitive = Primitive(
    "print", Kind.EFFECT, lambda *types, **_: (), _show, several_results=True, batching=_batching
)
