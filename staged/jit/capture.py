"""Traces a Python function of pytrees into a flat graph, and records how to feed it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from staged import trees
from staged.arguments import Arguments, Feed, Static
from staged.frozen import Frozen, freeze
from staged.ir.dtypes import DType, NDArray
from staged.ir.graph import Graph, TensorType, Var
from staged.ir.tracing import Trace, Tracer, type_of
from staged.leaves import is_static
from staged.numpy._promotion import is_weak, number_dtype
from staged.resident import DeviceArray
from staged.results import Results
from staged.source import user_line


@dataclass(frozen=True)
class Capture:
    #: The function's, for messages.
    name: str
    graph: Graph
    feeds: dict[Var, Feed]
    #: The arrays that the function closed over. Feeds find them after the call's own leaves.
    closed_over: Frozen
    results: Results
    donated: list[Var]
    #: Which of the call's leaves are frozen trees.
    frozen_leaves: list[int]
    #: The arguments whose values the graph is made for.
    static: tuple[Feed, ...]

    @property
    def frozen(self) -> list[Var]:
        return [var for var, feed in self.feeds.items() if feed.within is not None]


def capture(function: Callable[..., Any], arguments: Arguments) -> Capture:
    feeds: dict[Var, Feed] = {}
    static: set[Feed] = set()

    # Not recursive: a closure that names itself would keep the arguments until a collection.
    def thawed(leaf: Any, name: str, feed: Feed) -> Any:
        if not isinstance(leaf, Frozen):
            return stand_in(leaf, name, feed)
        names = enumerate(trees.leaf_names(leaf._structure, name))
        inner = [stand_in(leaf._leaves[at], its, Feed(feed.leaf, at)) for at, its in names]
        return leaf._structure.unflatten(inner)

    def stand_in(leaf: Any, name: str, feed: Feed) -> Any:
        if isinstance(leaf, Static) or is_static(leaf):
            return leaf.value if isinstance(leaf, Static) else leaf
        if isinstance(leaf, np.ndarray | DeviceArray):
            return Tracer(trace, new_input(type_of(leaf), name, feed), source)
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

    source = user_line()
    with Trace(nested=False) as trace:
        named = enumerate(zip(arguments.leaves, arguments.names(), strict=True))
        args, kwargs = arguments.structure.unflatten(
            [thawed(x, name, Feed(at)) for at, (x, name) in named]
        )
        results, arrays = Results.flatten(function(*args, **kwargs))
        graph = trace.finish(arrays)
    trace.readers.clear()  # They refer to the trace, which would then keep the arguments alive.
    feeds.update((var, Feed(len(arguments.leaves), at)) for at, var in enumerate(trace.captured))
    given = arguments.donated_leaves()
    donated = [var for var in trace.inputs if feeds[var].leaf in given]
    frozen = [at for at, leaf in enumerate(arguments.leaves) if isinstance(leaf, Frozen)]
    name = str(getattr(function, "__name__", type(function).__name__))
    closed_over = freeze(list(trace.captured.values()))
    return Capture(name, graph, feeds, closed_over, results, donated, frozen, tuple(sorted(static)))
