"""Executes the addresses of finished loops, and checks every load and store against its memory.

All tasks, invocations and trips run at once, each along an axis of a NumPy array. Integers and
booleans are computed exactly. Anything that comes from memory or from floats is data: it takes many
hostile values along one more axis, so the check needs neither inputs nor a device.
"""

import numpy as np

from staged.ir import dtypes, sizes
from staged.ir.sizes import ceil_div, substituted
from staged.lower import loops
from staged.lower.loops import COMPARISONS, Opcode
from tests.harness import lowering_of

_SAMPLES = 512
# Axes are counted from the last: lanes, samples of data, members, tasks, and each level of loops.
_MEMBER, _TASK = 2, 3

_EXACT = {
    Opcode.ADD: np.add,
    Opcode.SUB: np.subtract,
    Opcode.MUL: np.multiply,
    Opcode.DIV: lambda a, b: (a - np.fmod(a, b)) // b,
    Opcode.AND: np.bitwise_and,
    Opcode.OR: np.bitwise_or,
    Opcode.XOR: np.bitwise_xor,
    Opcode.SHL: np.left_shift,
    Opcode.SHR: np.right_shift,
    Opcode.EQ: np.equal,
    Opcode.NE: np.not_equal,
    Opcode.LT: np.less,
    Opcode.LE: np.less_equal,
    Opcode.SELECT: np.where,
    Opcode.CONVERT: lambda a: a,
    Opcode.BITCAST: lambda a: a,
    Opcode.SPLAT: lambda a: a,
    Opcode.ANY: lambda a: a.any(-1, keepdims=True),
    Opcode.VECTOR: lambda *elements: np.concatenate(np.broadcast_arrays(*elements), -1),
}


class OutOfBounds(AssertionError):
    pass


def check_lowered(lowered, values=None):
    """Checks each function, and that the program gives each buffer the bytes that it declares.

    `values` has those of the symbols, if sizes vary.
    """
    lowering, profile = lowering_of(lowered), getattr(lowered.target, "profile", None)
    launches = [step for step in lowering.program.steps if hasattr(step, "kernel")]
    rooms = {}
    for launch, fused in zip(launches, lowering.launches, strict=True):
        memories = lowering.functions[launch.kernel].buffers
        for memory, place, tensor in zip(memories, launch.buffers, fused.buffers, strict=True):
            size, room = substituted((memory.size, place.nbytes), values or {})
            itemsize = tensor.type.dtype.itemsize
            if profile and itemsize < 4:  # In words, it is read four elements at a time.
                room = ceil_div(room, 4 * itemsize) * 4 * itemsize
            if size * memory.dtype.itemsize > room:
                raise OutOfBounds(f"{memory} is larger than {place}")
            if not size:  # An empty temporary keeps some room, which may be read.
                room //= memory.dtype.itemsize
                rooms[launch.kernel, memory] = min(room, rooms.get((launch.kernel, memory), room))
    for number, function in enumerate(lowering.functions):
        empty = {memory: room for (at, memory), room in rooms.items() if at == number}
        size = profile.subgroup_size if profile else 1
        if profile and "matrix" in repr(function):
            size = profile.matrix_subgroup_size or size
        check_loops(function, size, values, empty)


def check_loops(function, subgroup_size=1, values=None, rooms=None):
    """Returns the loads and stores that were reached."""
    run = _Run(function, subgroup_size, values or {}, rooms or {})
    with np.errstate(all="ignore"):
        run.body(function.body, np.full(1, run.tasks > 0), _TASK + 1)
    return run.reached


def _along(axis, values):
    return values.reshape(-1, *[1] * axis)


def _spans(access):
    """How many elements it covers from its address, and the multiple that `aligned` claims."""
    address = access.address
    value = access.result if isinstance(access, loops.Load) else access.value
    if value.matrix:
        row = value.matrix.columns * value.dtype.itemsize // address.memory.dtype.itemsize
        return (value.matrix.rows - 1) * address.pitch + row, 1
    return address.active, max(value.lanes, address.active)


def _where(mask, values):
    """The values at which the mask holds anywhere."""
    values = values.reshape((1,) * (mask.ndim - values.ndim) + values.shape)
    mask = mask.any(
        tuple(-at for at in range(1, mask.ndim + 1) if values.shape[-at] == 1), keepdims=True
    )
    values, mask = np.broadcast_arrays(values, mask)
    return values[mask].astype(np.int64)


