"""`cond`, `scan`, `while_loop` and `fori_loop`, which compile to real branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import optree

import staged.numpy as snp
from staged import trees
from staged.errors import ArgumentError, DTypeError, ShapeError
from staged.ir.dtypes import BOOL
from staged.ir.graph import Graph, TensorType, Var
from staged.ir.tracing import Array, Tracer, bind, type_of, with_weak_type
from staged.numpy._promotion import as_integer, as_shape, is_weak, operand, promote, result_dtype
from staged.ops import control
from staged.transforms.functions import Nested, check_callable, flatten_arrays, in_a_trace


def _sharing_inputs(first: Nested, second: Nested) -> tuple[Graph, Graph, list[Array]]:
    """Both graphs, made to take what either of them closes over."""

    def padded(own: Nested, before: Sequence[Array], after: Sequence[Array]) -> Graph:
        inputs, count = own.graph.inputs, len(own.graph.inputs) - len(own.captured)
        unused = [[Var(type_of(value)) for value in values] for values in (before, after)]
        return Graph(
            (*inputs[:count], *unused[0], *inputs[count:], *unused[1]),
            own.graph.nodes,
            own.graph.outputs,
        )

    shared = [*first.captured, *second.captured]
    return padded(first, (), second.captured), padded(second, first.captured, ()), shared


def _require_alike(
    subject: str, structures: Sequence[optree.PyTreeSpec], *types: Sequence[TensorType]
) -> None:
    if structures[0] != structures[1]:
        raise ShapeError(f"{subject} differ in structure: {structures[0]} and {structures[1]}")
    for name, first, second in zip(trees.leaf_names(structures[0], "value"), *types, strict=False):
        if first != second:
            raise (ShapeError if first.shape != second.shape else DTypeError)(
                f"{subject} differ in {name}: {first} and {second}",
                "Both must have the same shapes and dtypes.",
            )


def _output_types(nested: Nested) -> list[TensorType]:
    return [var.type for var in nested.graph.outputs]


def _stand_ins(nested: Nested) -> list[Any]:
    """Something that promotes as each result does."""
    pairs = zip(_output_types(nested), nested.weak, strict=True)
    return [type.dtype.type(0).item() if weak else type for type, weak in pairs]


def _converted(function: Callable[..., Any], dtypes: Sequence[Any]) -> Callable[..., Any]:
    """`function`, with the first of its results in `dtypes`."""

    def converted(*arrays: Array) -> Any:
        leaves, structure = flatten_arrays(function(*arrays))
        return structure.unflatten([*map(operand, leaves, dtypes), *leaves[len(dtypes) :]])

    return converted


def cond(
    pred: Array, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`. Both are traced, and one runs."""
    check_callable("cond", true_fun, false_fun)

    def compute() -> Any:
        flag = operand(pred, BOOL)
        if flag.shape:
            raise ShapeError(
                f"cond needs a scalar condition, got {type_of(flag)}", "Use snp.where."
            )
        values, structure = flatten_arrays(operands)
        calls = [lambda f=f: f(*structure.unflatten(values)) for f in (true_fun, false_fun)]
        first, second = (Nested.trace(call, ()) for call in calls)
        structures = first.results.structure, second.results.structure
        if _output_types(first) != _output_types(second) and structures[0] == structures[1]:
            pairs = list(zip(_stand_ins(first), _stand_ins(second), strict=False))
            if all(a == b or is_weak(a) or is_weak(b) for a, b in pairs):
                dtypes = [result_dtype(*pair)[0] for pair in pairs]
                first, second = (Nested.trace(_converted(call, dtypes), ()) for call in calls)
        _require_alike(
            "the branches of cond", structures, _output_types(first), _output_types(second)
        )
        if first.results.static != second.results.static:
            raise ArgumentError("the branches of cond return different static values")
        on_true, on_false, captured = _sharing_inputs(first, second)
        if not on_true.outputs:
            return first.results.unflatten([])
        return first.results.unflatten(
            bind(control.cond, flag, *captured, on_true=on_true, on_false=on_false)
        )

    return in_a_trace(compute)


