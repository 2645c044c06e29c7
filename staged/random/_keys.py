"""Keys, and the bits that Threefry makes of a key and a position."""

from __future__ import annotations

import math
from typing import Any

import staged.numpy as snp
from staged.errors import DTypeError, ShapeError, check_choice
from staged.ir import dtypes
from staged.ir.dtypes import UINT32, UINT64, DType, Kinds, Shape
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind, type_of
from staged.ops.operands import as_shape, operand
from staged.ops.threefry import WORDS


def dtype_for(name: str, dtype: Any, default: DType, kinds: Kinds) -> DType:
    found = default if dtype is None else dtypes.canonical(dtype)
    if found.kind not in kinds:
        raise DTypeError(
            f"{name} cannot give {dtypes.name(found)}", f"It gives {dtypes.names(kinds)}."
        )
    return found


def shape_for(name: str, shape: Any, *parameters: Shape) -> Shape:
    """`shape`, to which those of the parameters must broadcast, or by default their common one."""
    found = snp.broadcast_shapes(*parameters) if shape is None else as_shape(shape)
    if snp.broadcast_shapes(found, *parameters) != found:
        raise ShapeError(
            f"{name} cannot broadcast parameters of the shapes {parameters} to {found}"
        )
    return found


def _integer(name: str, value: Array) -> Array:
    if (value := operand(value)).shape or not dtypes.is_integer(value.dtype):
        raise DTypeError(
            f"{name} needs one integer, got {type_of(value)}", "For several, use vmap."
        )
    return value


def _halves(x: Array) -> list[Array]:
    return [
        snp.astype(x >> 32 if x.itemsize == 8 else snp.zeros((), UINT32), UINT32),
        snp.astype(x, UINT32),
    ]


def _encrypted(key: Array, counter: Array) -> list[Array]:
    if type_of(key := operand(key)) != TensorType((2,), UINT32):
        raise DTypeError(
            f"a key is a uint32[2], not {type_of(key)}",
            "Make one with staged.random.key(seed). For several keys, use vmap.",
        )
    words = [snp.asarray(key[at]) for at in range(2)]
    return [bind(word, *words, *_halves(counter)) for word in WORDS]


def _positions(shape: Shape) -> Array:
    return snp.arange(math.prod(shape)).reshape(shape)


def key(seed: Array, *, impl: str | None = None) -> Array:
    """The key for an integer, which may be traced. `PRNGKey` is this function too.

    As in JAX by default, only the low 32 bits of a Python integer count.
    """
    check_choice("impl", impl or "threefry2x32", ["threefry2x32"])
    seed = operand(seed % 2**32, UINT32) if isinstance(seed, int) else _integer("key", seed)
    return snp.stack(_halves(seed))


def split(key: Array, num: int | tuple[int, ...] = 2) -> Array:
    """`num` new keys, as a uint32[num, 2]. `num` may be a shape."""
    return snp.stack(_encrypted(key, _positions(as_shape(num))), -1)


def fold_in(key: Array, data: Array) -> Array:
    """A new key for each 32-bit integer `data`, such as the number of a step."""
    return snp.stack(_encrypted(key, snp.astype(_integer("fold_in", data), UINT32)))


def bits(key: Array, shape: Any = (), dtype: Any = None) -> Array:
    """Uniform random bits, in an unsigned dtype that is uint32 by default."""
    dtype = dtype_for("bits", dtype, UINT32, "u")
    first, second = _encrypted(key, _positions(as_shape(shape)))
    if dtype != UINT64:
        return snp.astype(first ^ second, dtype)
    return snp.asarray(snp.astype(first, UINT64) << 32 | snp.astype(second, UINT64))
