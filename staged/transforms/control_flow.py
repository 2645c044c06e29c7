"""`cond`, `switch`, `scan`, `while_loop` and `fori_loop`, which compile to real jumps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import optree

import staged.numpy as snp
from staged.errors import ArgumentError, DTypeError, ShapeError
from staged.ir import dtypes
from staged.ir.dtypes import BOOL
from staged.ir.graph import Graph
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, Tracer, bind, type_of, with_weak_type
from staged.ops import control
from staged.ops.operands import as_shape, as_size, is_weak, operand, promote, result_dtype
from staged.ops.runs import at_least
from staged.pytrees import trees
from staged.transforms.functions import (
    Nested,
    check_callable,
    flatten_arrays,
    in_a_trace,
    sharing_inputs,
)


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


def _stand_ins(nested: Nested) -> list[Any]:
    """For each result, its type, or a Python number if it is weak: what `result_dtype` takes."""
    pairs = zip(nested.types, nested.weak, strict=True)
    return [type.dtype.type(0).item() if weak else type for type, weak in pairs]


def _converted(function: Callable[..., Any], dtypes: Sequence[Any]) -> Callable[..., Any]:
    """`function`, with its leading results converted to `dtypes`."""

    def converted(*arrays: Array) -> Any:
        leaves, structure = flatten_arrays(function(*arrays))
        return structure.unflatten([*map(operand, leaves, dtypes), *leaves[len(dtypes) :]])

    return converted


@in_a_trace
def cond(
    pred: Array, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, for a scalar that may be traced.

    Both are traced, and one runs. They must return the same structure, shapes and dtypes, though a
    Python number takes the other side's dtype.
    """
    check_callable("cond", true_fun, false_fun)
    flag = operand(pred, BOOL)
    if flag.shape:
        raise ShapeError(f"cond needs a scalar condition, got {type_of(flag)}", "Use snp.where.")
    values, structure = flatten_arrays(operands)
    calls = [lambda f=f: f(*structure.unflatten(values)) for f in (true_fun, false_fun)]
    return _branch("cond", flag, calls)


