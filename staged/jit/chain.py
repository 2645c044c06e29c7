"""A function with sizes that depend on data, as programs that run in turn.

Each but the last ends at the counts that it can reach. To the next they are sizes like those of
the arguments, so time and memory follow them, and no runtime knows where a size came from.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from staged.errors import InternalError
from staged.ir.dtypes import INT64
from staged.ir.graph import Graph, Var
from staged.ir.primitive import Primitive
from staged.ir.sizes import Symbol, symbols_in
from staged.jit.arguments import Feed
from staged.jit.capture import Capture
from staged.jit.coverage import Coverage
from staged.jit.findings import Findings, Progress, Uncovered
from staged.jit.platforms import platform_of
from staged.ops import views
from staged.passes.parts import divide
from staged.passes.rewrite import Rewriter
from staged.targets.target import Target


class _Handed(Coverage):
    """A part's symbols, whose values are its first leaf."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self.symbols = tuple(symbols)

    def sizes(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        found: tuple[int, ...] = leaves[0]
        return found


@dataclass
class _Part:
    """One program. Its leaves are its sizes, the values that are handed on, and then the call's."""

    compilation: Any
    #: Where the value of each of its symbols is among those that are known by then.
    symbols: list[int]
    #: The counts that are its first result, and what a call knows with them.
    keys: list[Hashable]
    progress: Progress
    #: The leaves that its further results become.
    handed: list[int]


class Chain:
    """Stands for a `LoadedProgram`. `graph` is the capture's under its precision.

    `compiled(capture)` gives a part's `Compilation`, which is loaded when a call first gets there.
    """

    def __init__(
        self,
        capture: Capture,
        graph: Graph,
        target: Target,
        compiled: Callable[[Capture], Any],
        *,
        from_disk: bool,
        is_guarded: bool,
    ) -> None:
        assert capture.findings is not None
        self._capture, self._findings = capture, capture.findings
        self.target, self.from_disk, self.is_guarded = target, from_disk, is_guarded
        self._primitives = {node.primitive for node in graph.nodes}
        self._keeps_on_device = not platform_of(target).storage(target).reads_arrays
        stages, positions = _stages(graph, self._findings), self._findings.positions
        graph, vectors = _with_vectors(graph, [[positions[key] for key in its] for its in stages])
        results = [var for at, var in enumerate(graph.outputs) if at not in positions.values()]
        graphs = divide(graph, [*([vector] for vector in vectors), results], capture.frozen)
        handed = [var for part in graphs[:-1] for var in part.outputs[1:]]
        slots = {var: at for at, var in enumerate(handed, 1)}
        self._first = first = 1 + len(slots)
        feeds = {var: Feed(at + first, within) for var, (at, within) in capture.feeds.items()}
        feeds.update((var, Feed(at)) for var, at in slots.items())
        self._parts, progress, done = [], Progress(self._findings, ()), list[Hashable]()
        for part, keys in zip(graphs, [*stages, []], strict=True):
            donated = [] if keys else capture.donated
            part = replace(part, inputs=tuple(dict.fromkeys([*part.inputs, *donated])))
            used = set(symbols_in(part))
            symbols = {x: at for at, x in enumerate(progress.symbols) if x in used}
            own = replace(
                capture,
                graph=part,
                feeds={var: feeds[var] for var in part.inputs},
                donated=donated,
                frozen_leaves=[at + first for at in capture.frozen_leaves],
                coverage=_Handed(list(symbols)),
                findings=None,
            )
            progress = Progress(self._findings, done := [*done, *keys])
            filled = [slots[var] for var in part.outputs[1:]] if keys else []
            self._parts.append(_Part(compiled(own), [*symbols.values()], keys, progress, filled))

    def prepares(self, primitive: Primitive) -> bool:
        return primitive in self._primitives

    def steps(self, leaves: Sequence[Any], found: dict[Hashable, int]) -> Iterator[tuple[Any, Any]]:
        """Each part's compilation and leaves. All but the last are run, and add to `found`."""
        coverage = self._capture.coverage
        given = values = coverage.sizes(leaves) if coverage else ()
        own = [*[None] * self._first, *leaves]
        for part in self._parts:
            own[0] = tuple([values[at] for at in part.symbols])
            yield part.compilation, own
            if not part.keys:
                return
            counts, *handed = part.compilation.load().run(own, self._keeps_on_device)
            for at, value in zip(part.handed, handed, strict=True):
                own[at] = value
            found.update(zip(part.keys, np.asarray(counts).tolist(), strict=True))
            if (known := part.progress.values(given, found)) is None:
                raise Uncovered(found)
            values = tuple(known)

    def run(self, leaves: Sequence[Any], on_device: bool = False) -> list[Any]:
        """The flat results, with the counts. Raises `Uncovered`, and what a program does."""
        found: dict[Hashable, int] = {}
        *_, (compilation, own) = self.steps(leaves, found)
        results: list[Any] = compilation.load().run(own, on_device)
        start = self._findings.start
        results[start:start] = [found[key] for key in self._findings.sizes]
        return results

    def use_up(self, leaves: Sequence[Any]) -> None:
        self._parts[-1].compilation.load().use_up([*[None] * self._first, *leaves])


def _stages(graph: Graph, findings: Findings) -> list[list[Hashable]]:
    """The counts' keys, each in the first part by which all the sizes behind it are known."""
    bits = {symbol: 1 << at for at, symbol in enumerate(findings.origins(findings.sizes))}
    needs = dict.fromkeys(graph.inputs, 0)
    for node in graph.nodes:
        mask = sum({bits.get(symbol, 0) for symbol in symbols_in(node)})
        for var in node.inputs:
            mask |= needs[var]
        needs.update(dict.fromkeys(node.outputs, mask))
    pending = {key: needs[graph.outputs[at]] for key, at in findings.positions.items()}
    stages, known = [], 0
    while pending:
        if not (ready := [key for key, mask in pending.items() if not mask & ~known]):
            raise InternalError("a size that depends on data depends on itself")
        stages.append(ready)
        pending = {key: mask for key, mask in pending.items() if mask & ~known}
        known = sum(map(bits.__getitem__, findings.origins(findings.sizes.keys() - pending.keys())))
    return stages


def _with_vectors(graph: Graph, stages: Sequence[Sequence[int]]) -> tuple[Graph, list[Var]]:
    """Joins the results at each list of positions, so that one read fetches them from a device."""
    new = Rewriter()

    def vector(positions: Sequence[int]) -> Var:
        counts = [new.reshape(new.convert(graph.outputs[at], INT64), (1,)) for at in positions]
        return new.emit(views.concatenate, *counts, axis=0)

    vectors = list(map(vector, stages))
    joining = new.finish(graph.outputs, vectors)
    return replace(graph, nodes=graph.nodes + joining.nodes), list(joining.outputs)
