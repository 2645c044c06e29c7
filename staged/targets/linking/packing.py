"""Tensors side by side in one block of bytes, and such a block as a symbol in an object file."""

from __future__ import annotations

import hashlib
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from staged.errors import InternalError, TargetError
from staged.ir.dtypes import NDArray
from staged.ir.sizes import ceil_div
from staged.ir.tensor_type import TensorType
from staged.targets.program import ALIGNMENT

#: The weights' symbol, and their first bytes: a name, and the version of their format.
WEIGHTS, MAGIC = "staged_weights", b"STAGEDW\0" + struct.pack("<Q", 1)
#: Code reaches its data by signed 32-bit offsets, and Hexagon has no longer addresses.
MOST_BYTES = 2**31 - 2**27


def weights_opening(code: str) -> bytes:
    """It digests the code alone, so that retrained weights fit and another function's do not."""
    return MAGIC + hashlib.sha256(code.encode()).digest()[:16]


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class TensorBlock:
    """Where tensors lie when they are side by side, each at a multiple of `ALIGNMENT`."""

    types: tuple[TensorType, ...]
    offsets: tuple[int, ...]
    nbytes: int

    @staticmethod
    def of(types: Sequence[TensorType], start: int = 0) -> TensorBlock:
        sizes = (aligned(type.nbytes) for type in types)
        *offsets, nbytes = itertools.accumulate(sizes, initial=start)
        return TensorBlock(tuple(types), tuple(offsets), nbytes)

    def views(self, data: NDArray) -> list[NDArray]:
        return [
            data[start : start + type.nbytes].view(type.dtype).reshape(type.shape)
            for start, type in zip(self.offsets, self.types, strict=True)
        ]

    def filled(self, arrays: Sequence[NDArray], header: bytes = b"") -> NDArray:
        data = np.zeros(self.nbytes, np.uint8)
        data[: len(header)] = list(header)
        for view, array in zip(self.views(data), arrays, strict=True):
            view[...] = array
        return data


def check_fits_hexagon(nbytes: int) -> None:
    if nbytes > MOST_BYTES:
        raise TargetError(
            f"this needs {nbytes:,} bytes, and Hexagon's addresses allow {MOST_BYTES:,}",
            "Use a smaller batch, or precision='float16'.",
        )


def weights_block(types: Sequence[TensorType]) -> TensorBlock:
    """The layout of a program's weights in one block, after room for a header."""
    return TensorBlock.of(types, ALIGNMENT)


def reserved_weights(nbytes: int, is_private: bool = True) -> str:
    """LLVM IR for blank weights, which `with_weights` fills in: parsing them would take seconds."""
    if nbytes > MOST_BYTES:
        raise TargetError(
            f"{nbytes:,} bytes of weights cannot be linked: the limit is {MOST_BYTES:,}",
            "Use link_params=False, or precision='float16'.",
        )
    head, rest = f"[{len(MAGIC)} x i8]", f"[{nbytes - len(MAGIC)} x i8]"
    magic = "".join(f"\\{byte:02X}" for byte in MAGIC)
    return (
        f"@{WEIGHTS} = {'internal ' * is_private}constant <{{ {head}, {rest} }}> "
        f'<{{ {head} c"{magic}", {rest} zeroinitializer }}>, align {ALIGNMENT}\n'
    )


def with_weights(object_file: bytes, weights: NDArray) -> bytes:
    start = object_file.find(MAGIC.ljust(ALIGNMENT, b"\0"))
    if start < 0:
        raise InternalError("the object file has no room for the weights")
    whole = memoryview(object_file)
    return b"".join([whole[:start], weights.data, whole[start + weights.nbytes :]])
