"""Records the primitives that a Python function binds, as a graph."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

import numpy as np

from staged.errors import SizeError, StagedError, TracerError, details
from staged.errors.source import SourceLine, attributed_to, user_line
from staged.ir.dtypes import DType, NDArray, Shape
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import LARGEST_LITERAL, Literal, literal
from staged.ir.primitive import Primitive
from staged.ir.scope import OUTERMOST, Scope
from staged.ir.tensor_type import TensorType
from staged.support.deferred import DeferredArray
from staged.support.host import check_memory
from staged.support.spilling import Spilled

#: A `Tracer` inside a trace, a NumPy array outside one.
Array: TypeAlias = Any
#: How deep graphs may nest. Passes enter them by recursion, which Python limits.
DEEPEST_NESTING = 40


class Tracer:
    """Stands for an array while a function is traced: it has a shape and a dtype, but no values.

    It cannot be changed in place. `staged.numpy` adds its operators, its indexing, and the methods
    that are that module's functions.

    `weak_type` is true if it came from Python numbers, and so takes on the dtype of the arrays that
    it meets. If such a number is an argument, `in_dtype` has the caller pass it in that dtype too,
    which avoids rounding it twice.
    """

    __slots__ = ("_in_dtype", "_source", "_trace", "_var", "weak_type")

    def __init__(
        self,
        trace: Trace,
        var: Var,
        source: SourceLine | None,
        weak_type: bool = False,
        in_dtype: Callable[[DType], Tracer] | None = None,
    ) -> None:
        self._trace, self._var, self._source = trace, var, source
        self.weak_type, self._in_dtype = weak_type, in_dtype

    @property
    def shape(self) -> Shape:
        """The size of each axis: a Python integer, or under `shapes` a size that varies."""
        return self._var.type.shape

    @property
    def dtype(self) -> DType:
        """The type of its elements, as a NumPy dtype."""
        return self._var.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._var.type.size

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def device(self) -> None:
        """None, for the array API's sake: the compiled function's target decides the device."""

    def to_device(self, device: Any, *, stream: Any = None) -> Tracer:
        """The array itself, for the array API's sake. The arguments are ignored."""
        return self

    def item(self) -> NoReturn:
        """Raises `TracerError`, since a traced array has no value yet."""
        refuse_concrete(self, "item()", "Return the value from the function.")

    def __repr__(self) -> str:
        return f"Traced<{self._var.type}>"

    def __bool__(self) -> bool:
        refuse_concrete(
            self,
            "a Python condition",
            "Write snp.where, staged.cond or staged.while_loop, or use static_argnums.",
        )

    def __float__(self) -> float:
        refuse_concrete(self, "float()", "Write x.astype(snp.float32), or return the value.")

    def __int__(self) -> int:
        refuse_concrete(
            self, "int()", "Write x.astype(snp.int32), or name the argument in static_argnums."
        )

    def __index__(self) -> int:
        refuse_concrete(
            self,
            "a size, an axis or a Python index",
            "Name the argument in static_argnums, or use snp.take or snp.dynamic_slice.",
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NDArray:
        refuse_concrete(
            self,
            "conversion to a NumPy array",
            "Use staged.numpy in place of numpy. To index a NumPy array, write "
            "snp.asarray(array)[index].",
        )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def origin(value: Tracer) -> tuple[Trace, Var]:
    """The trace that a tracer belongs to, and the value that it stands for there."""
    return value._trace, value._var


def is_plain_tracer(value: Any) -> bool:
    """Whether it is a tracer that its type and its weakness describe in full."""
    return type(value) is Tracer and value._in_dtype is None


class Mode(enum.Enum):
    """The direction in which a function is differentiated."""

    FORWARD = "jvp"
    REVERSE = "vjp"
    FORWARD_OVER_RULE = "jvp of what a custom_vjp's rules compute"


class Unknowns(Protocol):
    """Gives a compiled function's own trace what is known only while a call runs."""

    #: Whether the trace will serve other values of its sizes than this call's.
    are_symbols: bool

    def size(self, count: Tracer, number: int, limit: int | None) -> int:
        """The value of an integer scalar, from 0 to any `limit`. Equal ones have one `number`."""

    def entropy(self) -> Array:
        """A random key, which differs from call to call."""


class _Current(threading.local):
    """The trace that is running on this thread, if any."""

    trace: Trace | None = None


_current = _Current()


class Trace:
    """One graph under construction. Use it as a context manager.

    What the function reads from outside becomes an extra input, listed in `captured`: a
    snapshot of a NumPy array, or, if it is `nested`, a tracer of an enclosing trace.
    """

    def __init__(self, nested: bool = True) -> None:
        self._interrupted = _current.trace
        self.parent = self._interrupted if nested else None
        self._depth: int = self.parent._depth + 1 if self.parent else 0
        if self._depth > DEEPEST_NESTING:
            raise SizeError(
                "loops, branches and transforms are nested too deeply: "
                f"the limit is {DEEPEST_NESTING} levels",
                "Both sides of a cond are traced, so a recursion never ends. Write a loop.",
            )
        #: Those that will act on its graph, the innermost last.
        self.differentiations: tuple[Mode, ...] = (
            self.parent.differentiations if self.parent else ()
        )
        self.inputs: list[Var] = []
        self.captured: dict[Var, Array] = {}
        #: For each argument of the call, a function that reads its value and so makes it static.
        self.readers: dict[Var, Callable[[], NDArray]] = {}
        self.nodes: list[Node] = []
        #: A stack of scopes. New nodes get the last.
        self._scopes = [OUTERMOST]
        self._outer_vars: dict[Var, Var] = {}
        self._seen_arrays: dict[int, Var] = {}
        #: The body of each composite so far, and which of its arguments are that body's inputs.
        self.composites: dict[Hashable, tuple[Graph, list[int]]] = {}
        #: Whether its graph is to serve later calls too.
        self.is_kept = not nested
        self.unknowns: Unknowns | None = None
        #: Runs the graph, if this trace is a transform's outside any compiled function.
        self.runner: Callable[[Graph, list[NDArray]], list[NDArray]] | None = None

    def __enter__(self) -> Trace:
        _current.trace = self
        return self

    def __exit__(self, *exception: object) -> None:
        _current.trace = self._interrupted

    def new_input(self, type: TensorType, name: str) -> Var:
        self.inputs.append(Var(type, name))
        return self.inputs[-1]

    def var_of(self, value: Array) -> Var:
        if not isinstance(value, Tracer):
            return self._capture_array(value)
        if value._trace is self:
            return value._var
        _check_alive(value)
        if value._var not in self._outer_vars:
            var = self._outer_vars[value._var] = Var(value._var.type, value._var.name)
            self.captured[var] = value
        return self._outer_vars[value._var]

    def _capture_array(self, array: NDArray) -> Var:
        # An equal id only suggests a match: the function may have changed the array since.
        var = self._seen_arrays.get(id(array))
        if var is None or not _same_contents(self.captured[var], array):
            var = self._seen_arrays[id(array)] = Var(type_of(array))
            self.captured[var] = snapshot(array)
        return var

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> list[Tracer]:
        inputs = [self.var_of(operand) for operand in operands]
        try:
            node = Node.create(primitive, inputs, params, user_line(), self._scopes[-1])
        except StagedError as error:
            name_arguments(error, operands)
            raise
        self.nodes.append(node)
        return [Tracer(self, var, node.source) for var in node.outputs]

    def finish(self, results: Sequence[Array]) -> Graph:
        outputs = [self.var_of(result) for result in results]
        return Graph.pruned([*self.inputs, *self.captured], self.nodes, outputs)


def is_tracing() -> bool:
    return _current.trace is not None


@contextmanager
def not_tracing() -> Iterator[None]:
    """Within it, `bind` evaluates with NumPy."""
    interrupted, _current.trace = _current.trace, None
    try:
        yield
    finally:
        _current.trace = interrupted


def current_trace() -> Trace:
    assert _current.trace is not None
    return _current.trace


def outermost_trace() -> Trace:
    trace = current_trace()
    while trace.parent is not None:
        trace = trace.parent
    return trace


def enter_scope(scope: Scope) -> None:
    if (trace := _current.trace) is not None:
        trace._scopes.append(trace._scopes[-1].around(scope))


def leave_scope() -> None:
    if (trace := _current.trace) is not None:
        trace._scopes.pop()


@contextmanager
def in_scope(scope: Scope) -> Iterator[None]:
    enter_scope(scope)
    try:
        yield
    finally:
        leave_scope()


@contextmanager
def on_behalf_of(node: Node, derivative: bool = False) -> Iterator[None]:
    """Within it, new nodes take the source line and scope of `node`, which is being transformed."""
    scope = node.scope.for_derivatives() if derivative else node.scope
    with in_scope(scope), attributed_to(node.source):
        yield


def trace_function(
    function: Callable[..., Sequence[Array]], like: Sequence[TensorType], weak: Sequence[bool] = ()
) -> tuple[Graph, list[Array]]:
    """Traces `function` on inputs of the types in `like`, as a nested graph.

    It also returns the values that the function closed over, which the graph takes as further
    inputs.
    """
    with Trace() as trace:
        source, flags = user_line(), weak or [False] * len(like)
        inputs = [trace.new_input(type, "") for type in like]
        tracers = [Tracer(trace, var, source, w) for var, w in zip(inputs, flags, strict=True)]
        graph = trace.finish(function(*tracers))
    return graph, list(trace.captured.values())


def type_of(value: Array) -> TensorType:
    return TensorType(value.shape, value.dtype)


def bind(primitive: Primitive, *operands: Array, **params: Any) -> Array:
    """Records the primitive if a trace is running, and otherwise evaluates it with NumPy."""
    results: Sequence[Array]
    if _current.trace is not None:
        results = _current.trace.record(primitive, operands, params)
    else:
        for operand in operands:
            _check_alive(operand)
        primitive.result_types([type_of(operand) for operand in operands], params)
        results = primitive.run(operands, params)
    return results if primitive.several_results else results[0]


def bind_constant(array: NDArray) -> Array:
    """`array` as a literal, which may be folded. If large or not tracing, it stays an array."""
    if not is_tracing() or array.size > LARGEST_LITERAL:
        return array
    return bind(literal, value=Literal.of(array))


def as_traced(value: Array) -> Array:
    """`value` as a tracer if a trace is running, so that it can be indexed by one."""
    trace = _current.trace
    if trace is None or isinstance(value, Tracer):
        return value
    return Tracer(trace, trace.var_of(value), user_line())


def with_weak_type(value: Array, weak: bool) -> Array:
    if isinstance(value, Tracer) and value.weak_type != weak:
        return Tracer(value._trace, value._var, value._source, weak)
    return value


def passed_in_dtype(value: Array, dtype: DType) -> Tracer | None:
    """If `value` is a Python number argument, an input that the caller passes it to in `dtype`."""
    if isinstance(value, Tracer) and value._in_dtype is not None:
        _check_alive(value)
        return value._in_dtype(dtype)
    return None


def replay(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """Copies `graph` into the running trace, with its source lines."""
    trace = _current.trace
    assert trace is not None
    copies = dict(zip(graph.inputs, map(trace.var_of, arguments), strict=True))
    for node in graph.nodes:
        inputs = [copies[var] for var in node.inputs]
        scope = trace._scopes[-1].around(node.scope)
        trace.nodes.append(Node.create(node.primitive, inputs, node.params, node.source, scope))
        copies.update(zip(node.outputs, trace.nodes[-1].outputs, strict=True))
    source = user_line()
    return [Tracer(trace, copies[var], source) for var in graph.outputs]


def extend_results(result: Tracer, **params: Any) -> list[Array]:
    """Gives the node that made `result` other params, under which it has further results.

    It returns those. The node must be in the running trace, and its old results must not change.
    """
    trace, var = origin(result)
    at = next(at for at in reversed(range(len(trace.nodes))) if var in trace.nodes[at].outputs)
    old = trace.nodes[at]
    new = Node.create(old.primitive, old.inputs, {**old.params, **params}, old.source, old.scope)
    further = new.outputs[len(old.outputs) :]
    trace.nodes[at] = replace(new, outputs=old.outputs + further)
    return [Tracer(trace, var, old.source) for var in further]


def name_arguments(error: StagedError, operands: Sequence[Array]) -> StagedError:
    """Adds hints to `error` that say which of the user's arguments the failing operands are."""
    for operand in operands:
        if isinstance(operand, Tracer) and operand._var.name:
            var = operand._var
            details(error).hints.append(f"The {var.type} is the argument {var.name}.")
    return error


class _Sealed(np.ndarray[Any, Any]):
    """Owns a snapshot's memory. Its type is how `is_snapshot` recognises one."""


def snapshot(array: NDArray) -> NDArray:
    """A row-major copy that nothing can change. A snapshot or a deferred array is its own."""
    if isinstance(array, DeferredArray) or is_snapshot(array):
        return array
    check_memory(array.nbytes, f"a snapshot of {type_of(array)}")
    # NumPy allocates it, since that uses huge pages. The view on it cannot be made writeable.
    owner = _Sealed(array.nbytes, np.uint8)
    np.asarray(owner).view(array.dtype).reshape(array.shape)[...] = array
    return np.frombuffer(owner.data.toreadonly(), array.dtype).reshape(array.shape)


def is_snapshot(array: NDArray) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        if owner.flags.writeable:  # Unpickled arrays write into their bytes object.
            return False
        owner = owner.base
    is_sealed = isinstance(owner, memoryview) and isinstance(owner.obj, _Sealed)
    return (is_sealed or isinstance(owner, bytes | Spilled)) and array.flags.c_contiguous


def _same_contents(kept: NDArray, array: NDArray) -> bool:
    return kept is array or (type_of(kept) == type_of(array) and kept.tobytes() == array.tobytes())


def _check_alive(value: Array) -> None:
    if not isinstance(value, Tracer):
        return
    trace = _current.trace
    while trace is not None and trace is not value._trace:
        trace = trace.parent
    if trace is None:
        refuse_escaped(value)


def refuse_concrete(value: Tracer, use: str, hint: str) -> NoReturn:
    raise TracerError(f"{use} needs the value of {value}, which is unknown while tracing", hint)


def refuse_escaped(value: Tracer) -> NoReturn:
    made = f"It was made at {value._source.with_text()}\n  " if value._source else ""
    raise TracerError(
        f"{value} is used outside the trace that made it",
        f"{made}Return the value from the compiled function instead of keeping it.",
    )
