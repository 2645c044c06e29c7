"""`precision_report` and `calibrate`: they judge a precision on the user's own data."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from staged import trees
from staged.api import CompiledFunction, compile
from staged.arguments import Arguments
from staged.errors import ArgumentError
from staged.frozen import freeze
from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph, Var
from staged.ir.interpreter import interpret
from staged.ir.tracing import replay
from staged.loading import input_array
from staged.ops.guard import range_of
from staged.precision.calibration import sites_to_widen, with_switches
from staged.precision.guard import Guard
from staged.precision.measuring import measure, relative_error
from staged.precision.narrowing import Narrowing
from staged.precision.policy import Policy, as_policy, widened
from staged.precision.report import OutputReport, PrecisionReport, site_report
from staged.precision.rule import Decided, decide
from staged.precision.widening import Widening
from staged.stages import Traced


def _subject(fn: Any, precision: str | Policy | None) -> tuple[CompiledFunction[...], Policy]:
    function = fn if isinstance(fn, CompiledFunction) else compile(fn)
    if precision is None:
        precision = function.policy if function.policy != Policy(None) else "float16"
    return function, as_policy(precision)


def _inputs(traced: Traced, arguments: Arguments) -> list[NDArray]:
    capture = traced._capture
    leaves = [*arguments.leaves, capture.closed_over]
    return [input_array(capture, leaves, var) for var in capture.graph.inputs]


def precision_report(
    fn: Callable[..., Any], /, *args: Any, precision: str | Policy | None = None, **kwargs: Any
) -> PrecisionReport:
    """What a precision does to `fn` on these arguments, site by site and for each result.

    `precision` defaults to that of a compiled `fn`, and otherwise to "float16". The graph runs in
    the NumPy interpreter, so no device is needed, and neither `fn` nor its arguments change.
    """
    function, policy = _subject(fn, precision)
    arguments = Arguments(function._parameters, args, kwargs)
    traced = function._trace(arguments)
    capture, arrays = traced._capture, _inputs(traced, arguments)
    decided = decide(capture.graph, policy)
    narrow = dtypes.bfloat16() if policy.dtype == "bfloat16" else dtypes.FLOAT16
    measured, expected = measure(decided.graph, capture.frozen, arrays, narrow)

    is_guarded = traced._widening.on_overflow != "ignore"
    outside = [
        site.name
        for site in decided.sites
        if is_guarded and site.is_narrowed
        if (found := measured.get(site.name))
        if found.high >= range_of(found.dtype).high or found.low < range_of(found.dtype).low
    ]
    policy = widened(policy, outside, decided.site_count)
    narrowing = Guard() if is_guarded else Narrowing()
    actual = interpret(narrowing.graph(decide(capture.graph, policy).graph, capture.frozen), arrays)

    names = enumerate(trees.leaf_names(capture.results.structure, "result"))
    outputs = [
        OutputReport(name, str(var.type), relative_error(got, wanted))
        for name, var, got, wanted in zip(
            (name for at, name in names if at not in capture.results.static),
            capture.graph.outputs,
            actual,
            expected,
            strict=True,
        )
    ]
    sites = [site_report(s, measured.get(s.name), s.name in outside) for s in decided.sites]
    title = f"{getattr(function, '__name__', 'function')} in {policy.dtype or 'its own dtypes'}"
    return PrecisionReport(title, policy, tuple(sites), tuple(outputs))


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
    if isinstance(tolerance, bool) or not (isinstance(tolerance, numbers.Real) and tolerance > 0):
        raise ArgumentError(f"tolerance={tolerance!r} is not a positive number")
    function, policy = _subject(fn, precision)
    trials = _Trials(function, samples)
    # Each round starts with the real thing: the guard has its say, and the search is checked.
    while True:
        policy, error = trials.guarded_run(policy)
        if error <= tolerance:
            return policy
        decided = [decide(batch.graph, policy) for batch in trials.batches]
        flops: dict[str, int] = {}
        for site in (site for its in decided for site in its.sites):
            if site.is_narrowed:
                flops[site.name] = flops.get(site.name, 0) + site.flops
        if not flops:
            raise ArgumentError(
                f"with every site in float32 the error is {error:.1e}, above {tolerance:.1e}"
            )
        chosen = sites_to_widen(flops, trials.switched(decided, list(flops)), float(tolerance))
        chosen = chosen or [min(flops, key=flops.__getitem__)]
        policy = widened(policy, chosen, decided[0].site_count)


class _Batch:
    """Samples that have one signature. Frozen weights that they share are packed once."""

    def __init__(self, traced: Traced, samples: list[list[NDArray]]) -> None:
        self.graph, self._target = traced._capture.graph, traced._target
        self._frozen = traced._capture.frozen
        self._varying = [var for var in self.graph.inputs if var not in self._frozen]
        shared: dict[tuple[int, ...], Any] = {}
        self._samples = []
        for sample in samples:
            arrays = dict(zip(self.graph.inputs, sample, strict=True))
            weights = [arrays[var] for var in self._frozen]
            if (key := tuple(map(id, weights))) not in shared:
                shared[key] = freeze(weights)
            self._samples.append((shared[key], [arrays[var] for var in self._varying]))
        # By site, so as to overrule what an inner function has decided for itself.
        decided = decide(self.graph, Policy("float32"))
        wide = widened(Policy("float32"), [s.name for s in decided.sites], decided.site_count)
        #: Kept, so that its packed weights serve the trials too.
        self._exact = self.compiled(self.graph, wide, "ignore")
        self._expected = [self._exact(*sample, []) for sample in self._samples]

    def compiled(self, graph: Graph, policy: Policy, on_overflow: str) -> CompiledFunction[...]:
        def run(weights: list[Any], varying: list[Any], more: list[Any]) -> Any:
            given: dict[Var, Any] = dict(zip(self._frozen, weights, strict=True))
            given.update(zip(self._varying, varying, strict=True))
            return replay(graph, [*(given[var] for var in self.graph.inputs), *more])

        function = compile(run, target=self._target)
        function._cache.widening = Widening(policy, on_overflow, warns=False)
        return function

    def error(self, function: CompiledFunction[...], *more: NDArray) -> float:
        return max(
            (
                relative_error(got, wanted)
                for sample, expected in zip(self._samples, self._expected, strict=True)
                for got, wanted in zip(function(*sample, list(more)), expected, strict=True)
            ),
            default=0.0,
        )


class _Trials:
    def __init__(self, function: CompiledFunction[...], samples: Iterable[Any]) -> None:
        if not isinstance(samples, Iterable) or isinstance(samples, dict | str | np.ndarray):
            raise ArgumentError(
                f"samples is a {type(samples).__name__}", "Pass a list of tuples of arguments."
            )
        found: list[tuple[Traced, list[list[NDArray]]]] = []
        for sample in samples:
            args = sample if isinstance(sample, tuple) else (sample,)
            arguments = Arguments(function._parameters, args, {})
            if not any(traced._fits(arguments) for traced, _ in found):
                found.append((function._trace(arguments), []))
            traced, arrays = next(pair for pair in found if pair[0]._fits(arguments))
            arrays.append(_inputs(traced, arguments))
        if not found:
            raise ArgumentError("calibrate needs at least one sample")
        self.batches = [_Batch(*pair) for pair in found]

    def guarded_run(self, policy: Policy) -> tuple[Policy, float]:
        """The policy with what the guard has widened, and the worst error."""
        worst = 0.0
        for batch in self.batches:
            function = batch.compiled(batch.graph, policy, "widen")
            worst = max(worst, batch.error(function))
            if function.policy != policy:  # Earlier samples ran under another.
                return self.guarded_run(function.policy)
        return policy, worst

    def switched(
        self, decided: Sequence[Decided], sites: list[str]
    ) -> Callable[[Collection[str]], float]:
        functions = [
            batch.compiled(with_switches(its.graph, sites), Policy(None), "ignore")
            for batch, its in zip(self.batches, decided, strict=True)
        ]

        def error_of(narrow: Collection[str]) -> float:
            switches = np.array([site in narrow for site in sites])
            pairs = zip(self.batches, functions, strict=True)
            return max(batch.error(function, switches) for batch, function in pairs)

        return error_of
