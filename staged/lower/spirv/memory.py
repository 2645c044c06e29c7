"""Declares a shader's buffers and scratch, and reads and writes them.

A buffer has one element type: a vector of four where every access is one, and aligned, and
otherwise a scalar. So no buffer is ever viewed as two types, or has a stride of three halves.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from staged.ir import dtypes
from staged.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, UINT32, DType
from staged.ir.index import ceil_div
from staged.lower import loops
from staged.lower.loops import Address, Loops, Memory, register_dtype
from staged.lower.spirv.module import Id, Module, named
from staged.program import ALIGNMENT

_VECTOR = 4
_DEVICE_SCOPE, _RELAXED = 1, 0


def conversion(source: DType, dtype: DType) -> str:
    if dtypes.is_float(source):
        return {"f": "FConvert", "i": "ConvertFToS", "u": "ConvertFToU"}[dtype.kind]
    if dtypes.is_float(dtype):
        return "ConvertSToF" if source.kind == "i" else "ConvertUToF"
    return "SConvert" if source.kind == "i" else "UConvert"


@dataclass(frozen=True)
class _Variable:
    #: One for each binding that the buffer is split over, each of `part_size` elements.
    parts: tuple[Id, ...]
    part_size: int
    last_part_size: int
    storage: str
    lanes: int
    element: Id
    #: Four halves as two words: faster on lavapipe, and it needs no 16-bit storage.
    packs_halves: bool


def bindings_of(function: Loops, limit: int) -> tuple[tuple[int, range], ...]:
    """Each binding's buffer and bytes. A buffer larger than `limit` takes several."""
    step = limit // ALIGNMENT * ALIGNMENT
    sizes = [memory.size * memory.dtype.itemsize for memory in function.buffers]
    return tuple(
        (at, range(size)[start : start + step])
        for at, size in enumerate(sizes)
        for start in range(0, size, step)
    )


