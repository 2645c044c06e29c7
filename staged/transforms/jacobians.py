"""`jacfwd`, `jacrev` and `hessian`: a derivative for each element of a basis, under `vmap`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import staged.numpy as snp
from staged.ir.tracing import Array, type_of
from staged.ops.operands import is_several
from staged.transforms.autodiff import check_inexact, chosen_arguments, jvp, vjp
from staged.transforms.batching import vmap
from staged.transforms.functions import check_callable, flatten_arrays, in_a_trace

#: (function, primals) -> the results' structure, the blocks by result and then by primal, and aux.
_Blocks = Callable[[Callable[..., Any], tuple[Any, ...], bool], tuple[Any, list[list[Array]], Any]]


def _basis(tree: Any) -> tuple[Any, list[slice]]:
    """A stack of trees that each hold a single 1, and the part of it that belongs to each leaf."""
    leaves, structure = flatten_arrays(tree)
    edges = list(itertools.accumulate((x.size for x in leaves), initial=0))
    stacks = (
        snp.eye(edges[-1], x.size, -start, x.dtype).reshape(edges[-1], *x.shape)
        for x, start in zip(leaves, edges, strict=False)
    )
    return structure.unflatten(stacks), list(itertools.starmap(slice, itertools.pairwise(edges)))


def _forwards(function: Callable[..., Any], primals: tuple[Any, ...], holomorphic: bool) -> Any:
    (basis, parts), (inputs, _) = _basis(primals), flatten_arrays(primals)
    push = vmap(lambda t: jvp(function, primals, t, has_aux=True)[1:], out_axes=(-1, None))
    slopes, aux = push(basis)
    leaves, structure = flatten_arrays(slopes)
    check_inexact(
        "jacfwd",
        map(type_of, inputs),
        map(type_of, leaves) if holomorphic else (),
        "arguments",
        holomorphic,
    )
    blocks = [
        [
            y[..., part].reshape((*y.shape[:-1], *x.shape))
            for x, part in zip(inputs, parts, strict=True)
        ]
        for y in leaves
    ]
    return structure, blocks, aux


def _backwards(function: Callable[..., Any], primals: tuple[Any, ...], holomorphic: bool) -> Any:
    value, pull, aux = vjp(function, *primals, has_aux=True)
    (basis, parts), (outputs, structure) = _basis(value), flatten_arrays(value)
    check_inexact(
        "jacrev",
        map(type_of, outputs),
        map(type_of, flatten_arrays(primals)[0]),
        "results",
        holomorphic,
    )
    leaves, _ = flatten_arrays(vmap(pull)(basis))
    blocks = [
        [x[part].reshape((*y.shape, *x.shape[1:])) for x in leaves]
        for y, part in zip(outputs, parts, strict=True)
    ]
    return structure, blocks, aux


def _jacobian(
    blocks_of: _Blocks, fun: Callable[..., Any], argnums: Any, has_aux: bool, holomorphic: bool
) -> Callable[..., Any]:
    check_callable("a Jacobian", fun)

    @functools.wraps(fun, updated=())
    @in_a_trace
    def transformed(*args: Any, **kwargs: Any) -> Any:
        of_chosen, primals = chosen_arguments(fun, argnums, args, kwargs)
        function = of_chosen if has_aux else lambda *chosen: (of_chosen(*chosen), None)
        outer, blocks, aux = blocks_of(function, primals, holomorphic)
        _, inner = flatten_arrays(primals if is_several(argnums) else primals[0])
        jacobian = outer.unflatten(map(inner.unflatten, blocks))
        return (jacobian, aux) if has_aux else jacobian

    return transformed


def jacfwd(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """A function that gives the Jacobian of `fun` by forward mode, which suits few arguments.

    It has the structure of the result, and within each leaf that of the argument. A block has the
    result's axes and then the argument's. The options are those of `grad`.
    """
    return _jacobian(_forwards, fun, argnums, has_aux, holomorphic)


def jacrev(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """As `jacfwd`, but by reverse mode, which suits few results."""
    return _jacobian(_backwards, fun, argnums, has_aux, holomorphic)


def hessian(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """A function that gives the second derivatives of `fun`: `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
