"""Loops and branches, as nodes with nested graphs. The last operands are what those close over.

They are pinned: even on frozen values they run as generated code, and not in the interpreter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from staged.errors import InternalError
from staged.ir.dtypes import BOOL, NDArray
from staged.ir.graph import Graph, Var
from staged.ir.interpreter import interpret
from staged.ir.primitive import Kind, Primitive
from staged.ir.sizes import Symbol, most, substituted, symbols_in
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind, is_tracing, trace_function

#: What evaluates a nested graph.
_Run = Callable[[Graph, Sequence[NDArray]], list[NDArray]]
_FLAG = TensorType((), BOOL)


def _types(variables: Sequence[Var]) -> list[TensorType]:
    return [var.type for var in variables]


def _require(name: str, *pairs: tuple[Sequence[TensorType], Sequence[Var]]) -> None:
    if any(list(types) != _types(variables) for types, variables in pairs):
        raise InternalError(f"the operands of {name} do not match its nested graphs")


# cond(flag, *operands)


def _cond_type(
    flag: TensorType, *types: TensorType, on_true: Graph, on_false: Graph
) -> list[TensorType]:
    results = _types(on_true.outputs)
    _require("cond", (types, on_true.inputs), (types, on_false.inputs), (results, on_false.outputs))
    return results


cond = Primitive(
    "cond",
    Kind.CALL,
    _cond_type,
    lambda flag, *arrays, on_true, on_false, run=interpret: run(
        on_true if flag else on_false, arrays
    ),
    several_results=True,
    pinned=True,
)


# while(*carried, *constants): `test` and `body` take all the operands.


def _while_type(*types: TensorType, test: Graph, body: Graph) -> Sequence[TensorType]:
    carried = types[: len(body.outputs)]
    _require(
        "while",
        (types, test.inputs),
        (types, body.inputs),
        (carried, body.outputs),
        ([_FLAG], test.outputs),
    )
    return carried


def _while(*arrays: NDArray, test: Graph, body: Graph, run: _Run = interpret) -> list[NDArray]:
    values, count = list(arrays), len(body.outputs)
    while run(test, values)[0]:
        values[:count] = run(body, values)
    return values[:count]


while_loop = Primitive("while", Kind.CALL, _while_type, _while, several_results=True, pinned=True)


# scan(*carried, *sliced, *constants) -> (*carried, *stacked)


def _scan_type(
    *types: TensorType, body: Graph, carried: int, sliced: int, length: int, reverse: bool
) -> list[TensorType]:
    def stacked(variables: Sequence[Var]) -> list[TensorType]:
        return [TensorType((length, *var.type.shape), var.type.dtype) for var in variables]

    stop = carried + sliced
    _require("scan", (types[:carried], body.outputs[:carried]))
    _require("scan", (types[:carried] + types[stop:], body.inputs[:carried] + body.inputs[stop:]))
    if list(types[carried:stop]) != stacked(body.inputs[carried:stop]):
        raise InternalError("the sliced operands of scan do not match its body")
    return [*types[:carried], *stacked(body.outputs[carried:])]


def _scan(
    *arrays: NDArray,
    body: Graph,
    carried: int,
    sliced: int,
    length: int,
    reverse: bool,
    run: _Run = interpret,
) -> list[NDArray]:
    state, stop = list(arrays[:carried]), carried + sliced
    stacks = [np.empty((length, *v.type.shape), v.type.dtype) for v in body.outputs[carried:]]
    for step in range(length)[:: -1 if reverse else 1]:
        slices = [array[step, ...] for array in arrays[carried:stop]]
        results = run(body, [*state, *slices, *arrays[stop:]])
        state = results[:carried]
        for stack, result in zip(stacks, results[carried:], strict=True):
            stack[step] = result
    return [*state, *stacks]


scan = Primitive("scan", Kind.CALL, _scan_type, _scan, several_results=True, pinned=True)


# sized(count, *operands): `body` with the symbol in `size` set to `count`. No result's type has it.


def _sized_type(count: TensorType, *types: TensorType, size: int, body: Graph) -> list[TensorType]:
    _require("sized", (types, body.inputs))
    return _types(body.outputs)


def _sized(
    count: NDArray, *arrays: NDArray, size: int, body: Graph, run: _Run = interpret
) -> list[NDArray]:
    return run(substituted(body, dict.fromkeys(symbols_in(size), int(count))), arrays)


sized = Primitive("sized", Kind.CALL, _sized_type, _sized, several_results=True)


def with_size(count: Array, limit: int, function: Callable[[int], Sequence[Array]]) -> list[Array]:
    """`function(size)`, for a size that is the value of the int32 `count`, from 1 to `limit`.

    `function` must give the same results for any larger size, since `vmap` takes the largest.
    """
    if not is_tracing() or most(limit) <= 1:
        return list(function(limit if is_tracing() else int(count)))
    return bind_sized(count, Symbol("used", 1, most(limit), limit).size, function)


def bind_sized(count: Array, size: int, function: Callable[[int], Sequence[Array]]) -> list[Array]:
    body, captured = trace_function(lambda: function(size), ())
    return list(bind(sized, count, *captured, size=size, body=body))
