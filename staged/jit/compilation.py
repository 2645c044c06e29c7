"""The way from a traced graph to loaded code: passes, lowering and the disk cache."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from staged.ir.graph import Graph, Var
from staged.ir.verify import verify
from staged.jit.artifact import Artifact, from_json, to_json
from staged.jit.capture import Capture
from staged.jit.chain import Chain
from staged.jit.execution import LoadedProgram
from staged.jit.platforms import platform_of
from staged.lower.backends.base import Backend
from staged.lower.pipeline import Lowering, lower
from staged.lower.sharing import with_twins
from staged.passes.donation import match_donations
from staged.passes.pipeline import PASSES
from staged.precision.guard import Watched
from staged.precision.policy import Policy
from staged.precision.rule import Decided
from staged.precision.widening import NarrowedGraph, Precision
from staged.support import disk_cache
from staged.support.collecting import seldom_collecting
from staged.support.disk_cache import Key, digest
from staged.support.locks import freed_by_fork
from staged.targets.target import Target

_loaded_parts: weakref.WeakValueDictionary[Any, LoadedProgram] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Intermediates:
    """Every form that a function takes before it is code. A call keeps none of them."""

    narrowed: NarrowedGraph
    #: The graph after each pass, by that pass's name.
    graphs: dict[str, Graph]
    #: The graph after the last pass that knows no target.
    graph: Graph
    #: By a result's position, the input whose buffer is to hold it.
    donations: dict[int, Var]
    backend: Backend
    lowering: Lowering

    def artifact(self) -> Artifact:
        lowering, positions = self.lowering, {v: at for at, v in enumerate(self.graph.inputs)}
        return Artifact(
            lowering.program,
            with_twins(self.backend.code(lowering.functions), lowering.twins),
            lowering.prepare,
            tuple(positions[var] for var in lowering.prepare.inputs),
            tuple(positions[var] for var in lowering.arguments),
            tuple((at, positions[var]) for at, var in self.donations.items()),
            tuple(lowering.guard.owners),
            lowering.logged,
        )


class Compilation:
    """All that decides one version of a function's code, and that code once it is loaded.

    With `probing`, the guard checks each site's range but nothing is narrowed or donated.
    """

    def __init__(
        self, capture: Capture, precision: Precision, target: Target, probing: bool = False
    ) -> None:
        self.capture, self.precision, self._probing = capture, precision, probing
        self._platform = platform_of(target)
        self.target: Target = self._platform.resolve(target)
        self._program: LoadedProgram | Chain | None = None
        #: If true, loading keeps the rule's decisions for `take_decided`, which saves a check time.
        self.awaits_check = False
        self._decided: Decided | None = None
        self._loading = freed_by_fork(threading.Lock())

    def narrow(self) -> NarrowedGraph:
        return self.precision.narrow(self.capture.graph, self.capture.frozen, self._probing)

    def take_decided(self) -> Decided | None:
        """What loading has kept, if anything. It is not kept any longer."""
        decided, self._decided, self.awaits_check = self._decided, None, False
        return decided

    def lower(self, target: Target | None = None, for_export: bool = False) -> Intermediates:
        """For its own target, or for the one that a call runs in place of that."""
        capture, narrowed = self.capture, self.narrow()
        graph = narrowed.graph
        graphs = {"trace": capture.graph, "guard": graph}
        for name, run_pass in PASSES.items():
            graph = graphs[name] = run_pass(graph)
        for result in graphs.values():
            verify(result)
        backend = self._platform.backend(target or self.target)
        donations = match_donations(graph, [] if self._probing else capture.donated)
        is_undoable = bool(donations and narrowed.watches) and not for_export
        lowering = lower(
            graph, capture.frozen, donations, backend, capture.symbols, is_undoable, not for_export
        )
        graphs.update(prepare=lowering.prepare, main=lowering.main)
        return Intermediates(narrowed, graphs, graph, donations, backend, lowering)

    def load(self, lowered: Intermediates | None = None) -> LoadedProgram | Chain:
        """From the disk cache if it is there. Passing what `lower` gave saves lowering again."""
        with self._loading, seldom_collecting():
            self._program = self._program or self._load(lowered)
            return self._program

    def borrow(self, other: Compilation) -> bool:
        """Takes the code that `other` has loaded, if at most their frozen arrays differ."""
        is_alike = len(other.capture.graph.nodes) == len(self.capture.graph.nodes)
        if not (isinstance(other._program, LoadedProgram) and is_alike):
            return False
        if self._cache_key(other._program.target) != other._cache_key(other._program.target):
            return False
        self._program = other._program.for_capture(self.capture)
        return True

    def run(self, leaves: Sequence[Any], on_device: bool) -> Any:
        """The function's result. Raises `OutOfRange` where the guard has an alarm."""
        return self.capture.results.unflatten((self._program or self.load()).run(leaves, on_device))

    def _load(self, lowered: Intermediates | None) -> LoadedProgram | Chain:
        target = self._platform.as_called(self.target)
        key = self._cache_key(target) if disk_cache.folder.location() else None
        if self.capture.findings:
            return self._chain(target, key)
        return self._single(target, key, lowered)

    def _chain(self, target: Target, key: Key | None) -> Chain:
        """Its parts have entries of their own on disk. Its own says that it has been checked."""
        from_disk = bool(key and disk_cache.load(key, self.capture.name))
        if key and not from_disk:
            disk_cache.store(key, to_json("a chain"))
        narrowed = self.narrow()
        part = functools.partial(_Part, narrowed.watches, self.target)
        capture = replace(self.capture, donated=[]) if self._probing else self.capture
        is_guarded = bool(narrowed.watches)
        return Chain(
            capture, narrowed.graph, target, part, from_disk=from_disk, is_guarded=is_guarded
        )

    def _single(
        self, target: Target, key: Key | None, lowered: Intermediates | None
    ) -> LoadedProgram:
        if key and (stored := disk_cache.load(key, self.capture.name)):
            return LoadedProgram(self.capture, from_json(stored), target, from_disk=True)
        lowered = lowered if lowered and target == self.target else self.lower(target)
        artifact = lowered.artifact()
        self._decided = lowered.narrowed.decided if self.awaits_check else None
        if key:
            disk_cache.store(key, to_json(artifact))
        return LoadedProgram(self.capture, artifact, target, from_disk=False)

    def _cache_key(self, target: Target) -> Key:
        capture = self.capture
        marks = dict.fromkeys(capture.frozen, "f") | dict.fromkeys(capture.donated, "d")
        roles = "".join(marks.get(var, "a") for var in capture.graph.inputs)
        return self._platform.cache_key(
            target,
            graph=digest(to_json((capture.graph, capture.symbols))),
            arguments=f"{len(capture.frozen)} frozen, {len(capture.donated)} donated, "
            f"in the order {digest(roles)[:16]}",
            options=f"{self.precision}{', probing' * self._probing}",
        )


class _Part(Compilation):
    """One program of a chain, whose graph is narrowed already. Chains share equal ones."""

    def __init__(self, watches: Mapping[str, Watched], target: Target, capture: Capture) -> None:
        super().__init__(capture, Precision(Policy(None), "ignore"), target)
        self._watches = watches

    def narrow(self) -> NarrowedGraph:
        return NarrowedGraph(self.capture.graph, Decided(self.capture.graph, 0), self._watches)

    def _single(
        self, target: Target, key: Key | None, lowered: Intermediates | None
    ) -> LoadedProgram:
        name = repr(key or self._cache_key(target)), target
        if (earlier := _loaded_parts.get(name)) is not None:
            return earlier.for_capture(self.capture)
        program = _loaded_parts[name] = super()._single(target, key, lowered)
        return program
