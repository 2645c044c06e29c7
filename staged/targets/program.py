"""What the compiler hands to a runtime: code, launches, and where each buffer lives."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from staged.ir.graph import TensorType

#: Of arena offsets: a multiple of every cache line, and Vulkan's largest offset alignment.
ALIGNMENT = 256


class Space(enum.Enum):
    ARGUMENT = "argument"
    WEIGHT = "weight"
    RESULT = "result"
    #: An argument that stays on the device, and holds a result afterwards.
    DONATED = "donated"
    ARENA = "arena"


@dataclass(frozen=True)
class Place:
    space: Space
    #: A byte offset in the arena, and a position in its list for the other spaces.
    at: int
    nbytes: int


@dataclass(frozen=True)
class Launch:
    kernel: int
    buffers: tuple[Place, ...]


@dataclass(frozen=True)
class Jump:
    """Goes on at the step `to`: always, or only where the int32 at `unless` is 0."""

    to: int
    unless: Place | None
    #: For the jump out of a loop, how many trips are made before it is taken, if that is known.
    trips: int | None = None


@dataclass(frozen=True)
class Program:
    arguments: tuple[TensorType, ...]
    weights: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    donated: tuple[TensorType, ...]
    arena_bytes: int
    steps: tuple[Launch | Jump, ...]


@dataclass(frozen=True)
class NativeKernel:
    """`void symbol(ptr bases, ptr places, ptr scratch, i64 task)`, for each task in any order.

    Buffer i is at `bases[places[2 * i]] + places[2 * i + 1]`. Scratch is private to the thread.
    """

    symbol: str
    tasks: int
    scratch_bytes: int


@dataclass(frozen=True)
class NativeCode:
    object_file: bytes
    kernels: tuple[NativeKernel, ...]


@dataclass(frozen=True)
class Binding:
    #: Which of the launch's buffers, and the bytes of it that are bound.
    buffer: int
    span: range
    written: bool


@dataclass(frozen=True)
class Shader:
    """A SPIR-V module whose `main` takes its buffers in set 0."""

    binary: bytes
    groups: tuple[int, int, int]
    bindings: tuple[Binding, ...]
    #: Whether every invocation of each subgroup must be active.
    full_subgroups: bool = False
