"""Traces a Python function of pytrees into a flat graph, and records how to feed it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from staged.errors.source import user_line
from staged.ir.dtypes import DType, NDArray, Shape
from staged.ir.graph import Graph, Var
from staged.ir.interpreter import Argument
from staged.ir.sizes import Symbol, symbols_in
from staged.ir.sizes.asking import escaped
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Trace, Tracer, type_of
from staged.jit.arguments import Arguments, Feed, Static
from staged.jit.coverage import Coverage
from staged.jit.findings import Findings, Progress
from staged.jit.unknowns import Asked
from staged.ops.operands import is_weak, number_as, number_dtype
from staged.passes.printing import with_printed_results
from staged.pytrees import trees
from staged.pytrees.frozen import Frozen, contents, freeze
from staged.pytrees.leaves import is_static
from staged.pytrees.results import Results
from staged.runtime.device_array import DeviceArray
from staged.support.deferred import DeferredArray
from staged.support.host import check_memory


@dataclass(frozen=True)
class Capture:
    """A function's flat graph, with where each input is found among a call's leaves."""

    #: The function's name, for messages.
    name: str
    graph: Graph
    feeds: dict[Var, Feed]
    #: The arrays that the function closed over. Feeds find them after the call's own leaves.
    closed_over: Frozen
    results: Results
    donated: list[Var]
    #: Which of the call's leaves are frozen trees.
    frozen_leaves: list[int]
    #: Array arguments whose values were read while tracing, and so have joined the signature.
    static_feeds: tuple[Feed, ...]
    #: If sizes vary, which calls it serves.
    coverage: Coverage | None = None
    #: If sizes depend on data, what they must be.
    findings: Findings | None = None
    #: Whether the call's random key follows its leaves.
    is_random: bool = False
    #: Whether it is only for the data of the call that was traced.
    is_pinned: bool = False
    #: What ended the trace early, perhaps because a size was guessed. It then has only counts.
    failure: Exception | None = None

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        found = self.findings.origins(self.findings.sizes) if self.findings else ()
        return *(self.coverage.symbols if self.coverage else ()), *found

    def sizes(self, leaves: Sequence[Any], results: Sequence[Any] = ()) -> dict[Symbol, int]:
        """The value of each symbol in a call. Those that depend on data need its flat results."""
        given = self.coverage.sizes(leaves) if self.coverage else ()
        if self.findings and results:
            found = {key: int(results[at]) for key, at in self.findings.positions.items()}
            given = tuple(Progress(self.findings, found).values(given, found) or ())
        return dict(zip(self.symbols, given, strict=False))

    @property
    def has_unknowns(self) -> bool:
        """Whether a call needs more than its arguments' leaves."""
        return self.is_random or self.findings is not None

    def leaves(self, arguments: Arguments) -> list[Any]:
        """What its inputs are fed from in a call."""
        return [*arguments.leaves, arguments.entropy] if self.is_random else arguments.leaves

    @property
    def frozen(self) -> list[Var]:
        return [var for var, feed in self.feeds.items() if feed.within is not None]

    def locate(self, var: Var, leaves: Sequence[Any]) -> tuple[Any, int | None]:
        """The leaf that an input comes from, and its position within it if that is frozen."""
        position, within = self.feeds[var]
        return leaves[position] if position < len(leaves) else self.closed_over, within

    def arrays(self, inputs: Iterable[Var], leaves: Sequence[Any]) -> list[Argument]:
        """The values that these inputs have in a call. Deferred ones are not read."""
        found = ((*self.locate(var, leaves), var.type.dtype) for var in inputs)
        values = ((x if at is None else contents(x).leaves[at], dtype) for x, at, dtype in found)
        return [x if isinstance(x, DeferredArray) else as_buffer(x, dtype) for x, dtype in values]


def as_buffer(leaf: Any, dtype: DType) -> NDArray:
    """A leaf as generated code reads it: row-major and aligned. A number takes `dtype`."""
    if not isinstance(leaf, np.ndarray):
        return np.asarray(leaf) if isinstance(leaf, DeviceArray) else number_as(leaf, dtype)
    flags = leaf.flags
    if flags.c_contiguous and flags.aligned:
        return leaf
    check_memory(leaf.nbytes, "a row-major copy of an argument")
    return leaf.copy()


