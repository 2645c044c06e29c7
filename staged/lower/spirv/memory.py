"""Declares a shader's buffers and scratch, and reads and writes them.

A buffer has one element type, of 1, 2 or 4 lanes. So none is ever viewed as two types, or has a
stride of three. Part of a vector is never written, as some drivers then rewrite all of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from staged.ir import dtypes
from staged.ir.dtypes import BOOL, INT32, UINT32, DType
from staged.ir.sizes import ceil_div, most
from staged.lower import loops
from staged.lower.loops import Address, Atomic, Loops, Memory, register_dtype
from staged.lower.spirv.module import Id, Module, Words, named
from staged.targets.program import ALIGNMENT, Binding

_ATOMICS = {Atomic.MAX: "AtomicSMax", Atomic.AND: "AtomicAnd", Atomic.OR: "AtomicOr"}
_NARROW_STORAGE = {1: "StorageBuffer8BitAccess", 2: "StorageBuffer16BitAccess"}


def conversion(source: DType, dtype: DType) -> str:
    if dtypes.is_float(source):
        return {"f": "FConvert", "i": "ConvertFToS", "u": "ConvertFToU"}[dtype.kind]
    if dtypes.is_float(dtype):
        return "ConvertSToF" if source.kind == "i" else "ConvertUToF"
    return "SConvert" if source.kind == "i" else "UConvert"


@dataclass(frozen=True)
class _Variable:
    """How one `Memory` is declared: as arrays whose elements have `lanes` lanes."""

    #: One for each binding that the buffer is split over, with its number of elements.
    parts: tuple[tuple[Id, int], ...]
    storage: str
    lanes: int


def _whole_lanes(access: loops.Load | loops.Store) -> int:
    """How many lanes an access can move at once: all if it is whole and aligned, or else 1."""
    value = access.result if isinstance(access, loops.Load) else access.value
    return value.lanes if access.address.aligned and access.address.active == value.lanes else 1


def _element_lanes(memory: Memory, accesses: Sequence[loops.Load | loops.Store]) -> int:
    widths = {_whole_lanes(access) for access in accesses if not access.address.pitch} or {1}
    return max(widths) if len(widths) == 1 or not memory.written else 1


class ShaderMemory:
    """A shader's buffers and scratch, and the instructions that load and store them.

    Make it at the start of the function's first block, where scratch must be declared.
    """

    def __init__(self, module: Module, function: Loops, binding_bytes: int) -> None:
        self._module, self._op = module, module.op
        self._part_bytes = binding_bytes // ALIGNMENT * ALIGNMENT
        self.bindings: list[Binding] = []
        used = loops.accesses(function.body)
        self._passes_on_buffers = loops.Barrier(True) in loops.statements(function.body)
        self._contended = {
            memory
            for memory, accesses in used.items()
            if any(isinstance(access, loops.Store) and access.atomic for access in accesses)
        }
        lanes = {m: _element_lanes(m, used.get(m, ())) for m in function.memories}
        self._variables = {
            **{m: self._buffer(m, lanes[m], at) for at, m in enumerate(function.buffers)},
            **{m: self._scratch(m, lanes[m]) for m in function.scratch},
        }

    def _buffer(self, memory: Memory, lanes: int, number: int) -> _Variable:
        module, stride = self._module, lanes * memory.dtype.itemsize
        if memory.dtype.itemsize in _NARROW_STORAGE:
            module.require(_NARROW_STORAGE[memory.dtype.itemsize])
        array = module.define("globals", "TypeRuntimeArray", module.type(memory.dtype, lanes))
        module.decorate(array, "ArrayStride", stride)
        block = module.define("globals", "TypeStruct", array)
        module.decorate(block, "Block")
        module.add("decorations", "MemberDecorate", block, 0, named("Decoration", "Offset"), 0)
        # The last vector may reach into the padding that follows every tensor.
        whole, parts = range(ceil_div(most(memory.size), lanes) * stride), []
        for start in whole[:: self._part_bytes]:
            span = whole[start : start + self._part_bytes]
            parts.append((variable := module.variable("StorageBuffer", block), len(span) // stride))
            module.decorate(variable, "DescriptorSet", 0)
            module.decorate(variable, "Binding", len(self.bindings))
            is_passed_on = memory.written and self._passes_on_buffers
            for decoration in ("Coherent", "Aliased") if is_passed_on else ("Restrict",):
                module.decorate(variable, decoration)
            if not memory.written:
                module.decorate(variable, "NonWritable")
            self.bindings.append(Binding(number, span, memory.written))
        return _Variable(tuple(parts), "StorageBuffer", lanes)

    def _scratch(self, memory: Memory, lanes: int) -> _Variable:
        module, size = self._module, ceil_div(most(memory.size), lanes)
        element, storage = module.type(memory.dtype, lanes), ("Function", "Workgroup")
        array = module.declare("TypeArray", element, module.constant(size, UINT32))
        variable = module.variable(storage[memory.is_shared], array)
        return _Variable(((variable, size),), storage[memory.is_shared], lanes)

    def _pointers(
        self, address: Address, offset: Id, lane: int, lanes: int
    ) -> Iterator[tuple[Id | None, Id]]:
        """For each part, whether `lanes` elements are in it, and a pointer that is always valid."""
        module, op, variable = self._module, self._op, self._variables[address.memory]
        zero, step = module.constant(0, INT32), address.displacement + lane
        position = module.with_number("IAdd", INT32, offset, step) if step else offset
        component = []
        if variable.lanes > lanes:
            component = [module.with_number("BitwiseAnd", INT32, position, variable.lanes - 1)]
        if variable.lanes > 1:
            shift = variable.lanes // 2
            position = module.with_number("ShiftRightArithmetic", INT32, position, shift)
        pointer = module.pointer(variable.storage, module.type(address.memory.dtype, lanes))
        for part, size in variable.parts:
            at, inside = position, None
            if variable.parts[1:]:
                inside = op("ULessThan", module.type(BOOL), at, module.constant(size, INT32))
                at = op("Select", module.type(INT32), inside, at, zero)
                position = module.with_number("ISub", INT32, position, size)
            member = [zero] if variable.storage == "StorageBuffer" else []
            yield inside, op("AccessChain", pointer, part, *member, at, *component)

    def _converted(self, value: Id, source: DType, dtype: DType, lanes: int) -> Id:
        if source == dtype:
            return value
        return self._op(conversion(source, dtype), self._module.type(dtype, lanes), value)

    def _relaxed(self) -> tuple[Id, Id]:
        scope = "QueueFamily" if self._module.has_vulkan_memory_model else "Device"
        return self._module.enumerant("Scope", scope), self._module.constant(0, UINT32)

    def _visibility(self, memory: Memory, made: str) -> list[Words | Id]:
        """In Vulkan's memory model, a barrier orders only the accesses that ask for it."""
        if not (memory.is_shared and self._module.has_vulkan_memory_model):
            return []
        flags = named("MemoryAccess", f"MakePointer{made}", "NonPrivatePointer")
        return [flags, self._module.enumerant("Scope", "Workgroup")]

    def _widened(self, memory: Memory, pointer: Id, lanes: int) -> Id:
        type = self._module.type(memory.dtype, lanes)
        if memory in self._contended:
            return self._op("AtomicLoad", type, pointer, *self._relaxed())
        loaded = self._op("Load", type, pointer, *self._visibility(memory, "Visible"))
        return self._converted(loaded, memory.dtype, register_dtype(memory.dtype), lanes)

    def _width(self, access: loops.Load | loops.Store) -> int:
        lanes = self._variables[access.address.memory].lanes
        return lanes if _whole_lanes(access) == lanes else 1

    def _matrix_operands(self, address: Address, offset: Id) -> list[Id]:
        lanes, module = self._variables[address.memory].lanes, self._module
        ((_, pointer),) = self._pointers(address, offset, 0, lanes)
        layout = module.enumerant("CooperativeMatrixLayout", "RowMajorKHR")
        return [pointer, layout, module.constant(address.pitch // lanes, UINT32)]

    def load(self, load: loops.Load, offset: Id) -> Id:
        module, op, address, result = self._module, self._op, load.address, load.result
        memory, width, elements = address.memory, self._width(load), []
        if result.matrix:
            operands = *self._matrix_operands(address, offset), *self._visibility(memory, "Visible")
            return op("CooperativeMatrixLoadKHR", module.type_of(result), *operands)
        for lane in range(0, address.active, width):
            (_, first), *others = self._pointers(address, offset, lane, width)
            value = self._widened(memory, first, width)
            for inside, pointer in others:
                assert inside is not None
                inside = module.splat(inside, module.type(BOOL, width), width)
                other = self._widened(memory, pointer, width)
                value = op("Select", module.type(result.dtype, width), inside, other, value)
            elements.append(value)
        elements += [module.constant(0, result.dtype)] * (result.lanes - address.active)
        if len(elements) == 1:
            return elements[0]
        return op("CompositeConstruct", module.type_of(result), *elements)

    def store(self, store: loops.Store, offset: Id, value: Id) -> None:
        module, address, dtype = self._module, store.address, store.value.dtype
        memory, width = address.memory, self._width(store)
        visibility = self._visibility(memory, "Available")
        if store.value.matrix:
            pointer, *layout = self._matrix_operands(address, offset)
            module.add("code", "CooperativeMatrixStoreKHR", pointer, value, *layout, *visibility)
            return
        for lane in range(0, address.active, width):
            part = value
            if width < store.value.lanes:
                part = self._op("CompositeExtract", module.type(dtype), value, lane)
            part = self._converted(part, dtype, memory.dtype, width)
            for inside, pointer in list(self._pointers(address, offset, lane, width)):
                with nullcontext() if inside is None else module.when(inside):
                    if store.atomic in _ATOMICS:
                        name = _ATOMICS[store.atomic]
                        self._op(name, module.type(dtype), pointer, *self._relaxed(), part)
                    elif memory in self._contended:
                        module.add("code", "AtomicStore", pointer, *self._relaxed(), part)
                    else:
                        module.add("code", "Store", pointer, part, *visibility)
