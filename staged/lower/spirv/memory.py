"""Declares a shader's buffers and scratch, and reads and writes them.

A buffer has one element type: a vector of four where every access is one, and aligned, and
otherwise a scalar. So no buffer is ever viewed as two types, or has a stride of three halves.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from staged.ir import dtypes
from staged.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT32, DType
from staged.lower import loops
from staged.lower.loops import Address, Loops, Memory, register_dtype
from staged.lower.spirv.module import Id, Module, named

_VECTOR = 4


def conversion(source: DType, dtype: DType) -> str:
    if dtypes.is_float(source):
        return {"f": "FConvert", "i": "ConvertFToS", "u": "ConvertFToU"}[dtype.kind]
    if dtypes.is_float(dtype):
        return "ConvertSToF" if source.kind == "i" else "ConvertUToF"
    return "SConvert" if source.kind == "i" else "UConvert"


@dataclass(frozen=True)
class _Variable:
    id: Id
    storage: str
    lanes: int
    element: Id
    #: Four halves as two words: faster on lavapipe, and it needs no 16-bit storage.
    packs_halves: bool


class ShaderMemory:
    """Make this at the start of the function's first block, where scratch must be declared."""

    def __init__(self, module: Module, function: Loops, op: Callable[..., Id], glsl: Id) -> None:
        self._module, self._op, self._glsl = module, op, glsl
        lanes = dict.fromkeys(function.buffers + function.scratch, _VECTOR)
        for statement in loops.statements(function.body):
            if isinstance(statement, loops.Load | loops.Store):
                address = statement.address
                if address.active != _VECTOR or not address.aligned:
                    lanes[address.memory] = 1
        self._variables = {
            **{m: self._buffer(m, lanes[m], at) for at, m in enumerate(function.buffers)},
            **{m: self._scratch(m, lanes[m]) for m in function.scratch},
        }

    def _buffer(self, memory: Memory, lanes: int, binding: int) -> _Variable:
        module = self._module
        packs_halves = memory.dtype == FLOAT16 and lanes == _VECTOR
        element = module.type(UINT32, 2) if packs_halves else module.type(memory.dtype, lanes)
        array = module.define("globals", "TypeRuntimeArray", element)
        module.decorate(array, "ArrayStride", lanes * memory.dtype.itemsize)
        block = module.define("globals", "TypeStruct", array)
        module.decorate(block, "Block")
        module.add("decorations", "MemberDecorate", block, 0, named("Decoration", "Offset"), 0)
        storage = named("StorageClass", "StorageBuffer")
        variable = module.define(
            "globals", "Variable", storage, type=module.pointer("StorageBuffer", block)
        )
        module.decorate(variable, "DescriptorSet", 0)
        module.decorate(variable, "Binding", binding)
        module.decorate(variable, "Restrict")
        if not memory.written:
            module.decorate(variable, "NonWritable")
        return _Variable(variable, "StorageBuffer", lanes, element, packs_halves)

    def _scratch(self, memory: Memory, lanes: int) -> _Variable:
        module = self._module
        element = module.type(memory.dtype, lanes)
        array = module.declare(
            "TypeArray", element, module.constant(-(-memory.size // lanes), UINT32)
        )
        variable = self._op(
            "Variable", module.pointer("Function", array), named("StorageClass", "Function")
        )
        return _Variable(variable, "Function", lanes, element, packs_halves=False)

    def _pointer(self, address: Address, offset: Id, lane: int = 0) -> Id:
        module, variable = self._module, self._variables[address.memory]
        index, step = module.type(INT32), address.displacement + lane
        if variable.lanes == _VECTOR:
            offset = self._op("ShiftRightArithmetic", index, offset, module.constant(2, INT32))
            step //= _VECTOR
        if step:
            offset = self._op("IAdd", index, offset, module.constant(step, INT32))
        path = (
            [module.constant(0, INT32), offset] if variable.storage == "StorageBuffer" else [offset]
        )
        return self._op(
            "AccessChain", module.pointer(variable.storage, variable.element), variable.id, *path
        )

    def _converted(self, value: Id, source: DType, dtype: DType, lanes: int) -> Id:
        if source == dtype:
            return value
        return self._op(conversion(source, dtype), self._module.type(dtype, lanes), value)

    def load(self, address: Address, offset: Id, lanes: int) -> Id:
        module, op, variable = self._module, self._op, self._variables[address.memory]
        dtype, register = address.memory.dtype, register_dtype(address.memory.dtype)
        count = address.active // variable.lanes
        parts = [
            op("Load", variable.element, self._pointer(address, offset, at)) for at in range(count)
        ]
        if variable.packs_halves:
            words = [op("CompositeExtract", module.type(UINT32), parts[0], at) for at in range(2)]
            unpack = named("GLSL", "UnpackHalf2x16")
            parts = [
                op("ExtInst", module.type(FLOAT32, 2), self._glsl, unpack, word) for word in words
            ]
        else:
            parts = [self._converted(part, dtype, register, variable.lanes) for part in parts]
        parts += [module.constant(0, register)] * (lanes - address.active)
        return (
            op("CompositeConstruct", module.type(register, lanes), *parts)
            if parts[1:]
            else parts[0]
        )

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
            module.add("code", "Store", self._pointer(address, offset, at), part)
