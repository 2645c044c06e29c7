"""Writes loop IR as a kernel in OpenCL C."""

from __future__ import annotations

from collections.abc import Sequence

from staged.ir.dtypes import BOOL, FLOAT16, FLOAT64, DType
from staged.ir.sizes import most, varies
from staged.lower import loops
from staged.lower.loops import Address, Atomic, Loops, Memory, Opcode, Register
from staged.lower.opencl.expressions import Expressions, converted, held, type_name, width
from staged.targets.gpu_profile import GpuProfile
from staged.targets.program import ALIGNMENT

#: The workgroup size for independent tasks.
_WORKGROUP = 64
_ATOMICS = {Atomic.MAX: "atomic_max", Atomic.STORE: "atomic_xchg"}
#: Enough for a vector of four of any element.
_SCRATCH_ALIGNMENT = 32


def source(writers: Sequence[KernelWriter]) -> str:
    """One program with all of these kernels."""
    helpers = {name: text for writer in writers for name, text in writer.values.helpers.items()}
    doubles = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"
    opening = "#pragma OPENCL FP_CONTRACT OFF\n" + doubles * any(x.has_float64 for x in writers)
    return "\n".join([opening, *helpers.values(), *(writer.text for writer in writers)])


class KernelWriter:
    """Writes one function as `text`, with the parameters that a `SourceKernel` describes."""

    def __init__(self, function: Loops, profile: GpuProfile) -> None:
        self._function = function
        self._alignment = min(profile.offset_alignment, _SCRATCH_ALIGNMENT)
        self.workgroup = function.workgroup or min(_WORKGROUP, profile.workgroup_size)
        self.sizes = function.tasks, *function.sizes
        self.values, self._lines, self._depth = Expressions(), list[str](), 1
        statements = list(loops.statements(function.body))
        results = [x.result for x in statements if isinstance(x, loops.Op | loops.Load)]
        typed: list[Register | Memory] = [*results, *function.constants, *function.memories]
        self.has_float64 = any(x.dtype == FLOAT64 for x in typed)
        self._contended = {
            x.address.memory for x in statements if isinstance(x, loops.Store) and x.atomic
        }
        self._declare_memory()
        self._find_task()
        self._body(function.body)
        self.text = "\n".join([self._signature(), *self._lines, "}\n"])

    def _write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def _pointer(self, memory: Memory, lanes: int = 1) -> str:
        """The type of a pointer into it."""
        space = "local" if memory.is_shared else "private"
        space = "global" if memory in self._function.buffers else space
        words = [space, "const" * (not memory.written), "volatile" * (memory in self._contended)]
        return " ".join(filter(None, [*words, type_name(memory.dtype, lanes), "*"]))

    def _signature(self) -> str:
        function = self._function
        lines = [f"{self._pointer(x)}{x.name}, uint {x.name}_offset" for x in function.buffers]
        lines.append(
            ", ".join(["uint tasks", *(f"uint size{n}" for n in range(len(function.sizes)))])
        )
        fixed = f"__attribute__((reqd_work_group_size({self.workgroup}, 1, 1)))\n"
        head = fixed * bool(function.workgroup) + f"kernel void {function.name}("
        return head + ",".join(f"\n        {line}" for line in lines) + ") {"

    def _declare_memory(self) -> None:
        # Sub-buffers would need no offsets, but those that overlap may not be written.
        for memory in self._function.buffers:
            step = ALIGNMENT // memory.dtype.itemsize
            self._write(f"{memory.name} += (size_t){memory.name}_offset * {step};")
        for memory in self._function.scratch:
            is_half, name = memory.dtype == FLOAT16, memory.name
            array = f"ushort {name}_bits" if is_half else f"{type_name(memory.dtype)} {name}"
            aligned = f"__attribute__((aligned({_SCRATCH_ALIGNMENT})))"
            size = max(most(memory.size), 1)
            self._write(f"{'local ' * memory.is_shared}{array}[{size}] {aligned};")
            if is_half:
                self._write(
                    f"{self._pointer(memory)}{name} = ({self._pointer(memory)}){name}_bits;"
                )

    def _find_task(self) -> None:
        """A long launch is run in parts, and only a global id counts from a part's offset."""
        function = self._function
        shared_by = f" / {function.workgroup}" * bool(function.workgroup)
        self._write(f"{self.values.declared(function.task, 'task')} = get_global_id(0){shared_by};")
        if not function.workgroup:
            self._write(
                f"if (task >= {'tasks' if varies(function.tasks) else function.tasks}) return;"
            )

    def _body(self, body: Sequence[loops.Statement]) -> None:
        values = self.values
        for statement in body:
            match statement:
                case loops.Op(result, Opcode.SIZE, detail=size):
                    self._define(result, f"size{self._function.sizes.index(size)}")
                case loops.Op(result, Opcode.MEMBER):
                    self._define(result, "get_local_id(0)")
                case loops.Op(result, args=(_, *_)):
                    self._define(result, values.operation(statement))
                case loops.Load(result, address) if (
                    address.active <= result.lanes and not result.matrix
                ):
                    self._define(result, self._loaded(address, result))
                case loops.Store(address, value, None):
                    self._store(address, value)
                case loops.Store(address, value, Atomic.MAX | Atomic.STORE as atomic):
                    place = self._at(address, 0)
                    self._write(f"{_ATOMICS[atomic]}({place}, {values.signed(value)});")
                case loops.Barrier() if self._function.workgroup == 1:
                    pass
                case loops.Barrier(covers_buffers):
                    fences = "CLK_LOCAL_MEM_FENCE" + " | CLK_GLOBAL_MEM_FENCE" * covers_buffers
                    self._write(f"barrier({fences});")
                case loops.Leave(condition):
                    self._write(f"if ({values.of(condition)}) break;")
                case loops.If(condition, nested):
                    self._block(f"if ({values.of(condition)})", nested)
                case loops.For():
                    self._for(statement)
                case _:
                    raise loops.not_implemented(statement, "for OpenCL")

    def _define(self, value: Register, text: str) -> None:
        self._write(f"{self.values.declared(value)} = {text};")

    def _block(
        self, head: str, body: Sequence[loops.Statement], loop: loops.For | None = None
    ) -> None:
        self._write(f"{head} {{")
        self._depth += 1
        self._body(body)
        if loop is not None:
            self._carry(loop)
        self._depth -= 1
        self._write("}")

    def _for(self, loop: loops.For) -> None:
        values = self.values
        for carried, initial in zip(loop.carried, loop.initial, strict=True):
            self._define(carried, values.of(initial))
        first = f"{values.declared(loop.counter)} = 0"
        more = f"{values.signed(loop.counter)} < {values.signed(loop.stop)}"
        # PoCL 3.1 would vectorise a loop of one trip, and wrongly where there are barriers.
        if loop.most_trips == 1 and not any(isinstance(x, loops.Leave) for x in loop.body):
            self._write(f"{first};")
            self._block(f"if ({more})", loop.body, loop)
            return
        # PoCL puts barriers in inner loops that every member is sure to reach, though members may
        # reach them unequally often. This condition always holds, but it cannot know that.
        if self._function.workgroup > 1 and _is_uneven(loop):
            self._write("if (task < tasks)")
        self._block(f"for ({first}; {more}; {values.of(loop.counter)}++)", loop.body, loop)

    def _carry(self, loop: loops.For) -> None:
        """All change at once, so a carried value that another one takes is first copied."""
        updates = []
        for old, new in zip(loop.carried, loop.updated, strict=True):
            name, text = self.values.of(old), self.values.of(new)
            if new in loop.carried:
                self._write(f"{type_name(held(old.dtype), old.lanes)} next_{name} = {text};")
            updates.append(f"{name} = {f'next_{name}' if new in loop.carried else text};")
        for update in updates:
            self._write(update)

    def _position(self, address: Address, lane: int) -> str:
        step, offset = address.displacement + lane, address.offset
        if offset.constant is not None:
            return str(offset.constant + step)
        return self.values.signed(offset) + f" {'-' if step < 0 else '+'} {abs(step)}" * bool(step)

    def _at(self, address: Address, lane: int) -> str:
        position = self._position(address, lane)
        return f"{address.memory.name} + {f'({position})' if ' ' in position else position}"

    def _place(self, address: Address, lane: int, lanes: int) -> str | None:
        """The elements as something to read or assign. None if they need a function for that."""
        memory = address.memory
        if memory.dtype != FLOAT16 and lanes == 1:
            return f"{memory.name}[{self._position(address, lane)}]"
        if memory.dtype != FLOAT16 and self._is_aligned(address, lanes):
            return f"*({self._pointer(memory, lanes)})({self._at(address, lane)})"
        return None

    def _is_aligned(self, address: Address, lanes: int) -> bool:
        nbytes = lanes * address.memory.dtype.itemsize
        return address.aligned and lanes > 1 and not self._alignment % nbytes

    def _kind(self, address: Address, lanes: int) -> str:
        """What follows `vload` or `vstore` in the name of the function."""
        half = "a_half" if self._is_aligned(address, lanes) else "_half"
        return half * (address.memory.dtype == FLOAT16) + width(lanes)

    def _lanes_at_once(self, address: Address, value: Register) -> int:
        is_plain = address.memory not in self._contended and value.dtype != BOOL
        return value.lanes if address.active == value.lanes and is_plain else 1

    def _loaded(self, address: Address, result: Register) -> str:
        lanes, dtype, parts = self._lanes_at_once(address, result), held(result.dtype), []
        for lane in range(0, address.active, lanes):
            call = f"vload{self._kind(address, lanes)}(0, {self._at(address, lane)})"
            text = self._place(address, lane, lanes) or call
            parts.append(converted(text, _as_moved(address.memory), dtype, lanes))
        if lanes == result.lanes:
            return parts[0]
        parts += [f"({type_name(dtype)})0"] * (result.lanes - address.active)
        return f"{'-' * (dtype == BOOL)}({type_name(dtype, result.lanes)})({', '.join(parts)})"

    def _store(self, address: Address, value: Register) -> None:
        lanes, memory = self._lanes_at_once(address, value), address.memory
        for lane in range(0, address.active, lanes):
            text = self.values.of(value) if lanes > 1 else self.values.lane(value, lane)
            text = converted(text, held(value.dtype), _as_moved(memory), lanes)
            if place := self._place(address, lane, lanes):
                self._write(f"{place} = {text};")
            else:
                name = f"vstore{self._kind(address, lanes)}{'_rte' * (memory.dtype == FLOAT16)}"
                self._write(f"{name}({text}, 0, {self._at(address, lane)});")


def _is_uneven(loop: loops.For) -> bool:
    """Whether a workgroup's members might run a loop within this one unequally often."""
    kinds = set(map(type, loops.statements(loop.body)))
    return loop.stop.constant is None and loops.For in kinds and loops.Barrier not in kinds


def _as_moved(memory: Memory) -> DType:
    """The dtype that a load from it gives, and that a store takes."""
    return loops.register_dtype(FLOAT16) if memory.dtype == FLOAT16 else memory.dtype