class _Run:
    def __init__(self, function, subgroup_size, values, rooms):
        self.reached, self._now = [], lambda size: substituted(size, values)
        self.tasks, self._rooms = self._now(function.tasks), rooms
        self._function, self._random = function, np.random.default_rng(0)
        every = list(loops.statements(function.body))
        self._made_by = {s.result: s for s in every if isinstance(s, loops.Op | loops.Load)}
        self._known = {
            function.task: _along(_TASK, np.arange(self.tasks or 1, dtype=function.task.dtype))
        }

        # Only matrices and ranks count on the size of a subgroup. Elsewhere, 1 gives the most.
        has_ranks = any(getattr(statement, "code", None) is Opcode.RANK for statement in every)
        size = subgroup_size if has_ranks or any(x.matrix for x in self._made_by) else 1
        member = _along(_MEMBER, np.arange(max(function.workgroup, 1)))
        self._built_in = {
            Opcode.MEMBER: member,
            Opcode.SUBGROUP: member // size,
            Opcode.RANK: member % size,
            Opcode.SUBGROUPS: np.array([ceil_div(member.size, size)]),
            Opcode.LEADS: member % size == 0,
        }

        # A check that is off by one shows next to the constant that it compares with.
        limits = {2**7, 2**15, 2**31, 2**32, 2**63} | {
            int(arg.constant)
            for op in every
            if isinstance(op, loops.Op) and op.code in COMPARISONS
            for arg in op.args
            if arg.constant is not None and dtypes.is_integer(arg.dtype)
        }
        edges = {
            (sign * x + step) % 2**64 for x in limits for sign in (1, -1) for step in (-1, 0, 1)
        }
        self._edges = np.array(sorted(edges), np.uint64)

    def body(self, statements, mask, axis):
        for statement in statements:
            if isinstance(statement, loops.Load | loops.Store):
                self._check(statement, mask)
            elif isinstance(statement, loops.If) and loops.accesses(statement.body):
                self.body(statement.body, mask & self._value(statement.condition), axis)
            elif isinstance(statement, loops.For) and loops.accesses(statement.body):
                stop = self._value(statement.stop)
                trips = np.arange(_where(mask, stop).max(initial=0), dtype=stop.dtype)
                assert trips.size <= statement.most_trips
                if any(isinstance(x, loops.Leave) for x in statement.body):  # Its trips are alike.
                    trips = trips[:1]
                self._known[statement.counter] = counter = _along(axis, trips)
                self.body(statement.body, mask & (counter < stop), axis + 1)

    def _check(self, access, mask):
        address, (count, multiple) = access.address, _spans(access)
        if address.mask is not None:
            count = self._value(address.mask).sum(-1, keepdims=True)
        first = self._value(address.offset) + address.displacement
        starts = _where(mask, first)
        if not starts.size:
            return
        self.reached.append(access)
        low, high = starts.min(), _where(mask, first + count).max() - 1
        size = self._now(sizes.room(address.memory.size))
        size = self._rooms.get(address.memory, size) if isinstance(access, loops.Load) else size
        if low < 0 or high >= size:
            raise OutOfBounds(f"{address} covers {low} to {high} of {size} in\n{self._function}")
        if address.aligned and (starts % multiple).any():
            raise OutOfBounds(f"{address} is not aligned as it claims in\n{self._function}")

    def _value(self, register):
        if register.constant is not None:
            return np.full(register.lanes, register.constant)
        if register not in self._known:
            value = self._compute(register).astype(register.dtype, copy=False)
            self._known[register] = np.broadcast_to(value, (*value.shape[:-1], register.lanes))
        return self._known[register]

    def _compute(self, register):
        op = self._made_by.get(register)
        if isinstance(op, loops.Load) and op.address.active <= register.lanes:
            return self._data(register).astype(op.address.memory.dtype)
        if not isinstance(op, loops.Op) or any(dtypes.is_float(arg.dtype) for arg in op.args):
            return self._data(register)
        if op.code is Opcode.SIZE:
            return np.array([self._now(op.detail)])
        if op.code in self._built_in:
            return self._built_in[op.code]
        if op.code is Opcode.LANE:
            return self._value(op.args[0])[..., [op.detail]]
        if op.code is Opcode.SHUFFLE:
            sources = np.broadcast_arrays(*map(self._value, op.args))
            return np.concatenate(sources, -1)[..., list(op.detail)]
        if op.code in _EXACT:
            return _EXACT[op.code](*map(self._value, op.args))
        return self._data(register)

    def _data(self, register):
        """Edges, small numbers and random bits. 0 and -1 are common, as the top half of a pair."""
        random, shape = self._random, (_SAMPLES, register.lanes)
        kinds = [
            random.choice(self._edges, shape),
            random.integers(-1, 1, shape).astype(np.uint64),
            random.integers(-40, 40, shape).astype(np.uint64),
            random.integers(0, 2**64, shape, np.uint64),
        ]
        return np.choose(random.choice([0, 0, 1, 1, 2, 3], (_SAMPLES, 1)), kinds)
