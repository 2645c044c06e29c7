"""What a caller of an exported function must pass, and the manifest that says so."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.sizes import Symbol, most, varies
from staged.ir.tensor_type import TensorType
from staged.tools.exporting.sizes import SizeParameters

#: The count of threads for which a workspace is measured. No name in `shapes` is spelt like it.
THREADS = Symbol("<threads>", 1, 2**16)


class Status(enum.IntEnum):
    """What the entry point returns."""

    OK = 0
    OUT_OF_RANGE = 1
    MISALIGNED = 2
    WRONG_WEIGHTS = 3
    OUT_OF_BOUNDS = 4


@dataclass(frozen=True)
class Tensor:
    """One array among the entry point's parameters."""

    #: A model's own name for it, or else as Python spells it, such as `x` or `result[0]`.
    name: str
    #: "input", "output", or "donated" for an input that is overwritten with a result.
    role: str
    #: Its position in the program's list of tensors with that role.
    position: int
    type: TensorType
    alignment: int


class Workspace(NamedTuple):
    """It has `nbytes`, and then `thread_bytes` for each thread."""

    nbytes: int
    thread_bytes: int


@dataclass(frozen=True)
class Interface:
    """The entry point's parameters, and the sizes of the buffers that its caller provides.

    Shapes and counts of bytes may vary with `sizes`.
    """

    name: str
    sizes: SizeParameters
    tensors: tuple[Tensor, ...]
    weights_alignment: int
    #: 0 where the weights are linked in, or there are none.
    weights_bytes: int = 0
    #: None where the export allocates for itself.
    workspace: Workspace | None = None

    @property
    def entry(self) -> str:
        return f"{self.name}_run"

    @property
    def measure(self) -> str:
        """The function that fills in the `layout`, in an export that takes sizes."""
        return f"{self.name}_measure"

    def layout(self) -> list[tuple[str, tuple[int, ...]]]:
        """Each member of a C struct of int64, as it is declared, with the values that it holds."""
        members: list[tuple[str, tuple[int, ...]]] = []
        for at, tensor in enumerate(self.tensors):
            if shape := tensor.type.shape:
                members.append((f"{tensor.role}{at}_shape[{len(shape)}]", shape))
            members.append((f"{tensor.role}{at}_bytes", (tensor.type.nbytes,)))
        if self.workspace:
            nbytes = self.workspace.nbytes + THREADS.size * self.workspace.thread_bytes
            members.append(("workspace_bytes", (nbytes,)))
        return members

    def manifest(self) -> dict[str, Any]:
        varying = {
            "measure": self.measure,
            "sizes": [{"name": x.name, "min": x.low, "max": x.high} for x in self.sizes.symbols],
            "conditions": list(map(str, self.sizes.conditions)),
        }
        return {
            "entry": self.entry,
            **(varying if self.sizes.symbols else {}),
            "tensors": [
                {
                    "name": tensor.name,
                    "role": tensor.role,
                    "dtype": dtypes.name(tensor.type.dtype),
                    "shape": [str(n) if varies(n) else n for n in tensor.type.shape],
                    "alignment": tensor.alignment,
                }
                for tensor in self.tensors
            ],
            "weights_bytes": self.weights_bytes,
            "weights_alignment": self.weights_alignment,
            **dict(
                zip(
                    ("workspace_bytes", "thread_bytes"),
                    map(most, self.workspace or ()),
                    strict=False,
                )
            ),
        }


class Built(NamedTuple):
    """An export's contents, with its whole interface."""

    interface: Interface
    code: bytes
    header: str
    weights: NDArray | None
    #: The manifest's entries that depend on the target, and its version.
    facts: dict[str, Any]
    version: int
