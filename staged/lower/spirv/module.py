"""A SPIR-V module under construction, and its binary and text forms."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.lower.loops import Register
from staged.lower.spirv.grammar import ENUMERANTS, GLSL, OPCODES

_MAGIC = 0x07230203
_VERSION = 0x00010300  # SPIR-V 1.3, which every Vulkan 1.1 driver takes.
_SECTIONS = ("capabilities", "extensions", "header", "decorations", "globals", "code")

_EXTENSIONS = {
    "StorageBuffer8BitAccess": "SPV_KHR_8bit_storage",
    "SignedZeroInfNanPreserve": "SPV_KHR_float_controls",
    "DenormPreserve": "SPV_KHR_float_controls",
    "RoundingModeRTE": "SPV_KHR_float_controls",
    "VulkanMemoryModel": "SPV_KHR_vulkan_memory_model",
    "DotProduct": "SPV_KHR_integer_dot_product",
    "CooperativeMatrixKHR": "SPV_KHR_cooperative_matrix",
}
_MATRIX_USES = {"left": "MatrixAKHR", "right": "MatrixBKHR", "total": "MatrixAccumulatorKHR"}


class Id(int):
    """The number by which SPIR-V refers to a type, a value or a label."""

    def __str__(self) -> str:
        return f"%{int(self)}"


class Words(NamedTuple):
    """An operand that is spelled one way in text and another in binary."""

    text: str
    binary: bytes


def _number(kind: str, names: Sequence[str]) -> int:
    return sum((GLSL if kind == "GLSL" else ENUMERANTS[kind])[name] for name in names)


def named(kind: str, *names: str) -> Words:
    """The operand for an enumerant of `kind`. Several names are combined as flags."""
    return Words("|".join(names), struct.pack("<I", _number(kind, names)))


def string(text: str) -> Words:
    return Words(f'"{text}"', text.encode().ljust(len(text) // 4 * 4 + 4, b"\0"))


class _Instruction(NamedTuple):
    """One SPIR-V instruction, which can be written as binary or as text."""

    name: str
    type: Id | None
    result: Id | None
    operands: tuple[int | Words, ...]

    def binary(self) -> bytes:
        parts = [part for part in (self.type, self.result, *self.operands) if part is not None]
        body = b"".join(p.binary if isinstance(p, Words) else struct.pack("<I", p) for p in parts)
        return struct.pack("<HH", OPCODES[self.name], len(body) // 4 + 1) + body

    def text(self) -> str:
        parts = [part for part in (self.type, *self.operands) if part is not None]
        spelled = [part.text if isinstance(part, Words) else str(part) for part in parts]
        target = "" if self.result is None else f"{self.result} = "
        return " ".join([f"{target:>9}Op{self.name}", *spelled])


class Module:
    """The instructions of a SPIR-V module, by section. Types and constants are declared once."""

    def __init__(self, has_vulkan_memory_model: bool) -> None:
        self.has_vulkan_memory_model = has_vulkan_memory_model
        self.capabilities: set[str] = set()
        #: The label of the block that code is being added to.
        self.block = Id(0)
        self._ids = itertools.count(1)
        self._sections: dict[str, list[_Instruction]] = {name: [] for name in _SECTIONS}
        self._declared: dict[tuple[Any, ...], Id] = {}
        self.require("Shader")

    def new_id(self) -> Id:
        return Id(next(self._ids))

    def add(
        self,
        section: str,
        name: str,
        *operands: int | Words,
        type: Id | None = None,
        result: Id | None = None,
    ) -> None:
        self._sections[section].append(_Instruction(name, type, result, operands))

    def define(self, section: str, name: str, *operands: int | Words, type: Id | None = None) -> Id:
        result = self.new_id()
        self.add(section, name, *operands, type=type, result=result)
        return result

    def declare(self, name: str, *operands: int | Words, type: Id | None = None) -> Id:
        """A type or a constant, made once."""
        key = (name, type, operands)
        if key not in self._declared:
            self._declared[key] = self.define("globals", name, *operands, type=type)
        return self._declared[key]

    def op(self, name: str, type: Id, *operands: int | Words) -> Id:
        return self.define("code", name, *operands, type=type)

    def with_number(self, name: str, dtype: DType, value: Id, number: int) -> Id:
        """An instruction on a scalar and a constant, both of `dtype`."""
        return self.op(name, self.type(dtype), value, self.constant(number, dtype))

    def splat(self, scalar: Id, type: Id, lanes: int) -> Id:
        return self.op("CompositeConstruct", type, *[scalar] * lanes) if lanes > 1 else scalar

    def start_block(self, label: Id) -> None:
        self.add("code", "Label", result=label)
        self.block = label

    def branch_and_start(self, target: Id, label: Id) -> None:
        self.add("code", "Branch", target)
        self.start_block(label)

    @contextmanager
    def when(self, condition: Id) -> Iterator[None]:
        taken, after = self.new_id(), self.new_id()
        self.add("code", "SelectionMerge", after, named("SelectionControl", "None"))
        self.add("code", "BranchConditional", condition, taken, after)
        self.start_block(taken)
        yield
        self.branch_and_start(after, after)

    def require(self, capability: str) -> None:
        if capability not in self.capabilities:
            extension = _EXTENSIONS.get(capability)
            if extension and extension not in map(_EXTENSIONS.get, self.capabilities):
                self.add("extensions", "Extension", string(extension))
            self.capabilities.add(capability)
            self.add("capabilities", "Capability", named("Capability", capability))

    def decorate(self, target: Id, decoration: str, *operands: int | Words) -> None:
        self.add("decorations", "Decorate", target, named("Decoration", decoration), *operands)

    def type(self, dtype: DType, lanes: int = 1) -> Id:
        if lanes > 1:
            return self.declare("TypeVector", self.type(dtype), lanes)
        if dtype == dtypes.BOOL:
            return self.declare("TypeBool")
        if dtype.itemsize == 8:
            self.require("Float64" if dtypes.is_float(dtype) else "Int64")
        if dtypes.is_float(dtype):
            return self.declare("TypeFloat", 8 * dtype.itemsize)
        return self.declare("TypeInt", 8 * dtype.itemsize, int(dtype.kind == "i"))

    def type_of(self, value: Register) -> Id:
        if value.matrix is None:
            return self.type(value.dtype, value.lanes)
        use, *shape = value.matrix
        return self.declare(
            "TypeCooperativeMatrixKHR",
            self.type(value.dtype),
            self.enumerant("Scope", "Subgroup"),
            *(self.constant(size, dtypes.UINT32) for size in shape),
            self.enumerant("CooperativeMatrixUse", _MATRIX_USES[use]),
        )

    def variable(self, storage: str, type: Id) -> Id:
        section = "code" if storage == "Function" else "globals"
        pointer = self.pointer(storage, type)
        return self.define(section, "Variable", named("StorageClass", storage), type=pointer)

    def enumerant(self, kind: str, *names: str) -> Id:
        """An enumerant as a constant, for an operand that takes an id and not a literal."""
        return self.constant(_number(kind, names), dtypes.UINT32)

    def pointer(self, storage: str, pointee: Id) -> Id:
        return self.declare("TypePointer", named("StorageClass", storage), pointee)

    def constant(self, value: Any, dtype: DType, lanes: int = 1) -> Id:
        type = self.type(dtype, lanes)
        if lanes > 1:
            element = self.constant(value, dtype)
            return self.declare("ConstantComposite", *[element] * lanes, type=type)
        if dtype == dtypes.BOOL:
            return self.declare("ConstantTrue" if value else "ConstantFalse", type=type)
        array = np.asarray(value, dtype)
        return self.declare("Constant", Words(_spell(array), array.tobytes()), type=type)

    def _instructions(self) -> list[_Instruction]:
        return [instruction for section in self._sections.values() for instruction in section]

    def binary(self) -> bytes:
        instructions = self._instructions()
        bound = 1 + max(instruction.result or 0 for instruction in instructions)
        header = struct.pack("<5I", _MAGIC, _VERSION, 0, bound, 0)
        return header + b"".join(instruction.binary() for instruction in instructions)

    def text(self) -> str:
        """In the syntax of `spirv-as`."""
        return "\n".join(instruction.text() for instruction in self._instructions())


def _spell(array: dtypes.NDArray) -> str:
    if not dtypes.is_float(array.dtype) or np.isfinite(array):
        return str(array[()])
    sign, fraction = "-" if np.signbit(array) else "", ".8" if np.isnan(array) else ""
    return f"{sign}0x1{fraction}p+{np.finfo(array.dtype).maxexp}"
