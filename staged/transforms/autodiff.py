"""`grad`, `value_and_grad`, `jvp`, `vjp` and `stop_gradient`, with JAX's signatures."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import staged.numpy as snp
from staged.errors import ArgumentError, DTypeError, ShapeError
from staged.ir import dtypes
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import (
    Array,
    Mode,
    Tracer,
    as_traced,
    bind,
    current_trace,
    outermost_trace,
    replay,
    snapshot,
    type_of,
    with_weak_type,
)
from staged.ops import elementwise
from staged.ops.operands import as_integers, is_several, is_weak
from staged.pytrees import trees
from staged.transforms.derivatives import push_forward, zeros_if_none
from staged.transforms.functions import Nested, check_callable, flatten_arrays, in_a_trace, matching
from staged.transforms.pullbacks import pull_back


def stop_gradient(x: Any) -> Any:
    """`x`, a pytree, with the same values and a derivative of zero."""

    def stopped(leaf: Any) -> Any:
        if not isinstance(leaf, Tracer):
            return leaf
        return with_weak_type(bind(elementwise.stop_gradient, leaf), leaf.weak_type)

    return trees.map_leaves(stopped, x)


class _Linearised:
    """A function traced at `primals`, ready to evaluate or to differentiate.

    With `has_aux`, the function returns a pair (value, aux).
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        primals: Sequence[Any],
        has_aux: bool,
        mode: Mode = Mode.REVERSE,
    ) -> None:
        leaves, self.structure = flatten_arrays(tuple(primals))

        def flat(*arrays: Array) -> Any:
            current_trace().differentiations += (mode,)
            returned = fun(*self.structure.unflatten(arrays))
            if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
                raise ArgumentError(
                    "with has_aux=True, the function must return a pair (value, aux)"
                )
            value, aux = returned if has_aux else (returned, None)
            arrays_only, structure = flatten_arrays(value)
            return structure.unflatten(arrays_only), aux

        self.nested = Nested.trace(flat, list(map(type_of, leaves)), list(map(is_weak, leaves)))
        self.types = [var.type for var in self.nested.graph.inputs[: len(leaves)]]
        self.operands = [*leaves, *map(as_traced, self.nested.captured)]
        self.value_structure = self.nested.results.structure.children()[0]
        self.value_types = self.nested.types[: self.value_structure.num_leaves]

    def evaluate(self) -> Any:
        return self.nested.results.unflatten(replay(self.nested.graph, self.operands))

    def pull_back(self, operands: Sequence[Array], cotangent: Any) -> Any:
        graph, count = self.nested.graph, len(self.types)
        given = matching(cotangent, self.value_structure, self.value_types, "cotangent")
        given += [None] * (len(graph.outputs) - len(given))
        found = pull_back(graph, operands, given, [at < count for at in range(len(operands))])
        return self.structure.unflatten(map(zeros_if_none, found, self.types))


@in_a_trace
def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> Any:
    """Forward mode: `fun(*primals)`, and its derivative in the direction of `tangents`.

    `primals` and `tangents` are tuples of pytrees, alike in structure, shapes and float dtypes. The
    tangent of an integer argument is ignored, and that of an integer result is integer zeros, where
    JAX has `float0`. With `has_aux`, `fun` returns (value, aux), and the result is (value, tangent,
    aux).
    """
    check_callable("jvp", fun)
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise ArgumentError("jvp takes its primals and tangents as tuples, such as (x,) and (dx,)")
    at = _Linearised(fun, primals, has_aux, Mode.FORWARD)
    given = matching(tuple(tangents), at.structure, at.types, "tangents")
    given += [None] * len(at.nested.captured)
    results, found = push_forward(at.nested.graph, at.operands, given)
    value, aux = at.nested.results.unflatten(results)
    tangent = at.value_structure.unflatten(map(zeros_if_none, found, at.value_types))
    return (value, tangent, aux) if has_aux else (value, tangent)


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """Reverse mode: `fun(*primals)`, and a function that pulls a cotangent back through it.

    That function takes a pytree like the value, and returns a tuple with a cotangent for each of
    `primals`. An integer's is integer zeros, where JAX has `float0`. With `has_aux`, `fun` returns
    (value, aux), and the result is (value, function, aux).
    """
    check_callable("vjp", fun)
    traced: list[Any] = []

    @in_a_trace
    def evaluate() -> Any:
        at = _Linearised(fun, primals, has_aux)
        traced.extend((at, outermost_trace().runner))
        return at.evaluate(), at.operands

    (value, aux), operands = evaluate()
    at, runner = traced
    operands = [x if isinstance(x, Tracer) else snapshot(x) for x in operands]

    @in_a_trace
    def pullback(cotangent: Any) -> Any:
        outermost_trace().runner = outermost_trace().runner or runner
        return at.pull_back(list(map(as_traced, operands)), cotangent)

    return (value, pullback, aux) if has_aux else (value, pullback)


