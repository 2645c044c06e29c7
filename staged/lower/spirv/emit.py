"""Writes loop IR as a compute shader, with one invocation for each task."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT32, DType
from staged.ir.index import ceil_div
from staged.lower import loops
from staged.lower.loops import Loops, Value
from staged.lower.spirv.memory import ShaderMemory, conversion
from staged.lower.spirv.module import Id, Module, Words, named, string
from staged.target import VulkanProfile

# Both are within what every device guarantees.
_WORKGROUP = 64
_MOST_GROUPS = 65535

#: For floats, signed integers, unsigned integers and booleans.
_BINARY = {
    "add": ("FAdd", "IAdd", "IAdd"),
    "sub": ("FSub", "ISub", "ISub"),
    "mul": ("FMul", "IMul", "IMul"),
    "div": ("FDiv", "SDiv", "UDiv"),
    "and": ("", "BitwiseAnd", "BitwiseAnd", "LogicalAnd"),
    "or": ("", "BitwiseOr", "BitwiseOr", "LogicalOr"),
    "xor": ("", "BitwiseXor", "BitwiseXor", "LogicalNotEqual"),
    "shl": ("", "ShiftLeftLogical", "ShiftLeftLogical"),
    "shr": ("", "ShiftRightArithmetic", "ShiftRightLogical"),
    "eq": ("FOrdEqual", "IEqual", "IEqual"),
    "ne": ("FUnordNotEqual", "INotEqual", "INotEqual"),
    "lt": ("FOrdLessThan", "SLessThan", "ULessThan"),
    "le": ("FOrdLessThanEqual", "SLessThanEqual", "ULessThanEqual"),
}
_DIRECT = {
    "any": "Any",
    "neg": "FNegate",
    "select": "Select",
    "bitcast": "Bitcast",
    "vector": "CompositeConstruct",
}
_EXTENDED = {"sqrt": "Sqrt", "fma": "Fma"}


def group_counts(tasks: int) -> tuple[int, int, int]:
    groups = ceil_div(tasks, _WORKGROUP)
    rows = ceil_div(groups, _MOST_GROUPS)
    return ceil_div(groups, rows), rows, 1


def emit_shader(function: Loops, profile: VulkanProfile) -> Module:
    return _ShaderWriter(function, profile).module


class _ShaderWriter:
    def __init__(self, function: Loops, profile: VulkanProfile) -> None:
        self.module = module = Module()
        self._ids: dict[Value, Id] = {}
        self._glsl = module.define("header", "ExtInstImport", string("GLSL.std.450"))
        module.add(
            "header",
            "MemoryModel",
            named("AddressingModel", "Logical"),
            named("MemoryModel", "GLSL450"),
        )
        void = module.declare("TypeVoid")
        main = self._op(
            "Function", void, named("FunctionControl", "None"), module.declare("TypeFunction", void)
        )
        self._start(module.new_id())
        self._memory = ShaderMemory(
            module, function, profile.binding_bytes, self._op, self._when, self._glsl
        )

        inputs = [self._built_in(name) for name in ("GlobalInvocationId", "NumWorkgroups")]
        unsigned = module.type(UINT32)
        x, y, layers = (
            self._op(
                "CompositeExtract", unsigned, self._op("Load", module.type(UINT32, 3), variable), at
            )
            for variable, at in ((inputs[0], 0), (inputs[0], 1), (inputs[1], 2))
        )
        self._unknown_zero = self._op("ISub", unsigned, layers, module.constant(1, UINT32))
        width = module.constant(group_counts(function.tasks)[0] * _WORKGROUP, UINT32)
        task = self._op("IAdd", unsigned, self._op("IMul", unsigned, y, width), x)
        self._ids[function.task] = self._op("Bitcast", module.type(INT32), task)
        exists = self._op(
            "ULessThan", module.type(BOOL), task, module.constant(function.tasks, UINT32)
        )
        with self._when(exists):
            self._body(function.body)
        module.add("code", "Return")
        module.add("code", "FunctionEnd")

        module.add(
            "header",
            "EntryPoint",
            named("ExecutionModel", "GLCompute"),
            main,
            string("main"),
            *inputs,
        )
        module.add(
            "header", "ExecutionMode", main, named("ExecutionMode", "LocalSize"), _WORKGROUP, 1, 1
        )
        for width_in_bits in (32, 64) if "shaderFloat64" in module.features else (32,):
            if (
                feature := f"shaderSignedZeroInfNanPreserveFloat{width_in_bits}"
            ) in profile.features:
                module.require("SignedZeroInfNanPreserve", feature)
                mode = named("ExecutionMode", "SignedZeroInfNanPreserve")
                module.add("header", "ExecutionMode", main, mode, width_in_bits)

    def _built_in(self, name: str) -> Id:
        module = self.module
        pointer = module.pointer("Input", module.type(UINT32, 3))
        variable = module.define(
            "globals", "Variable", named("StorageClass", "Input"), type=pointer
        )
        module.decorate(variable, "BuiltIn", named("BuiltIn", name))
        return variable

    def _op(self, name: str, type: Id, *operands: int | Words) -> Id:
        return self.module.define("code", name, *operands, type=type)

    def _start(self, label: Id) -> None:
        self.module.add("code", "Label", result=label)
        self._block = label

    def _branch_and_start(self, target: Id, label: Id) -> None:
        self.module.add("code", "Branch", target)
        self._start(label)

    def _type(self, value: Value) -> Id:
        return self.module.type(value.dtype, value.lanes)

    def _id(self, value: Value) -> Id:
        if value.constant is None:
            return self._ids[value]
        return self.module.constant(value.constant, value.dtype, value.lanes)

    def _body(self, body: Sequence[loops.Statement]) -> None:
        for statement in body:
            match statement:
                case loops.Op(result, name) if name != "const":
                    self._ids[result] = self._instruction(statement)
                case loops.Load(result, address):
                    self._ids[result] = self._memory.load(
                        address, self._id(address.offset), result.lanes
                    )
                case loops.Store(address, value, atomic) if atomic:
                    self._memory.atomic(atomic, address, self._id(address.offset), self._id(value))
                case loops.Store(address, value):
                    self._memory.store(
                        address, self._id(address.offset), self._id(value), value.lanes
                    )
                case loops.For():
                    self._for(statement)
                case loops.If(condition, nested):
                    with self._when(self._id(condition)):
                        self._body(nested)

    @contextmanager
    def _when(self, condition: Id) -> Iterator[None]:
        module = self.module
        taken, after = module.new_id(), module.new_id()
        module.add("code", "SelectionMerge", after, named("SelectionControl", "None"))
        module.add("code", "BranchConditional", condition, taken, after)
        self._start(taken)
        yield
        self._branch_and_start(after, after)

    def _for(self, loop: loops.For) -> None:
        module, before = self.module, self._block
        header, body, latch, after = (module.new_id() for _ in range(4))
        self._branch_and_start(header, header)
        # The updated values are not numbered yet, so the latch copies each to an id reserved here.
        changing = [loop.counter, *loop.carried]
        firsts = [module.constant(0, INT32), *map(self._id, loop.initial)]
        nexts = [module.new_id() for _ in changing]
        for value, first, later in zip(changing, firsts, nexts, strict=True):
            self._ids[value] = self._op("Phi", self._type(value), first, before, later, latch)
        counter = self._id(loop.counter)
        more = self._op("SLessThan", module.type(BOOL), counter, self._id(loop.stop))
        module.add("code", "LoopMerge", after, latch, named("LoopControl", "None"))
        module.add("code", "BranchConditional", more, body, after)
        self._start(body)
        self._body(loop.body)
        self._branch_and_start(latch, latch)
        module.add(
            "code",
            "IAdd",
            counter,
            module.constant(1, INT32),
            type=module.type(INT32),
            result=nexts[0],
        )
        for value, later in zip(loop.updated, nexts[1:], strict=True):
            module.add("code", "CopyObject", self._id(value), type=self._type(value), result=later)
        self._branch_and_start(header, after)

    def _instruction(self, op: loops.Op) -> Id:
        type, dtype, args = self._type(op.result), op.args[0].dtype, list(map(self._id, op.args))
        if op.name in _BINARY:
            exact = dtypes.is_float(dtype) and op.result.dtype == dtype
            if exact:
                args = list(map(self._hiding_zero, op.args))
            result = self._op(_BINARY[op.name]["fiub".index(dtype.kind)], type, *args)
            if exact:
                self.module.decorate(result, "NoContraction")
            return result
        if op.name in _DIRECT:
            return self._op(_DIRECT[op.name], type, *args)
        if op.name in _EXTENDED:
            return self._op("ExtInst", type, self._glsl, named("GLSL", _EXTENDED[op.name]), *args)
        match op.name:
            case "convert":
                return self._convert(args[0], dtype, op.result.dtype, op.result.lanes)
            case "splat":
                return self._op("CompositeConstruct", type, *args * op.result.lanes)
            case "lane":
                return self._op("CompositeExtract", type, *args, op.detail)
        assert op.name == "shuffle", op.name
        return self._op("VectorShuffle", type, args[0], args[-1], *op.detail)

    def _convert(self, value: Id, source: DType, dtype: DType, lanes: int) -> Id:
        name, type = conversion(source, dtype), self.module.type(dtype, lanes)
        if name == "UConvert" and dtype.kind == "i":  # Its result must be unsigned.
            unsigned = self.module.type(np.dtype(f"u{dtype.itemsize}"), lanes)
            return self._op("Bitcast", type, self._op(name, unsigned, value))
        result = self._op(name, type, value)
        if name not in ("SConvert", "UConvert"):  # Or a driver may delete a round trip.
            self.module.decorate(result, "NoContraction")
        return result

    def _hiding_zero(self, value: Value) -> Id:
        """Drivers fold `NaN * 0` to 0 whatever they are told, unless they cannot see the 0."""
        if value.constant is None or value.constant != 0:
            return self._id(value)
        word = self._unknown_zero
        if np.signbit(value.constant):
            word = self._op(
                "BitwiseOr", self.module.type(UINT32), word, self.module.constant(1 << 31, UINT32)
            )
        zero = self._op("Bitcast", self.module.type(FLOAT32), word)
        if value.dtype == FLOAT64:
            zero = self._convert(zero, FLOAT32, FLOAT64, 1)
        return (
            self._op("CompositeConstruct", self._type(value), *[zero] * value.lanes)
            if value.lanes > 1
            else zero
        )