class ShaderMemory:
    """Make this at the start of the function's first block, where scratch must be declared."""

    def __init__(
        self,
        module: Module,
        function: Loops,
        binding_bytes: int,
        op: Callable[..., Id],
        when: Callable[[Id], AbstractContextManager[None]],
        glsl: Id,
    ) -> None:
        self._module, self._op, self._when, self._glsl = module, op, when, glsl
        self._bindings = bindings_of(function, binding_bytes)
        lanes = dict.fromkeys(function.buffers + function.scratch, _VECTOR)
        self._shared: set[Memory] = set()
        for statement in loops.statements(function.body):
            if isinstance(statement, loops.Store) and statement.atomic:
                self._shared.add(statement.address.memory)
            if isinstance(statement, loops.Load | loops.Store):
                address = statement.address
                if address.active != _VECTOR or not address.aligned:
                    lanes[address.memory] = 1
        self._variables = {
            **{m: self._buffer(m, lanes[m], at) for at, m in enumerate(function.buffers)},
            **{m: self._scratch(m, lanes[m]) for m in function.scratch},
        }

    def _buffer(self, memory: Memory, lanes: int, number: int) -> _Variable:
        module, stride = self._module, lanes * memory.dtype.itemsize
        packs_halves = memory.dtype == FLOAT16 and lanes == _VECTOR
        element = module.type(UINT32, 2) if packs_halves else module.type(memory.dtype, lanes)
        array = module.define("globals", "TypeRuntimeArray", element)
        module.decorate(array, "ArrayStride", stride)
        block = module.define("globals", "TypeStruct", array)
        module.decorate(block, "Block")
        module.add("decorations", "MemberDecorate", block, 0, named("Decoration", "Offset"), 0)
        storage, pointer = (
            named("StorageClass", "StorageBuffer"),
            module.pointer("StorageBuffer", block),
        )
        parts, sizes = [], []
        for binding, (buffer, span) in enumerate(self._bindings):
            if buffer == number:
                parts.append(
                    variable := module.define("globals", "Variable", storage, type=pointer)
                )
                sizes.append(len(span) // stride)
                module.decorate(variable, "DescriptorSet", 0)
                module.decorate(variable, "Binding", binding)
                module.decorate(variable, "Restrict")
                if memory in self._shared:
                    module.decorate(variable, "Coherent")
                if not memory.written:
                    module.decorate(variable, "NonWritable")
        return _Variable(
            tuple(parts), sizes[0], sizes[-1], "StorageBuffer", lanes, element, packs_halves
        )

    def _scratch(self, memory: Memory, lanes: int) -> _Variable:
        module, size = self._module, ceil_div(memory.size, lanes)
        element = module.type(memory.dtype, lanes)
        array = module.declare("TypeArray", element, module.constant(size, UINT32))
        variable = self._op(
            "Variable", module.pointer("Function", array), named("StorageClass", "Function")
        )
        return _Variable((variable,), size, size, "Function", lanes, element, packs_halves=False)

    def _pointers(self, address: Address, offset: Id, lane: int) -> list[tuple[Id | None, Id]]:
        """For each part, whether the element is in it, and a pointer that is valid either way."""
        module, op, variable = self._module, self._op, self._variables[address.memory]
        index, step, zero = (
            module.type(INT32),
            address.displacement + lane,
            module.constant(0, INT32),
        )
        if variable.lanes == _VECTOR:
            offset = op("ShiftRightArithmetic", index, offset, module.constant(2, INT32))
            step //= _VECTOR
        pointers = []
        for number, part in enumerate(variable.parts):
            shift, inside = step - number * variable.part_size, None
            at = op("IAdd", index, offset, module.constant(shift, INT32)) if shift else offset
            if len(variable.parts) > 1:
                size = variable.last_part_size if part == variable.parts[-1] else variable.part_size
                inside = op("ULessThan", module.type(BOOL), at, module.constant(size, INT32))
                at = op("Select", index, inside, at, zero)
            path = [zero, at] if variable.storage == "StorageBuffer" else [at]
            pointers.append(
                (
                    inside,
                    op(
                        "AccessChain",
                        module.pointer(variable.storage, variable.element),
                        part,
                        *path,
                    ),
                )
            )
        return pointers

    def _converted(self, value: Id, source: DType, dtype: DType, lanes: int) -> Id:
        if source == dtype:
            return value
        return self._op(conversion(source, dtype), self._module.type(dtype, lanes), value)

    def _widened(self, address: Address, pointer: Id) -> Id:
        module, op, variable = self._module, self._op, self._variables[address.memory]
        loaded, dtype = op("Load", variable.element, pointer), address.memory.dtype
        if not variable.packs_halves:
            return self._converted(loaded, dtype, register_dtype(dtype), variable.lanes)
        words = [op("CompositeExtract", module.type(UINT32), loaded, at) for at in range(2)]
        unpack = named("GLSL", "UnpackHalf2x16")
        pairs = [op("ExtInst", module.type(FLOAT32, 2), self._glsl, unpack, word) for word in words]
        return op("CompositeConstruct", module.type(FLOAT32, _VECTOR), *pairs)

    def load(self, address: Address, offset: Id, lanes: int) -> Id:
        module, op, width = self._module, self._op, self._variables[address.memory].lanes
        register, elements = register_dtype(address.memory.dtype), []
        for lane in range(address.active // width):
            (_, first), *others = self._pointers(address, offset, lane)
            value = self._widened(address, first)
            for inside, pointer in others:
                if width > 1:
                    inside = op("CompositeConstruct", module.type(BOOL, width), *[inside] * width)
                value = op(
                    "Select",
                    module.type(register, width),
                    inside,
                    self._widened(address, pointer),
                    value,
                )
            elements.append(value)
        elements += [module.constant(0, register)] * (lanes - address.active)
        return (
            op("CompositeConstruct", module.type(register, lanes), *elements)
            if elements[1:]
            else elements[0]
        )

    def atomic(self, name: str, address: Address, offset: Id, value: Id) -> None:
        module = self._module
        order = module.constant(_DEVICE_SCOPE, UINT32), module.constant(_RELAXED, UINT32)
        for inside, pointer in self._pointers(address, offset, 0):
            with nullcontext() if inside is None else self._when(inside):
                if name == "max":
                    self._op("AtomicSMax", module.type(INT32), pointer, *order, value)
                else:
                    module.add("code", "AtomicStore", pointer, *order, value)

    def store(self, address: Address, offset: Id, value: Id, lanes: int) -> None:
        module, op, variable = self._module, self._op, self._variables[address.memory]
        dtype, register = address.memory.dtype, register_dtype(address.memory.dtype)
        parts = [value]
        if variable.packs_halves:
            pairs = [
                op("VectorShuffle", module.type(FLOAT32, 2), value, value, at, at + 1)
                for at in (0, 2)
            ]
            pack = named("GLSL", "PackHalf2x16")
            words = [op("ExtInst", module.type(UINT32), self._glsl, pack, pair) for pair in pairs]
            parts = [op("CompositeConstruct", variable.element, *words)]
        else:
            if lanes != variable.lanes:
                parts = [
                    op("CompositeExtract", module.type(register), value, at)
                    for at in range(address.active)
                ]
            parts = [self._converted(part, register, dtype, variable.lanes) for part in parts]
        for at, part in enumerate(parts):
            for inside, pointer in self._pointers(address, offset, at):
                with nullcontext() if inside is None else self._when(inside):
                    module.add("code", "Store", pointer, part)