def chosen_arguments(
    fun: Callable[..., Any], argnums: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`fun` as a function of the arguments in `argnums` alone, and those."""
    positions = as_integers(argnums, "argnums")
    if not all(-len(args) <= at < len(args) for at in positions):
        raise ArgumentError(f"argnums={argnums}, but there are {len(args)} positional arguments")
    if len({at % len(args) for at in positions}) != len(positions):
        raise ArgumentError(f"argnums={argnums} names an argument twice")

    def of_chosen(*chosen: Any) -> Any:
        full = list(args)
        for position, value in zip(positions, chosen, strict=True):
            full[position] = value
        return fun(*full, **kwargs)

    return of_chosen, tuple(args[position] for position in positions)


def check_inexact(
    name: str,
    seeded: Iterable[TensorType],
    others: Iterable[TensorType],
    role: str,
    holomorphic: bool,
) -> None:
    """The `seeded` side gets ones. Were it complex, those would miss its imaginary direction."""
    for type in (*(seeded := list(seeded)), *others):
        if not dtypes.is_inexact(type.dtype):
            raise DTypeError(f"{name} needs float arguments and a float result, got {type}")
        if holomorphic and not dtypes.is_complex(type.dtype):
            raise DTypeError(f"with holomorphic=True, {name} needs complex numbers, got {type}")
        if not holomorphic and dtypes.is_complex(type.dtype) and type in seeded:
            raise DTypeError(
                f"{name} needs real {role}, got {type}",
                "Pass holomorphic=True if the function is so, or use jvp or vjp.",
            )


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """As `grad`, but the function returns (value, gradient), or ((value, aux), gradient)."""
    check_callable("grad", fun)
    as_integers(argnums, "argnums")  # Refuses a wrong one now, and not at the first call.

    @functools.wraps(fun, updated=())
    @in_a_trace
    def transformed(*args: Any, **kwargs: Any) -> Any:
        at = _Linearised(*chosen_arguments(fun, argnums, args, kwargs), has_aux)
        check_inexact("grad", at.value_types, at.types, "results", holomorphic)
        if not at.value_structure.is_leaf() or at.value_types[0].shape:
            found = ", ".join(map(str, at.value_types)) or "nothing"
            raise ShapeError(f"grad needs one scalar result, got {found}", "Sum it, or use vjp.")
        (value, aux), seed = at.evaluate(), snp.ones((), at.value_types[0].dtype)
        gradients = at.pull_back(at.operands, seed)
        gradients = gradients if is_several(argnums) else gradients[0]
        return ((value, aux) if has_aux else value), gradients

    return transformed


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """A function that takes the arguments of `fun`, and returns the gradient of its scalar result.

    `argnums` is the position of a pytree of floats, whose structure the gradient has. A sequence of
    positions gives a tuple of gradients. With `has_aux`, `fun` returns (value, aux), and the result
    is (gradient, aux). The gradient by a complex argument is the conjugate of the steepest
    ascent, as in JAX. A complex result needs `holomorphic`.

    Unlike in JAX, `fun` is always traced, so it cannot use Python's `if` on the values being
    differentiated. Outside `compile` it is traced again at each call.
    """
    both = value_and_grad(fun, argnums, has_aux, holomorphic)

    @functools.wraps(fun, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return transformed
