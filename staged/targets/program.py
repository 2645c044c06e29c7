"""What the compiler hands to a runtime: code, launches, and where each buffer lives."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from staged.ir.sizes import Symbol
from staged.ir.tensor_type import TensorType

#: Of arena offsets: a multiple of every cache line, and Vulkan's largest offset alignment.
ALIGNMENT = 256


class Space(enum.Enum):
    """Who owns a buffer. The arena holds every temporary of one call."""

    ARGUMENT = "argument"
    WEIGHT = "weight"
    RESULT = "result"
    #: An argument that stays on the device, and holds a result afterwards.
    DONATED = "donated"
    ARENA = "arena"


@dataclass(frozen=True)
class Place:
    """Where one of a launch's buffers lies."""

    space: Space
    #: A byte offset in the arena, and a position in its list for the other spaces.
    at: int
    nbytes: int


@dataclass(frozen=True)
class Launch:
    """One run of the kernel with this number, on these buffers."""

    kernel: int
    buffers: tuple[Place, ...]
    #: Whether it works on the arena's layout as a whole, as the guard's bookkeeping does. It is
    #: then given the sizes that memory is laid out for, which may be larger than the call's.
    follows_layout: bool = False
    #: Whether it may run at the same time as the launch before it.
    joins: bool = False


@dataclass(frozen=True)
class Jump:
    """Goes on at the step `to`: always, or only where the int32 at `unless` is 0."""

    to: int
    unless: Place | None
    #: For the jump out of a loop, how many trips are made before it is taken, if that is known.
    trips: int | None = None


@dataclass(frozen=True)
class Program:
    """The types of a function's buffers, and the launches and jumps that a call goes through.

    Any size, offset or count in it, or in its code's records, may be a `Size` of its `symbols`.
    """

    arguments: tuple[TensorType, ...]
    weights: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    donated: tuple[TensorType, ...]
    arena_bytes: int
    steps: tuple[Launch | Jump, ...]
    #: What a call gives values to, in this order.
    symbols: tuple[Symbol, ...] = ()


@dataclass(frozen=True)
class NativeKernel:
    """`void symbol(ptr bases, ptr places, ptr scratch, i64 task)`, for each task in any order.

    Buffer i is at `bases[places[2 * i]] + places[2 * i + 1]`. After those pairs, `places` has the
    value of each of `sizes`. Scratch is private to the thread. There may be no task at all.
    """

    symbol: str
    tasks: int
    scratch_bytes: int
    sizes: tuple[int, ...] = ()

    def with_sizes(self, replace: Callable[[Any], Any]) -> NativeKernel:
        return NativeKernel(self.symbol, *replace((self.tasks, self.scratch_bytes, self.sizes)))


@dataclass(frozen=True)
class NativeCode:
    """The object file that holds a program's kernels, for the CPU or Hexagon."""

    object_file: bytes
    kernels: tuple[NativeKernel, ...]


@dataclass(frozen=True)
class Binding:
    """One storage buffer of a shader. A large tensor takes several."""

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
    #: The int32 in the uniform buffer that follows the bindings. Where there are any, the first
    #: three are `groups`, so that the same words serve an indirect dispatch.
    sizes: tuple[int, ...] = ()
    #: The size of subgroup that it must be given, if not the device's usual one.
    subgroup_size: int | None = None
    #: Estimates of its operations in all, and of the instructions in one invocation.
    work: int = 0
    steps: int = 0

    def with_sizes(self, replace: Callable[[Any], Any]) -> Shader:
        groups, sizes, work = replace((self.groups, self.sizes, self.work))
        return dataclasses.replace(self, groups=groups, sizes=sizes, work=work)


@dataclass(frozen=True)
class SourceKernel:
    """A kernel in OpenCL C, over one dimension, in `groups[0]` workgroups of `workgroup`.

    It takes each buffer and a `uint` of its offset in units of `ALIGNMENT`, and then a `uint` for
    each of `sizes`. The first of those is the number of tasks.
    """

    name: str
    workgroup: int
    #: Whether a task is a whole workgroup. If not, workgroups may be smaller.
    is_team: bool
    groups: tuple[int, int, int]
    sizes: tuple[int, ...]
    #: As for a `Shader`.
    work: int
    steps: int

    def with_sizes(self, replace: Callable[[Any], Any]) -> SourceKernel:
        groups, sizes, work = replace((self.groups, self.sizes, self.work))
        return dataclasses.replace(self, groups=groups, sizes=sizes, work=work)


@dataclass(frozen=True)
class SourceCode:
    """The text that holds a program's kernels, for an OpenCL driver to build."""

    text: str
    kernels: tuple[SourceKernel, ...]


Code: TypeAlias = NativeCode | tuple[Shader, ...] | SourceCode