def capture(
    function: Callable[..., Any],
    arguments: Arguments,
    shapes: Mapping[int, Shape] = {},
    asked: Asked | None = None,
) -> Capture:
    """Traces `function`. `shapes` has the symbolic shapes of some leaves, by their positions.

    Without `asked`, no size may depend on data, and no number be random from call to call.
    """
    feeds: dict[Var, Feed] = {}
    static: set[Feed] = set()

    # Not recursive: a closure that names itself would keep the arguments until a collection.
    def thawed(leaf: Any, name: str, feed: Feed) -> Any:
        if not isinstance(leaf, Frozen):
            return stand_in(leaf, name, feed)
        names = enumerate(trees.leaf_names(contents(leaf).structure, name))
        inner = [stand_in(contents(leaf).leaves[at], its, Feed(feed.leaf, at)) for at, its in names]
        return contents(leaf).structure.unflatten(inner)

    def stand_in(leaf: Any, name: str, feed: Feed) -> Any:
        if isinstance(leaf, Static) or is_static(leaf):
            return leaf.value if isinstance(leaf, Static) else leaf
        if isinstance(leaf, np.ndarray | DeviceArray | DeferredArray):
            type = TensorType(shapes.get(feed.leaf, leaf.shape), leaf.dtype)
            return Tracer(trace, new_input(type, name, feed), source)
        inputs: dict[DType, Var] = {}

        def as_input(dtype: DType) -> Var:
            if dtype not in inputs:
                inputs[dtype] = new_input(TensorType((), dtype), name, feed)
            return inputs[dtype]

        var = as_input(number_dtype(leaf))
        return Tracer(
            trace, var, source, is_weak(leaf), lambda d: Tracer(trace, as_input(d), source)
        )

    def new_input(type: TensorType, name: str, feed: Feed) -> Var:
        var = trace.new_input(type, name)
        feeds[var], trace.readers[var] = feed, functools.partial(read, feed, type.dtype)
        return var

    def read(feed: Feed, dtype: DType) -> NDArray:
        static.add(feed)
        return np.array(arguments.leaf(feed), dtype)

    def entropy() -> Tracer:
        feeds[var := trace.new_input(type_of(arguments.entropy), "entropy")] = Feed(count)
        return Tracer(trace, var, source)

    source, count, failure = user_line(), len(arguments.leaves), None
    counts = asked.counts if asked and asked.are_symbols else {}
    if asked and asked.are_symbols:
        asked.new_entropy = entropy
    with Trace(nested=False) as trace:
        trace.unknowns = asked
        named = enumerate(zip(arguments.leaves, arguments.names(), strict=True))
        args, kwargs = arguments.structure.unflatten(
            [thawed(x, name, Feed(at)) for at, (x, name) in named]
        )
        try:
            results, arrays = Results.flatten(function(*args, **kwargs))
        except Exception as error:
            if not counts:
                raise
            (results, arrays), failure = Results.flatten(()), error
        graph = trace.finish([*arrays, *counts.values()])
    results = replace(results, counts=len(counts))
    found = {key: asked.size_of(key) for key in counts} if asked else {}
    if graph.has_effect:
        graph, printer = with_printed_results(graph)
        results = replace(results, show=printer.show, printed=printer.length)
    if kept := {s for s in symbols_in(graph) if s.limit is None} - {
        *symbols_in((*shapes.values(), *found.values()))
    }:
        raise escaped(min(kept, key=repr))
    trace.readers.clear()  # They refer to the trace, which would then keep the arguments alive.
    trace.unknowns, is_random = None, Feed(count) in feeds.values()
    feeds.update((var, Feed(count + is_random, at)) for at, var in enumerate(trace.captured))
    given = arguments.donated_leaves()
    donated = [var for var in trace.inputs if feeds[var].leaf in given]
    frozen = [at for at, leaf in enumerate(arguments.leaves) if isinstance(leaf, Frozen)]
    name = str(getattr(function, "__name__", type(function).__name__))
    closed_over = freeze(list(trace.captured.values()))
    return Capture(
        *(name, graph, feeds, closed_over, results, donated, frozen, tuple(sorted(static))),
        findings=Findings(found, len(arrays)) if found else None,
        is_random=is_random,
        is_pinned=bool(asked and asked.counts and not counts),
        failure=failure,
    )
