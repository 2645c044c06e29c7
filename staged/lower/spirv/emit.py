"""Writes loop IR as a compute shader."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT32, DType
from staged.ir.index import ceil_div
from staged.lower import loops
from staged.lower.loops import Loops, Value
from staged.lower.spirv.memory import ShaderMemory, conversion
from staged.lower.spirv.module import Id, Module, named, string
from staged.program import Shader
from staged.vulkan_profile import VulkanProfile

#: For independent tasks. It is a multiple of every subgroup but Adreno's widest.
_WORKGROUP = 64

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
    "zero_matrix": "CompositeConstruct",
    "matrix_mul_add": "CooperativeMatrixMulAddKHR",
}
_EXTENDED = {
    "sqrt": "Sqrt",
    "fma": "Fma",
    "pack_halves": "PackHalf2x16",
    "unpack_halves": "UnpackHalf2x16",
}
_ACROSS_SUBGROUP = {
    "add": ("FAdd", "IAdd", "IAdd"),
    "mul": ("FMul", "IMul", "IMul"),
    "max": ("", "SMax", "UMax"),
}
_BUILT_IN = {
    "member": "LocalInvocationIndex",
    "subgroup": "SubgroupId",
    "subgroups": "NumSubgroups",
}


def _folded(count: int, most: int) -> tuple[int, int, int]:
    """A grid of at least `count` workgroups. Only its last axis can exceed `most`."""
    layers = ceil_div(count, most**2)
    rows = ceil_div(count, most * layers)
    return ceil_div(count, rows * layers), rows, layers


class ShaderWriter:
    def __init__(self, function: Loops, profile: VulkanProfile) -> None:
        ops = [s for s in loops.statements(function.body) if isinstance(s, loops.Op)]
        self._has_matrices = any(op.result.matrix for op in ops)
        self.module = module = Module(has_vulkan_memory_model=self._has_matrices)
        self._op, self._type = module.op, module.type_of
        self._ids: dict[Value, Id] = {}
        self._inputs: dict[str, Id] = {}
        self._size = function.workgroup or min(_WORKGROUP, profile.workgroup_size)
        count = function.tasks if function.workgroup else ceil_div(function.tasks, self._size)
        self.groups = _folded(count, profile.workgroup_count)

        self._glsl = module.define("header", "ExtInstImport", string("GLSL.std.450"))
        void = module.declare("TypeVoid")
        signature = module.declare("TypeFunction", void)
        main = self._op("Function", void, named("FunctionControl", "None"), signature)
        module.start_block(module.new_id())
        self._memory = ShaderMemory(module, function, profile.binding_bytes)
        self.bindings = tuple(self._memory.bindings)
        layers = self._built_in("NumWorkgroups", 2)
        self._unknown_zero = self._unsigned("ISub", layers, self.groups[2])
        exists = self._find_task(function)
        with nullcontext() if exists is None else module.when(exists):
            self._body(function.body)
        module.add("code", "Return")
        module.add("code", "FunctionEnd")
        self._declare_entry(main, profile)

    def shader(self) -> Shader:
        return Shader(self.module.binary(), self.groups, self.bindings, self._has_matrices)

    def _declare_entry(self, main: Id, profile: VulkanProfile) -> None:
        module = self.module
        for capability in ("VulkanMemoryModel", "CooperativeMatrixKHR", "Float16"):
            if self._has_matrices:
                module.require(capability)
        model = named("MemoryModel", "Vulkan" if self._has_matrices else "GLSL450")
        module.add("header", "MemoryModel", named("AddressingModel", "Logical"), model)
        stage = named("ExecutionModel", "GLCompute")
        module.add("header", "EntryPoint", stage, main, string("main"), *self._inputs.values())
        size = named("ExecutionMode", "LocalSize"), self._size, 1, 1
        module.add("header", "ExecutionMode", main, *size)
        doubles = profile.float64_controls and "Float64" in module.capabilities
        for bits in ([32, 64] if doubles else [32]) if profile.float_controls else []:
            module.require("SignedZeroInfNanPreserve")
            mode = named("ExecutionMode", "SignedZeroInfNanPreserve")
            module.add("header", "ExecutionMode", main, mode, bits)

    def _find_task(self, function: Loops) -> Id | None:
        """Returns whether there is one, unless the grid has none to spare."""
        module, unsigned = self.module, self.module.type(UINT32)
        task, count = self._built_in("WorkgroupId", 0), self.groups[0]
        for axis in (1, 2):
            if self.groups[axis] > 1:
                before = self._unsigned("IMul", self._built_in("WorkgroupId", axis), count)
                task, count = self._op("IAdd", unsigned, before, task), count * self.groups[axis]
        if not function.workgroup:
            first, count = self._unsigned("IMul", task, self._size), count * self._size
            task = self._op("IAdd", unsigned, first, self._built_in("LocalInvocationIndex"))
        self._ids[function.task] = self._op("Bitcast", module.type(INT32), task)
        if count == function.tasks:
            return None
        tasks = module.constant(function.tasks, UINT32)
        return self._op("ULessThan", module.type(BOOL), task, tasks)

    def _unsigned(self, name: str, value: Id, number: int) -> Id:
        return self._op(name, self.module.type(UINT32), value, self.module.constant(number, UINT32))

    def _built_in(self, name: str, axis: int | None = None) -> Id:
        module, type = self.module, self.module.type(UINT32, 1 if axis is None else 3)
        if name not in self._inputs:
            self._inputs[name] = module.variable("Input", type)
            module.decorate(self._inputs[name], "BuiltIn", named("BuiltIn", name))
        value = self._op("Load", type, self._inputs[name])
        if axis is None:
            return value
        return self._op("CompositeExtract", module.type(UINT32), value, axis)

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
                    self._ids[result] = self._memory.load(statement, self._id(address.offset))
                case loops.Store(address, value):
                    self._memory.store(statement, self._id(address.offset), self._id(value))
                case loops.Barrier():
                    scope = self.module.enumerant("Scope", "Workgroup")
                    order = "MemorySemantics", "AcquireRelease", "WorkgroupMemory"
                    self.module.add(
                        "code", "ControlBarrier", scope, scope, self.module.enumerant(*order)
                    )
                case loops.For():
                    self._for(statement)
                case loops.If(condition, nested):
                    with self.module.when(self._id(condition)):
                        self._body(nested)

    def _for(self, loop: loops.For) -> None:
        module, before = self.module, self.module.block
        header, body, latch, after = (module.new_id() for _ in range(4))
        module.branch_and_start(header, header)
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
        module.start_block(body)
        self._body(loop.body)
        module.branch_and_start(latch, latch)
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
        module.branch_and_start(header, after)

    def _instruction(self, op: loops.Op) -> Id:
        if op.name in (*_BUILT_IN, "leads", "across_subgroup"):
            return self._among_invocations(op)
        type, dtype, args = self._type(op.result), op.args[0].dtype, list(map(self._id, op.args))
        if op.name in _BINARY:
            exact = dtypes.is_float(dtype) and op.result.dtype == dtype
            if exact:
                args = list(map(self._hiding_zero, op.args))
                if op.name in ("sub", "div") and op.args[0] is op.args[1]:
                    # Without float controls, a driver that sees this folds `inf - inf` to 0.
                    args[1] = self._op("FAdd", type, args[1], self._hidden_zero(op.result, True))
            result = self._op(_BINARY[op.name]["fiub".index(dtype.kind)], type, *args)
            if exact:
                self.module.decorate(result, "NoContraction")
            return result
        if op.name in _DIRECT:
            return self._op(_DIRECT[op.name], type, *args)
        if op.name in _EXTENDED:
            result = self._op("ExtInst", type, self._glsl, named("GLSL", _EXTENDED[op.name]), *args)
            if op.name == "fma" and any(arg.constant is not None for arg in op.args):
                # Or a driver may regroup a series. A product's sums may be in any order.
                self.module.decorate(result, "NoContraction")
            return result
        match op.name:
            case "convert":
                return self._convert(args[0], dtype, op.result.dtype, op.result.lanes)
            case "splat":
                return self._op("CompositeConstruct", type, *args * op.result.lanes)
            case "lane":
                return self._op("CompositeExtract", type, *args, op.detail)
        assert op.name == "shuffle", op.name
        return self._op("VectorShuffle", type, args[0], args[-1], *op.detail)

    def _among_invocations(self, op: loops.Op) -> Id:
        module, type = self.module, self._type(op.result)
        if op.name != "member":
            module.require("GroupNonUniform")
        if op.name in _BUILT_IN:
            return self._op("Bitcast", type, self._built_in(_BUILT_IN[op.name]))
        scope = module.enumerant("Scope", "Subgroup")
        if op.name == "leads":
            return self._op("GroupNonUniformElect", type, scope)
        module.require("GroupNonUniformArithmetic")
        name = "GroupNonUniform" + _ACROSS_SUBGROUP[op.detail]["fiu".index(op.result.dtype.kind)]
        return self._op(name, type, scope, named("GroupOperation", "Reduce"), self._id(op.args[0]))

    def _convert(self, value: Id, source: DType, dtype: DType, lanes: int) -> Id:
        name, type = conversion(source, dtype), self.module.type(dtype, lanes)
        if name == "UConvert" and dtype.kind == "i":  # Its result must be unsigned.
            unsigned = self.module.type(np.dtype(f"u{dtype.itemsize}"), lanes)
            return self._op("Bitcast", type, self._op(name, unsigned, value))
        result = self._op(name, type, value)
        if name not in ("SConvert", "UConvert"):  # Or a driver may delete a round trip.
            self.module.decorate(result, "NoContraction")
        elif name == "SConvert" and dtype.itemsize == 8:
            # Mesa 22.3 compares it with a constant wrongly if it can see that it was narrower.
            zero = self._convert(self._unknown_zero, UINT32, dtype, 1)
            return self._op("BitwiseXor", type, result, self._in_each_lane(zero, type, lanes))
        return result

    def _in_each_lane(self, scalar: Id, type: Id, lanes: int) -> Id:
        return self._op("CompositeConstruct", type, *[scalar] * lanes) if lanes > 1 else scalar

    def _hiding_zero(self, value: Value) -> Id:
        """Drivers fold `NaN * 0` to 0 whatever they are told, unless they cannot see the 0."""
        if value.constant is None or value.constant != 0:
            return self._id(value)
        return self._hidden_zero(value, bool(np.signbit(value.constant)))

    def _hidden_zero(self, value: Value, is_negative: bool) -> Id:
        """Of the type of `value`."""
        word = self._unknown_zero
        if is_negative:
            word = self._op(
                "BitwiseOr", self.module.type(UINT32), word, self.module.constant(1 << 31, UINT32)
            )
        zero = self._op("Bitcast", self.module.type(FLOAT32), word)
        if value.dtype == FLOAT64:
            zero = self._convert(zero, FLOAT32, FLOAT64, 1)
        return self._in_each_lane(zero, self._type(value), value.lanes)
