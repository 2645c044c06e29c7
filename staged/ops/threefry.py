"""The Threefry-2x32 block cipher with 20 rounds, as two elementwise primitives: one for each word.

It is from Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
"""

from __future__ import annotations

from typing import Any

from staged.ir.dtypes import UINT32
from staged.ir.primitive import Primitive
from staged.ir.tensor_type import TensorType
from staged.ops.elementwise import common_shape, elementwise_primitive

_ROUNDS = 20
_ROTATIONS = 13, 15, 26, 6, 17, 29, 16, 24
_PARITY = 0x1BD11BDA


def encrypted(first_key: Any, second_key: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """Takes uint32 arrays, or the registers of a kernel."""
    keys = first_key, second_key, first_key ^ second_key ^ _PARITY
    first, second = first + first_key, second + second_key
    for number in range(1, _ROUNDS + 1):
        bits = _ROTATIONS[(number - 1) % len(_ROTATIONS)]
        first = first + second
        second = (second << bits | second >> 32 - bits) ^ first
        if number % 4 == 0:
            turn = number // 4
            first, second = first + keys[turn % 3], second + (keys[(turn + 1) % 3] + turn)
    return first, second


def _word(at: int) -> Primitive:
    return elementwise_primitive(
        f"threefry{at}",
        lambda *types: TensorType(common_shape("threefry", types), UINT32),
        lambda *arrays: encrypted(*arrays)[at],
        cost=50,
    )


#: Each takes a key's two words and a counter's. A kernel that needs both runs the rounds once.
WORDS = _word(0), _word(1)
