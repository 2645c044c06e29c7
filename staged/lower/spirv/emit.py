"""Writes loop IR as a compute shader."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, UINT32, DType
from staged.ir.sizes import ceil_div, maximum, minimum, varies
from staged.lower import loops
from staged.lower.loops import Loops, Opcode, Register
from staged.lower.spirv.memory import ShaderMemory, conversion
from staged.lower.spirv.module import Id, Module, named, string
from staged.targets.gpu_profile import GpuProfile, Style
from staged.targets.program import Shader

#: The workgroup size for independent tasks: a multiple of every subgroup but Adreno's widest.
_WORKGROUP = 64
_BARRIER_ORDER = "AcquireRelease", "WorkgroupMemory"

#: Each op's instruction for floats, signed integers, unsigned integers and booleans.
_BINARY = {
    Opcode.ADD: ("FAdd", "IAdd", "IAdd"),
    Opcode.SUB: ("FSub", "ISub", "ISub"),
    Opcode.MUL: ("FMul", "IMul", "IMul"),
    Opcode.DIV: ("FDiv", "SDiv", "UDiv"),
    Opcode.AND: ("", "BitwiseAnd", "BitwiseAnd", "LogicalAnd"),
    Opcode.OR: ("", "BitwiseOr", "BitwiseOr", "LogicalOr"),
    Opcode.XOR: ("", "BitwiseXor", "BitwiseXor", "LogicalNotEqual"),
    Opcode.SHL: ("", "ShiftLeftLogical", "ShiftLeftLogical"),
    Opcode.SHR: ("", "ShiftRightArithmetic", "ShiftRightLogical"),
    Opcode.EQ: ("FOrdEqual", "IEqual", "IEqual"),
    Opcode.NE: ("FUnordNotEqual", "INotEqual", "INotEqual"),
    Opcode.LT: ("FOrdLessThan", "SLessThan", "ULessThan"),
    Opcode.LE: ("FOrdLessThanEqual", "SLessThanEqual", "ULessThanEqual"),
}
_DIRECT = {
    Opcode.ANY: "Any",
    Opcode.NEG: "FNegate",
    Opcode.SELECT: "Select",
    Opcode.BITCAST: "Bitcast",
    Opcode.VECTOR: "CompositeConstruct",
    Opcode.ZERO_MATRIX: "CompositeConstruct",
    Opcode.MATRIX_MUL_ADD: "CooperativeMatrixMulAddKHR",
}
_EXTENDED = {
    Opcode.SQRT: "Sqrt",
    Opcode.FMA: "Fma",
    Opcode.PACK_HALVES: "PackHalf2x16",
    Opcode.UNPACK_HALVES: "UnpackHalf2x16",
}
_ON_HALVES = Opcode.PACK_HALVES, Opcode.UNPACK_HALVES, Opcode.ROUND_HALF
_ACROSS_SUBGROUP = {
    "add": ("FAdd", "IAdd", "IAdd"),
    "mul": ("FMul", "IMul", "IMul"),
    "max": ("", "SMax", "UMax"),
}
_BUILT_IN = {
    Opcode.MEMBER: "LocalInvocationIndex",
    Opcode.SUBGROUP: "SubgroupId",
    Opcode.SUBGROUPS: "NumSubgroups",
    Opcode.RANK: "SubgroupLocalInvocationId",
}


def _folded(count: int, most: int) -> tuple[int, int, int]:
    """A grid of at least `count` workgroups. Only its last axis can exceed `most`."""
    layers = maximum(ceil_div(count, most**2), 1)
    rows = maximum(minimum(ceil_div(count, most * layers), most), 1)
    return minimum(ceil_div(count, rows * layers), most), rows, layers


class ShaderWriter:
    """Writes one function as a SPIR-V `module`, and works out its workgroups and bindings."""

    def __init__(self, function: Loops, profile: GpuProfile) -> None:
        ops = [s for s in loops.statements(function.body) if isinstance(s, loops.Op)]
        self._has_matrices = any(op.result.matrix for op in ops)
        self._full_subgroups = self._has_matrices or any(op.code is Opcode.RANK for op in ops)
        self._subgroup_size = profile.matrix_subgroup_size if self._has_matrices else None
        self._has_halves = any(op.code in _ON_HALVES for op in ops)
        self._has_halves |= any(memory.dtype == FLOAT16 for memory in function.buffers)
        self.module = module = Module(has_vulkan_memory_model=self._has_matrices)
        self._op, self._type = module.op, module.type_of
        self._is_software = profile.style is Style.SOFTWARE
        self._ids: dict[Register, Id] = {}
        self._inputs: dict[str, Id] = {}
        #: What loops carry, and the multiply-adds onto that.
        self._sums: set[Register] = set()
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
        passed = [size for size in (function.tasks, *function.sizes) if varies(size)]
        self._sizes = (*self.groups, *dict.fromkeys(passed)) if passed else ()
        self._uniform = self._declare_sizes() if passed else None
        layers = self._built_in("NumWorkgroups", 2)
        self._unknown_zero = self._op(
            "ISub", module.type(UINT32), layers, self._count(self.groups[2])
        )
        exists = self._find_task(function)
        with nullcontext() if exists is None else module.when(exists):
            self._body(function.body)
        module.add("code", "Return")
        module.add("code", "FunctionEnd")
        self._declare_entry(main, profile)

    def shader(self) -> Shader:
        return Shader(
            self.module.binary(),
            self.groups,
            self.bindings,
            self._full_subgroups,
            self._sizes,
            self._subgroup_size,
        )

    def _declare_sizes(self) -> Id:
        """A uniform buffer, since that does not count against the few storage buffers."""
        module = self.module
        block = module.define("globals", "TypeStruct", *[module.type(INT32)] * len(self._sizes))
        module.decorate(block, "Block")
        for at in range(len(self._sizes)):
            offset = named("Decoration", "Offset"), at * INT32.itemsize
            module.add("decorations", "MemberDecorate", block, at, *offset)
        variable = module.variable("Uniform", block)
        module.decorate(variable, "DescriptorSet", 0)
        module.decorate(variable, "Binding", len(self.bindings))
        return variable

    def _passed(self, size: int) -> Id:
        module, type = self.module, self.module.type(INT32)
        assert self._uniform is not None
        member = module.constant(self._sizes.index(size), INT32)
        pointer = self._op("AccessChain", module.pointer("Uniform", type), self._uniform, member)
        return self._op("Load", type, pointer)

    def _count(self, size: int) -> Id:
        """A size as a uint32."""
        if varies(size):
            return self._op("Bitcast", self.module.type(UINT32), self._passed(size))
        return self.module.constant(size, UINT32)

    def _declare_entry(self, main: Id, profile: GpuProfile) -> None:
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
        halves = self._has_halves and profile.float16_controls
        is_used = {16: halves, 32: True, 64: "Float64" in module.capabilities}
        for mode, bits in profile.float_modes if profile.float_controls else ():
            if is_used[bits] and (halves or mode == "SignedZeroInfNanPreserve"):
                module.require(mode)
                module.add("header", "ExecutionMode", main, named("ExecutionMode", mode), bits)

    def _find_task(self, function: Loops) -> Id | None:
        """Computes this invocation's task. Returns whether it has one, or None if all do."""
        module, unsigned = self.module, self.module.type(UINT32)
        task, count = self._built_in("WorkgroupId", 0), self.groups[0]
        for axis in (1, 2):
            if self.groups[axis] != 1:
                before = self._built_in("WorkgroupId", axis)
                for size in self.groups[:axis] if varies(count) else [count]:
                    before = self._op("IMul", unsigned, before, self._count(size))
                task, count = self._op("IAdd", unsigned, before, task), count * self.groups[axis]
        if not function.workgroup:
            first, count = module.with_number("IMul", UINT32, task, self._size), count * self._size
            task = self._op("IAdd", unsigned, first, self._built_in("LocalInvocationIndex"))
        self._ids[function.task] = self._op("Bitcast", module.type(INT32), task)
        if count == function.tasks:
            return None
        return self._op("ULessThan", module.type(BOOL), task, self._count(function.tasks))

    def _built_in(self, name: str, axis: int | None = None) -> Id:
        module, type = self.module, self.module.type(UINT32, 1 if axis is None else 3)
        if name not in self._inputs:
            self._inputs[name] = module.variable("Input", type)
            module.decorate(self._inputs[name], "BuiltIn", named("BuiltIn", name))
        value = self._op("Load", type, self._inputs[name])
        if axis is None:
            return value
        return self._op("CompositeExtract", module.type(UINT32), value, axis)

    def _id(self, value: Register) -> Id:
        if value.constant is None:
            return self._ids[value]
        return self.module.constant(value.constant, value.dtype, value.lanes)

    def _body(self, body: Sequence[loops.Statement], after: Id | None = None) -> None:
        """`after` is the label that follows the loop, if this is a loop's body."""
        for statement in body:
            match statement:
                case loops.Op(result):
                    self._ids[result] = self._instruction(statement)
                case loops.Load(result, address) if address.active <= result.lanes:
                    self._ids[result] = self._memory.load(statement, self._id(address.offset))
                case loops.Store(address, value):
                    self._memory.store(statement, self._id(address.offset), self._id(value))
                case loops.Barrier(covers_buffers):
                    scope = self.module.enumerant("Scope", "Workgroup")
                    order = self.module.enumerant(
                        "MemorySemantics", *_BARRIER_ORDER, *["UniformMemory"] * covers_buffers
                    )
                    self.module.add("code", "ControlBarrier", scope, scope, order)
                case loops.Leave(condition) if after is not None:
                    onwards = self.module.new_id()
                    self.module.add(
                        "code", "BranchConditional", self._id(condition), after, onwards
                    )
                    self.module.start_block(onwards)
                case loops.For():
                    self._for(statement)
                case loops.If(condition, nested):
                    with self.module.when(self._id(condition)):
                        self._body(nested)
                case _:
                    raise loops.not_implemented(statement, "for SPIR-V")

    def _for(self, loop: loops.For) -> None:
        module, before = self.module, self.module.block
        header, body, latch, after = (module.new_id() for _ in range(4))
        module.branch_and_start(header, header)
        # The updated values are not numbered yet, so the latch copies each to an id reserved here.
        changing = [loop.counter, *loop.carried]
        self._sums.update(loop.carried)
        firsts = [module.constant(0, INT32), *map(self._id, loop.initial)]
        nexts = [module.new_id() for _ in changing]
        for value, first, later in zip(changing, firsts, nexts, strict=True):
            self._ids[value] = self._op("Phi", self._type(value), first, before, later, latch)
        counter = self._id(loop.counter)
        more = self._op("SLessThan", module.type(BOOL), counter, self._id(loop.stop))
        # A software driver takes far longer to compile an unrolled loop than it then saves. A GPU
        # gains nothing across a barrier, and runs out of registers.
        stays = self._is_software or any(isinstance(x, loops.Barrier) for x in loop.body)
        control = named("LoopControl", "DontUnroll" if stays else "None")
        module.add("code", "LoopMerge", after, latch, control)
        module.add("code", "BranchConditional", more, body, after)
        module.start_block(body)
        self._body(loop.body, after)
        module.branch_and_start(latch, latch)
        one = module.constant(1, INT32)
        module.add("code", "IAdd", counter, one, type=module.type(INT32), result=nexts[0])
        for value, later in zip(loop.updated, nexts[1:], strict=True):
            module.add("code", "CopyObject", self._id(value), type=self._type(value), result=later)
        module.branch_and_start(header, after)

    def _instruction(self, op: loops.Op) -> Id:
        if op.code is Opcode.SIZE:
            return self._passed(op.detail)
        if op.code in (*_BUILT_IN, Opcode.LEADS, Opcode.BROADCAST, Opcode.ACROSS_SUBGROUP):
            return self._among_invocations(op)
        type, dtype, args = self._type(op.result), op.args[0].dtype, list(map(self._id, op.args))
        if op.code in _BINARY:
            exact = dtypes.is_float(dtype) and op.result.dtype == dtype
            if exact:
                args = list(map(self._hiding_zero, op.args))
                if op.code in (Opcode.SUB, Opcode.DIV) and op.args[0] is op.args[1]:
                    # Without float controls, a driver that sees this folds `inf - inf` to 0.
                    args[1] = self._op("FAdd", type, args[1], self._hidden_zero(op.result, True))
            result = self._op(_BINARY[op.code]["fiub".index(dtype.kind)], type, *args)
            if exact:
                self.module.decorate(result, "NoContraction")
            return result
        if op.code in _DIRECT:
            return self._op(_DIRECT[op.code], type, *args)
        if op.code in _EXTENDED:
            result = self._op("ExtInst", type, self._glsl, named("GLSL", _EXTENDED[op.code]), *args)
            # A driver may regroup a product's sums, but must leave a function's terms alone.
            if op.code is Opcode.FMA and op.args[2] in self._sums:
                self._sums.add(op.result)
            elif op.code is Opcode.FMA:
                self.module.decorate(result, "NoContraction")
            return result
        is_wide = op.result.dtype in (FLOAT32, FLOAT64)
        match op.code:
            case Opcode.CONVERT if dtype.kind in "iu" and op.args[0].constant == 0 and is_wide:
                return self._hidden_zero(op.result, False)
            case Opcode.CONVERT if (dtype, op.result.dtype) == (UINT32, FLOAT32):
                return self._unsigned_as_float(args[0], op.result.lanes)
            case Opcode.CONVERT:
                return self._convert(args[0], dtype, op.result.dtype, op.result.lanes)
            case Opcode.ROUND_HALF:
                self.module.require("Float16")
                half = self._convert(args[0], FLOAT32, FLOAT16, op.result.lanes)
                return self._convert(half, FLOAT16, FLOAT32, op.result.lanes)
            case Opcode.DOT_BYTES:
                return self._op("IAdd", type, args[2], self._packed_dots(op))
            case Opcode.SPLAT:
                return self.module.splat(args[0], type, op.result.lanes)
            case Opcode.LANE:
                return self._op("CompositeExtract", type, *args, op.detail)
            case Opcode.SHUFFLE:
                return self._op("VectorShuffle", type, args[0], args[-1], *op.detail)
        raise loops.not_implemented(op, "for SPIR-V")

    def _packed_dots(self, op: loops.Op) -> Id:
        module, word = self.module, self.module.type(INT32)
        module.require("DotProduct")
        module.require("DotProductInput4x8BitPacked")
        packing, dots = named("PackedVectorFormat", "PackedVectorFormat4x8Bit"), []
        for lane in range(op.result.lanes):
            pair = (self._op("CompositeExtract", word, self._id(x), lane) for x in op.args[:2])
            dots.append(self._op("SDot", word, *pair, packing))
        return self._op("CompositeConstruct", self._type(op.result), *dots)

    def _among_invocations(self, op: loops.Op) -> Id:
        module, type = self.module, self._type(op.result)
        if op.code is not Opcode.MEMBER:
            module.require("GroupNonUniform")
        if op.code in _BUILT_IN:
            return self._op("Bitcast", type, self._built_in(_BUILT_IN[op.code]))
        scope = module.enumerant("Scope", "Subgroup")
        if op.code is Opcode.LEADS:
            return self._op("GroupNonUniformElect", type, scope)
        if op.code is Opcode.BROADCAST:  # Lavapipe's own broadcast is a loop over the lanes.
            module.require("GroupNonUniformShuffle")
            rank = module.constant(op.detail, UINT32)
            return self._op("GroupNonUniformShuffle", type, scope, self._id(op.args[0]), rank)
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
            return self._op("BitwiseXor", type, result, self.module.splat(zero, type, lanes))
        return result

    def _unsigned_as_float(self, value: Id, lanes: int) -> Id:
        """The sum of its two halves, which are exact: SwiftShader rounds twice from 2^31 on."""
        module, halves = self.module, []
        for mask in 0xFFFF0000, 0xFFFF:
            bits = module.constant(mask, UINT32, lanes)
            half = self._op("BitwiseAnd", module.type(UINT32, lanes), value, bits)
            halves.append(self._convert(half, UINT32, FLOAT32, lanes))
        total = self._op("FAdd", module.type(FLOAT32, lanes), *halves)
        module.decorate(total, "NoContraction")
        return total

    def _hiding_zero(self, value: Register) -> Id:
        """The id of `value`, with a constant 0 disguised: drivers fold `NaN * 0` to 0."""
        if value.constant is None or value.constant != 0:
            return self._id(value)
        return self._hidden_zero(value, bool(np.signbit(value.constant)))

    def _hidden_zero(self, value: Register, is_negative: bool) -> Id:
        """A zero of the type of `value`, computed so that the driver cannot see that it is 0."""
        word = self._unknown_zero
        if is_negative:
            word = self.module.with_number("BitwiseOr", UINT32, word, 1 << 31)
        zero = self._op("Bitcast", self.module.type(FLOAT32), word)
        if value.dtype == FLOAT64:
            zero = self._convert(zero, FLOAT32, FLOAT64, 1)
        return self.module.splat(zero, self._type(value), value.lanes)