@in_a_trace
def switch(index: Array, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, for a scalar integer that may be traced, and is clamped.

    All are traced, and one runs. They must agree as the two sides of `cond` do.
    """
    index, branches = operand(index), list(branches)
    check_callable("switch", *branches)
    if not branches:
        raise ArgumentError("switch needs at least one branch")
    if index.shape or not dtypes.is_integer(index.dtype):
        raise DTypeError(f"switch needs a scalar integer index, got {type_of(index)}")
    values, structure = flatten_arrays(operands)

    def among(first: int, stop: int) -> Any:
        if stop - first == 1:
            return branches[first](*structure.unflatten(values))
        middle = (first + stop) // 2
        is_early = index <= min(middle - 1, dtypes.extremes(index.dtype)[1])
        return _branch(
            "switch", is_early, [lambda: among(first, middle), lambda: among(middle, stop)]
        )

    return among(0, len(branches))


def _branch(name: str, flag: Array, calls: Sequence[Callable[[], Any]]) -> Any:
    first, second = (Nested.trace(call, ()) for call in calls)
    structures = first.results.structure, second.results.structure
    # Within a switch, a Python number has yet to meet the other branches.
    weak = [name == "switch" and a and b for a, b in zip(first.weak, second.weak, strict=False)]
    if first.types != second.types and structures[0] == structures[1]:
        pairs = list(zip(_stand_ins(first), _stand_ins(second), strict=False))
        if all(a == b or is_weak(a) or is_weak(b) for a, b in pairs):
            joined = [result_dtype(*pair)[0] for pair in pairs]
            first, second = (Nested.trace(_converted(call, joined), ()) for call in calls)
    _require_alike(f"the branches of {name}", structures, first.types, second.types)
    if first.results.static != second.results.static:
        raise ArgumentError(f"the branches of {name} return different static values")
    (on_true, on_false), captured = sharing_inputs(first, second)
    if not (on_true.outputs or on_true.has_effect or on_false.has_effect):
        return first.results.unflatten([])
    results = bind(control.cond, flag, *captured, on_true=on_true, on_false=on_false)
    return first.results.unflatten(list(map(with_weak_type, results, weak)))


def _trace_body(
    name: str, body: Callable[..., Any], initial: Any, slices: Sequence[TensorType]
) -> tuple[Nested, list[Array], optree.PyTreeSpec]:
    """Traces a loop's `body(carry, *slices)`, which gives (carry, anything).

    It returns the traced body, the initial carry's leaves and their structure. A weak carry takes
    the dtype that the body gives it.
    """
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
        return nested.types[:count] != list(map(type_of, carry))

    if returned == structure and differs():
        # A weak value that enters takes the dtype of the one that leaves, and the other way round.
        pairs = zip(carry, _stand_ins(nested), strict=False)
        joined = [(x, result_dtype(x, y)[0] if is_weak(x) else x.dtype) for x, y in pairs]
        carry = [x if x.dtype == dtype else operand(x, dtype) for x, dtype in joined]
        nested = trace(flat)
        if differs():
            leaving = zip(carry, nested.weak, nested.types, strict=False)
            nested = trace(_converted(flat, [(x if w else y).dtype for x, w, y in leaving]))
    subject = f"the carry that enters the body of {name} and the one that leaves it"
    _require_alike(subject, (structure, returned), list(map(type_of, carry)), nested.types)
    return nested, carry, structure


@in_a_trace
def while_loop(
    cond_fun: Callable[[Any], Array], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """`while cond_fun(value): value = body_fun(value)`, from `init_val`. Returns the last value.

    The value is a pytree whose structure, shapes and dtypes the body must keep, and `cond_fun`
    gives one boolean. It works under `jvp` and `vmap`, but has no reverse-mode derivative: for
    `grad`, use `scan`.
    """
    check_callable("while_loop", cond_fun, body_fun)
    body, carry, structure = _trace_body("while_loop", lambda c: (body_fun(c), None), init_val, ())
    types, weak = list(map(type_of, carry)), list(map(is_weak, carry))
    test = Nested.trace(lambda *c: cond_fun(structure.unflatten(c)), types, weak)
    if test.types != [TensorType((), BOOL)]:
        found = ", ".join(map(str, test.types)) or "nothing"
        raise DTypeError(f"the condition of while_loop must give one boolean, not {found}")
    (test_graph, body_graph), captured = sharing_inputs(test, body)
    if not (carry or test_graph.has_effect or body_graph.has_effect):
        return structure.unflatten([])
    results = bind(control.while_loop, *carry, *captured, test=test_graph, body=body_graph)
    return structure.unflatten(results)


@in_a_trace
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, from `init`.

    It returns the last carry, and the `y`s stacked along a new first axis. All may be pytrees, and
    `f` must keep the carry's structure, shapes and dtypes. `length` is the number of trips, which
    is needed if `xs` is None. With `reverse` the trips run from the end, and each `y` still lies
    where its `x` does. JAX's `unroll` is ignored.

    Its gradient keeps each trip's carry, and recomputes the rest. Of an array that is updated by
    index, it keeps only the elements that were read.
    """
    check_callable("scan", f)
    arrays, structure = flatten_arrays(xs)
    lengths = [x.shape[:1] for x in arrays] + ([] if length is None else [as_shape(length)])
    if not lengths or not lengths[0] or any(other != lengths[0] for other in lengths):
        found = [*(str(type_of(x)) for x in arrays), f"length={length}"]
        raise ShapeError(f"scan needs one length for all of xs, got {', '.join(found)}")

    def body(carry: Any, *slices: Array) -> Any:
        pair = f(carry, structure.unflatten(slices))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ArgumentError("the function given to scan must return a pair (carry, y)")
        return tuple(pair)

    slices = [TensorType(x.shape[1:], x.dtype) for x in arrays]
    nested, carry, _ = _trace_body("scan", body, init, slices)
    # A carry that never changes is passed as a constant, of which a gradient keeps no copies.
    graph, operands = nested.graph, [*carry, *arrays, *nested.captured]
    fixed = {at for at in range(len(carry)) if graph.outputs[at] is graph.inputs[at]}
    order = sorted(range(len(operands)), key=fixed.__contains__)
    outputs = tuple(var for at, var in enumerate(graph.outputs) if at not in fixed)
    params = {
        "body": Graph(tuple(graph.inputs[at] for at in order), graph.nodes, outputs),
        "carried": len(carry) - len(fixed),
        "sliced": len(arrays),
        "length": lengths.pop()[0],
        "reverse": bool(reverse),
    }
    results = iter(
        bind(control.scan, *(operands[at] for at in order), **params)
        if outputs or graph.has_effect
        else ()
    )
    last, ys = nested.results.unflatten(
        [
            with_weak_type(carry[at], False) if at in fixed else next(results)
            for at in range(len(graph.outputs))
        ]
    )
    return last, ys


@in_a_trace
def fori_loop(
    lower: Array,
    upper: Array,
    body_fun: Callable[[Array, Any], Any],
    init_val: Any,
    *,
    unroll: int | bool | None = None,
) -> Any:
    """`for i in range(lower, upper): value = body_fun(i, value)`, from `init_val`.

    It returns the last value, whose structure, shapes and dtypes the body must keep. Bounds that
    are known while tracing make it a `scan`, which has a reverse-mode derivative, and traced ones
    make it a `while_loop`, which has none. JAX's `unroll` is ignored.
    """
    check_callable("fori_loop", body_fun)

    def step(pair: tuple[Array, Any]) -> tuple[Array, Any]:
        return snp.add(pair[0], 1), body_fun(*pair)

    start, stop = promote(lower, upper)
    if start.shape or stop.shape or start.dtype.kind not in "iu":
        raise DTypeError(
            f"fori_loop needs integer bounds, got {type_of(start)} and {type_of(stop)}"
        )
    start = with_weak_type(start, is_weak(lower) and is_weak(upper))
    if isinstance(lower, Tracer) or isinstance(upper, Tracer):
        return while_loop(lambda pair: pair[0] < stop, step, (start, init_val))[1]
    trips = at_least(as_size(upper, "a bound") - as_size(lower, "a bound"), 0)
    return scan(lambda pair, _: (step(pair), None), (start, init_val), length=trips)[0][1]
