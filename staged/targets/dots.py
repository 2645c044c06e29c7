"""The instructions that multiply narrow numbers into wide sums. None of them can saturate."""

from __future__ import annotations

import enum


class ByteDot(enum.Enum):
    """How a target adds the products within a pair of 32-bit words to an int32."""

    PLAIN = "four int32 multiplications, of signed bytes that are shifted out"
    HALVES = "x86's pmaddwd, on two signed 16-bit halves"
    NIBBLES = "x86's pmaddubsw, which would saturate if its unsigned bytes had more than 7 bits"
    VNNI = "x86's vpdpbusd, on unsigned and signed bytes"
    SDOT = "Arm's sdot, on signed bytes"
    SMMLA = "Arm's smmla, on two rows and two columns of eight signed bytes"
    VRMPY = "HVX's vrmpy, on a vector of unsigned bytes and a scalar of signed ones"
    PACKED = "SPIR-V's OpSDot, on signed bytes"

    @property
    def is_uneven(self) -> bool:
        """Whether one operand is unsigned and the other signed."""
        return self in (ByteDot.NIBBLES, ByteDot.VNNI, ByteDot.VRMPY)


class PairDot(enum.Enum):
    """How a target adds two steps of a product of 16-bit floats to float32 sums.

    Each has its operands' dtype, the feature that it needs, and the bytes of its vectors.
    """

    VDPBF16PS = "bfloat16", "avx512bf16", 64
    BFDOT = "bfloat16", "bf16", 16
    #: `fmlal` and then `fmlal2`, which take the low and the high half of a vector.
    FMLAL = "float16", "fp16fml", 16

    @property
    def together(self) -> int:
        """How many columns of the first step lie side by side, before as many of the second."""
        return 4 if self is PairDot.FMLAL else 1