def _trace_body(
    name: str, body: Callable[..., Any], initial: Any, slices: Sequence[TensorType]
) -> tuple[Nested, list[Array], optree.PyTreeSpec]:
    """`body(carry, *slices)` gives (carry, anything). A weak carry takes the body's dtype."""
    carry, structure = flatten_arrays(initial)
    count = len(carry)

    def flat(*arrays: Array) -> Any:
        return body(structure.unflatten(arrays[:count]), *arrays[count:])

    def trace(function: Callable[..., Any]) -> Nested:
        weak = [*map(is_weak, carry), *[False] * len(slices)]
        return Nested.trace(function, [*map(type_of, carry), *slices], weak)

    nested = trace(flat)
    if nested.results.static:
        raise DTypeError(f"the body of {name} may return only arrays")
    returned = nested.results.structure.children()[0]

    def differs() -> bool:
        return _output_types(nested)[:count] != list(map(type_of, carry))

    if returned == structure and differs():
        # A weak value that enters takes the dtype of the one that leaves, and the other way round.
        pairs = zip(carry, _stand_ins(nested), strict=False)
        joined = [(x, result_dtype(x, y)[0] if is_weak(x) else x.dtype) for x, y in pairs]
        carry = [x if x.dtype == dtype else operand(x, dtype) for x, dtype in joined]
        nested = trace(flat)
        if differs():
            leaving = zip(carry, nested.weak, _output_types(nested), strict=False)
            nested = trace(_converted(flat, [(x if w else y).dtype for x, w, y in leaving]))
    subject = f"the carry that enters the body of {name} and the one that leaves it"
    _require_alike(subject, (structure, returned), list(map(type_of, carry)), _output_types(nested))
    return nested, carry, structure


def while_loop(
    cond_fun: Callable[[Any], Array], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """`while cond_fun(value): value = body_fun(value)`. It has no reverse-mode derivative."""
    check_callable("while_loop", cond_fun, body_fun)

    def compute() -> Any:
        body, carry, structure = _trace_body(
            "while_loop", lambda c: (body_fun(c), None), init_val, ()
        )
        test = Nested.trace(
            lambda *c: cond_fun(structure.unflatten(c)),
            list(map(type_of, carry)),
            list(map(is_weak, carry)),
        )
        if _output_types(test) != [TensorType((), BOOL)]:
            found = ", ".join(map(str, _output_types(test))) or "nothing"
            raise DTypeError(f"the condition of while_loop must give one boolean, not {found}")
        test_graph, body_graph, captured = _sharing_inputs(test, body)
        results = (
            bind(control.while_loop, *carry, *captured, test=test_graph, body=body_graph)
            if carry
            else []
        )
        return structure.unflatten(results)

    return in_a_trace(compute)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` along the first axis of `xs`. Returns the carry and the `y`s.

    `unroll` is accepted for JAX's sake, and ignored.
    """
    check_callable("scan", f)

    def compute() -> Any:
        arrays, structure = flatten_arrays(xs)
        lengths = {x.shape[:1] for x in arrays} | (set() if length is None else {as_shape(length)})
        if len(lengths) != 1 or lengths == {()}:
            found = [*(str(type_of(x)) for x in arrays), f"length={length}"]
            raise ShapeError(f"scan needs one length for all of xs, got {', '.join(found)}")

        def body(carry: Any, *slices: Array) -> Any:
            pair = f(carry, structure.unflatten(slices))
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ArgumentError("the function given to scan must return a pair (carry, y)")
            return tuple(pair)

        nested, carry, _ = _trace_body(
            "scan", body, init, [TensorType(x.shape[1:], x.dtype) for x in arrays]
        )
        if not nested.graph.outputs:
            return nested.results.unflatten([])
        counts = {"carried": len(carry), "sliced": len(arrays), "length": lengths.pop()[0]}
        operands = *carry, *arrays, *nested.captured
        return nested.results.unflatten(
            bind(control.scan, *operands, body=nested.graph, **counts, reverse=bool(reverse))
        )

    carry, ys = in_a_trace(compute)
    return carry, ys


def fori_loop(
    lower: Array,
    upper: Array,
    body_fun: Callable[[Array, Any], Any],
    init_val: Any,
    *,
    unroll: int | bool | None = None,
) -> Any:
    """`for i in range(lower, upper): value = body_fun(i, value)`.

    Bounds known while tracing make it a `scan`, which has a reverse-mode derivative.
    """
    check_callable("fori_loop", body_fun)

    def step(pair: tuple[Array, Any]) -> tuple[Array, Any]:
        return snp.add(pair[0], 1), body_fun(*pair)

    def compute() -> Any:
        start, stop = promote(lower, upper)
        if start.shape or stop.shape or start.dtype.kind not in "iu":
            raise DTypeError(
                f"fori_loop needs integer bounds, got {type_of(start)} and {type_of(stop)}"
            )
        start = with_weak_type(start, is_weak(lower) and is_weak(upper))
        if isinstance(lower, Tracer) or isinstance(upper, Tracer):
            return while_loop(lambda pair: pair[0] < stop, step, (start, init_val))[1]
        trips = max(as_integer(upper, "a bound") - as_integer(lower, "a bound"), 0)
        return scan(lambda pair, _: (step(pair), None), (start, init_val), length=trips)[0][1]

    return in_a_trace(compute)
