"""`calibrate`: runs a function on the user's samples, to find the sites that must stay wide."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.jit.checking import widen_to_tolerance
from staged.jit.checking.samples import Batch, Sample
from staged.jit.function import CompiledFunction, arguments_for, as_compiled, tracing
from staged.jit.retrying import Retrying
from staged.precision.policy import Policy, as_policy
from staged.precision.rule import decide
from staged.precision.search import as_tolerance
from staged.precision.widening import Widening, warn


def function_and_policy(
    fn: Any, precision: str | Policy | None
) -> tuple[CompiledFunction[...], Policy]:
    """`precision` defaults to that of a compiled `fn`, and otherwise to "float16"."""
    function = as_compiled(fn)
    if precision is None:
        precision = function.policy if function.policy != Policy(None) else "float16"
    return function, as_policy(precision)


def calibrate(
    fn: Callable[..., Any],
    samples: Iterable[Any],
    *,
    tolerance: float = 1e-3,
    precision: str | Policy | None = None,
) -> Policy:
    """A policy under which `fn` is within `tolerance` of float32 on every sample.

    samples: each is a tuple of arguments, or else the one argument.
    tolerance: the relative L2 error allowed in each result.
    precision: where to start. It defaults to that of a compiled `fn`, and otherwise to "float16".

    It widens as few FLOPs as it can find in some tens of runs, on the target of a compiled `fn`.
    """
    limit = as_tolerance(tolerance)
    if not isinstance(samples, Iterable) or isinstance(samples, dict | str | np.ndarray):
        raise ArgumentError(
            f"samples is a {type(samples).__name__}", "Pass a list of tuples of arguments."
        )
    function, policy = function_and_policy(fn, precision)
    widening, batches, found = Widening(policy, "widen", limit), list[Batch](), []
    for sample in samples:
        arguments = arguments_for(function, sample if isinstance(sample, tuple) else (sample,), {})
        if (batch := next((x for x in batches if x.traced.fits(arguments)), None)) is None:
            traced = replace(tracing(function, arguments).at_fixed_sizes(), widening=widening)
            batches.append(batch := Batch(Retrying(traced), {}, [], compares_integers=True))
        found.append(Sample(batch, arguments.leaves))
    if not found:
        raise ArgumentError("calibrate needs at least one sample")
    warn((), widen_to_tolerance(found, limit).unmended)
    for batch in batches:  # Refuses samples whose graphs have other sites.
        decide(batch.traced.capture.graph, widening.current)
    return widening.current
