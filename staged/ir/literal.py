"""Values written into a graph."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staged.ir import scalar
from staged.ir.dtypes import NDArray
from staged.ir.graph import Node
from staged.ir.primitive import Kind, Primitive
from staged.ir.tensor_type import TensorType

#: The most elements that a literal may have. Larger constants are handled as frozen weights.
LARGEST_LITERAL = 1024


@dataclass(frozen=True, repr=False)
class Literal:
    """An array compared by its bits, so that -0.0 differs from 0.0 and NaN equals itself."""

    type: TensorType
    bits: bytes

    @staticmethod
    def of(array: NDArray) -> Literal:
        return Literal(TensorType(array.shape, array.dtype), array.tobytes())

    @property
    def array(self) -> NDArray:
        return np.frombuffer(self.bits, self.type.dtype).reshape(self.type.shape)

    def __repr__(self) -> str:
        shown = [str(value) for value in self.array.reshape(-1)[:6]]
        if not self.type.shape:
            return shown[0]
        return f"[{', '.join(shown)}{', ...' if self.type.size > len(shown) else ''}]"


# Only scalars reach the index rule: array literals move to the prepare graph.
literal = Primitive(
    "literal",
    Kind.CONSTANT,
    infer=lambda value: value.type,
    evaluate=lambda value: value.array,
    index=lambda element, value: scalar.constant(value.array, value.type.dtype),
    cost=0,
)


def literal_value(node: Node | None) -> NDArray | None:
    if node is None or node.primitive is not literal:
        return None
    value: Literal = node.params["value"]
    return value.array
