"""`custom_jvp`, `custom_vjp` and `checkpoint`: calls that say how they are to be differentiated.

A rule is traced along with the call, while what it closes over is still alive, and only within a
differentiation. Each rule has one differentiation fewer around it, so one that calls its own
function comes to an end.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import staged.numpy as snp
from staged.errors import ArgumentError
from staged.ir.tracing import (
    Array,
    Mode,
    bind,
    current_trace,
    is_tracing,
    replay,
    type_of,
    with_weak_type,
)
from staged.ops.calls import call
from staged.ops.operands import as_integers, is_weak
from staged.pytrees import trees
from staged.transforms.derivatives import zeros_if_none
from staged.transforms.functions import (
    Nested,
    check_callable,
    flatten_arrays,
    matching,
    sharing_inputs,
)
from staged.transforms.pullbacks import transposed


def _traced_within(
    modes: tuple[Mode, ...], function: Callable[..., Any], like: Sequence[Array]
) -> Nested:
    def within(*arrays: Array) -> Any:
        current_trace().differentiations = modes
        return function(*arrays)

    return Nested.trace(within, list(map(type_of, like)), list(map(is_weak, like)))


def _pair(returned: Any, rule: str, parts: str) -> Sequence[Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ArgumentError(f"{rule} must return a pair ({parts})")
    return returned


class _Custom:
    """A function with a rule of its own."""

    def __init__(
        self,
        fun: Callable[..., Any],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        check_callable(type(self).__name__, fun)
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._name = fun, str(getattr(fun, "__name__", type(fun).__name__))
        names = list(inspect.signature(fun).parameters) if nondiff_argnames else []
        if unknown := [name for name in nondiff_argnames if name not in names]:
            raise ArgumentError(f"the argument {unknown[0]!r} is not a parameter of {self._name}")
        numbers = as_integers(nondiff_argnums, "nondiff_argnums")
        self._fixed = sorted({*numbers, *map(names.index, nondiff_argnames)})
        self._rules: tuple[Callable[..., Any], ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (is_tracing() and current_trace().differentiations):
            return self._fun(*args, **kwargs)
        kind = type(self).__name__
        if not self._rules:
            raise ArgumentError(f"the {kind} {self._name} has no rule", f"Call its def{kind[-3:]}.")
        bound = inspect.signature(self._fun).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs or any(not 0 <= at < len(bound.args) for at in self._fixed):
            raise ArgumentError(
                f"the arguments of the {kind} {self._name} must all have positions, "
                f"among them nondiff_argnums={tuple(self._fixed)}"
            )
        varied = tuple(x for at, x in enumerate(bound.args) if at not in self._fixed)
        return self._bind([bound.args[at] for at in self._fixed], *flatten_arrays(varied))

    def _merged(self, fixed: Sequence[Any], varied: Sequence[Any]) -> list[Any]:
        args = list(varied)
        for at, x in zip(self._fixed, fixed, strict=True):
            args.insert(at, x)
        return args

    def _bind(self, fixed: list[Any], arrays: list[Array], structure: Any) -> Any:
        raise NotImplementedError

    def _call(self, given: list[Array], varied: int, body: Nested, **rules: Nested) -> Any:
        (graph, *others), captured = sharing_inputs(body, *rules.values())
        counts = {"varied": varied, "given": len(given), "closed": len(body.captured)}
        graphs = dict(zip(rules, others, strict=True))
        results = bind(call, *given, *captured, name=self._name, body=graph, **counts, **graphs)
        return body.results.unflatten(results)


class custom_jvp(_Custom):
    """`fun`, with a forward derivative of your own. Reverse mode transposes that.

    The arguments in `nondiff_argnums` or `nondiff_argnames` may be any Python values, and come
    first in the rule's own. `fun` may not close over a value that is being differentiated.
    """

    def defjvp(self, jvp: Callable[..., Any], symbolic_zeros: bool = False) -> Callable[..., Any]:
        """Sets the rule `jvp(primals, tangents)`, which gives the result and its tangent.

        It must be linear in the tangents, and may call the function itself. Zeros are always
        arrays.
        """
        _refuse_symbolic(symbolic_zeros)
        check_callable("defjvp", jvp)
        self._rules = (jvp,)
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """Sets a rule `jvp(tangent, result, *primals)` for each argument, or None for zero."""
        if self._fixed:
            raise ArgumentError("defjvps cannot be used with nondiff_argnums", "Use defjvp.")

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            result = self(*primals)
            pairs = zip(jvps, tangents, strict=False)
            terms = [trees.flatten(rule(t, result, *primals))[0] for rule, t in pairs if rule]
            leaves, structure = flatten_arrays(result)
            sums = (sum(its, snp.zeros_like(x)) for x, *its in zip(leaves, *terms, strict=True))
            return result, structure.unflatten(sums)

        self.defjvp(jvp)

    def _bind(self, fixed: list[Any], arrays: list[Array], structure: Any) -> Any:
        def value(*primals: Array) -> Any:
            return self._fun(*self._merged(fixed, structure.unflatten(primals)))

        body, subject = _traced_within((), value, arrays), f"the rule of {self._name}"

        def tangent(*both: Array) -> list[Array]:
            halves = both[: len(arrays)], both[len(arrays) :]
            found = self._rules[0](*fixed, *map(structure.unflatten, halves))
            _, slopes = _pair(found, subject, "result, tangent")
            leaves = matching(slopes, body.results.structure, body.types, f"tangent from {subject}")
            return list(map(zeros_if_none, leaves, body.types))

        rule = _traced_within(current_trace().differentiations[:-1], tangent, arrays * 2)
        return self._call(arrays, len(arrays), body, tangent=rule)


class custom_vjp(_Custom):
    """`fun`, with a reverse derivative of your own. `jvp` and `jacfwd` refuse it.

    The arguments in `nondiff_argnums` or `nondiff_argnames` may be any Python values, and come
    first in those of `bwd`. `fun` may not close over a value that is being differentiated.
    """

    def defvjp(
        self, fwd: Callable[..., Any], bwd: Callable[..., Any], symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:  # fmt: skip
        """`fwd(*args)` gives the result and some residuals, and takes the function's place.

        `bwd(residuals, cotangent)` gives a tuple with each argument's cotangent, or None for zero.
        Zeros are always arrays, and `optimize_remat` is ignored.
        """
        _refuse_symbolic(symbolic_zeros)
        check_callable("defvjp", fwd, bwd)
        self._rules = fwd, bwd

    def _bind(self, fixed: list[Any], arrays: list[Array], structure: Any) -> Any:
        (fwd, bwd), (*modes, innermost) = self._rules, current_trace().differentiations

        modes = [Mode.FORWARD_OVER_RULE if mode is Mode.FORWARD else mode for mode in modes]

        def forwards(*primals: Array) -> Any:
            found = fwd(*self._merged(fixed, structure.unflatten(primals)))
            return tuple(_pair(found, f"the fwd rule of {self._name}", "result, residuals"))

        first = _traced_within(tuple(modes), forwards, arrays)
        given = [*arrays, *replay(first.graph, [*arrays, *first.captured])]

        def result(*values: Array) -> Any:
            for x in first.captured:  # So that differentiating one of these is refused.
                current_trace().var_of(x)
            return first.results.unflatten(values[len(arrays) :])[0]

        body, own_types = _traced_within((), result, given), list(map(type_of, arrays))
        outputs = [zeros_if_none(None, type) for type in body.types]

        def cotangent(*values: Array) -> list[Array]:
            _, residuals = first.results.unflatten(values[len(arrays) : len(given)])
            found = bwd(*fixed, residuals, body.results.unflatten(values[len(given) :]))
            found = tuple(found) if isinstance(found, list) else found
            leaves = matching(
                found, structure, own_types, f"cotangents from the bwd rule of {self._name}"
            )
            return list(map(zeros_if_none, leaves, own_types))

        rules = {"cotangent": _traced_within(tuple(modes), cotangent, [*given, *outputs])}

        def tangent(*values: Array) -> list[Array]:
            graph, closed = rules["cotangent"].graph, rules["cotangent"].captured
            found = transposed(
                lambda *its: replay(graph, [*values[: len(given)], *its, *closed]),
                body.types,
                values[len(given) :],
            )
            return list(map(zeros_if_none, found, body.types))

        if innermost is not Mode.FORWARD and Mode.FORWARD_OVER_RULE in (*modes, innermost):
            rules["tangent"] = _traced_within((), tangent, [*given, *arrays])
        return self._call(given, len(arrays), body, **rules)


def _refuse_symbolic(symbolic_zeros: bool) -> None:
    if symbolic_zeros:
        raise ArgumentError("symbolic_zeros=True is not supported", "A rule gets arrays of zeros.")


def checkpoint(
    fun: Callable[..., Any], *, prevent_cse: bool = True, policy: Any = None,
    static_argnums: int | Sequence[int] = (),
) -> Callable[..., Any]:  # fmt: skip
    """`fun`, whose gradient keeps only its arguments, and computes the rest again on the way back.

    Arguments that are not traced arrays stay Python values, so `static_argnums` is not needed. It
    is ignored, as are `prevent_cse` and `policy`.
    """
    check_callable("checkpoint", fun)

    @functools.wraps(fun, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not (is_tracing() and Mode.REVERSE in current_trace().differentiations):
            return fun(*args, **kwargs)
        body = Nested.trace(lambda: fun(*args, **kwargs), ())
        results = bind(call, *body.captured, name="checkpoint", body=body.graph, recomputed=True)
        return body.results.unflatten(list(map(with_weak_type, results, body.weak)))

    return recomputed
