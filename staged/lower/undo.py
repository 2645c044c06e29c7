"""Lets a call that raised an alarm put its donated arrays back as they were.

An array that is only updated by index is still updated in place, and the call returns a log of
the elements that it overwrote. Any other is overwritten only after the guard's verdict.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from staged.ir.dtypes import INT64, NDArray
from staged.ir.graph import Graph, Node, Var
from staged.ir.sizes import most
from staged.lower.masking import mask_updates
from staged.ops import control, indexing, views
from staged.passes.rewrite import Rewriter

OVERWRITTEN = "kept to undo an update"


@dataclass(frozen=True)
class LoggedUpdate:
    """One `scatter` on a donated array. Its logs have a leading axis for each loop around it."""

    #: The position of the result that takes over the array.
    result: int
    axis: int
    batch: int
    #: Its place in the order of the program.
    number: int
    #: For each loop, the outermost first: its place in that order, and the sign of its steps.
    loops: tuple[tuple[int, int], ...] = ()
    #: Where its positions and the old elements are among the results, counted from the last.
    logs: tuple[int, ...] = ()


class UndoLog(NamedTuple):
    """A graph with its logs as further results."""

    graph: Graph
    updates: tuple[LoggedUpdate, ...]
    #: The positions of the donated results that have no log, and so must wait for the verdict.
    waiting: frozenset[int]


class _Entry(NamedTuple):
    """An update, with its two logs in the graph that is being written."""

    update: LoggedUpdate
    logs: Sequence[Var]


def with_undo_log(graph: Graph, donations: Mapping[int, Var]) -> UndoLog:
    """Logs each array that becomes its result by updates of fewer elements than it has."""
    trial = _Logger()
    _, entries, ends = trial.logged(graph, {var: at for at, var in donations.items()})
    written: Counter[int] = Counter()
    for update, (_, old) in entries:
        written[update.result] += most(old.type.size)
    logged = {
        var: at
        for at, var in donations.items()
        if ends[at] == at and at not in trial.mixed and written[at] < most(var.type.size)
    }
    graph, entries, _ = _Logger().logged(graph, logged)
    logs = list(dict.fromkeys(_logs(entries)))
    places = {var: at - len(logs) for at, var in enumerate(logs)}
    updates = (replace(update, logs=tuple(places[var] for var in its)) for update, its in entries)
    return UndoLog(
        Graph(graph.inputs, graph.nodes, (*graph.outputs[: len(ends)], *logs)),
        tuple(updates),
        frozenset(donations.keys() - logged.values()),
    )


def _logs(entries: Iterable[_Entry]) -> list[Var]:
    return [var for entry in entries for var in entry.logs]


def _placed(entries: Iterable[_Entry], results: Iterator[Var]) -> list[_Entry]:
    """The entries of a nested graph, with the next two of its node's `results` for each."""
    return [_Entry(entry.update, (next(results), next(results))) for entry in entries]


class _Logger:
    """Follows each donated array through reshapes, updates, branches and scans."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        #: The arrays that a loop replaces by something else, so that their logs are not their own.
        self.mixed: set[int] = set()

    def logged(
        self, graph: Graph, given: Mapping[Var, int | None]
    ) -> tuple[Graph, list[_Entry], list[int | None]]:
        """`graph` with logs after its results, and the array that each result is a version of."""
        graph, owners, entries = mask_updates(graph), dict(given), list[_Entry]()

        def rule(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var]:
            theirs = [owners.get(var) for var in node.inputs]
            if node.primitive in (control.cond, control.scan) and {*theirs} - {None}:
                nested = self._branch if node.primitive is control.cond else self._scan
                results, found, ends = nested(new, node, inputs, theirs)
                entries.extend(found)
                owners.update(zip(node.outputs, ends, strict=False))
                return results[: len(node.outputs)]
            if node.primitive in (views.reshape, indexing.scatter) and theirs[0] is not None:
                owners[node.output] = theirs[0]
                if node.primitive is indexing.scatter and node.inputs[2].type.size:
                    entries.append(self._entry(new, node, inputs, theirs[0]))
            return new.copy(node, inputs)

        new = Rewriter()
        outputs = [*new.apply(graph, graph.inputs, rule), *_logs(entries)]
        return new.finish(graph.inputs, outputs), entries, list(map(owners.get, graph.outputs))

    def _entry(self, new: Rewriter, node: Node, inputs: list[Var], result: int) -> _Entry:
        (x, positions, _), axis, batch = inputs, node.params["axis"], node.params["batch"]
        old = new.emit(indexing.take, x, positions, axis=axis, batch=batch)
        if positions.type.dtype.kind == "u":  # A branch that is not taken logs -1.
            positions = new.convert(positions, INT64)
        logs = positions, new.emit(views.store, old, reason=OVERWRITTEN)
        return _Entry(LoggedUpdate(result, axis, batch, next(self._numbers)), logs)

    def _branch(
        self, new: Rewriter, node: Node, inputs: list[Var], theirs: list[int | None]
    ) -> tuple[Sequence[Var], list[_Entry], list[int | None]]:
        count = len(node.outputs)
        (first, of_first, ends), (second, of_second, other_ends) = (
            self.logged(side, dict(zip(side.inputs, theirs[1:], strict=True)))
            for side in (node.params["on_true"], node.params["on_false"])
        )
        results = new.emit_all(
            control.cond,
            *inputs,
            on_true=_with_blanks(first, len(first.outputs), _logs(of_second)),
            on_false=_with_blanks(second, count, _logs(of_first)),
        )
        shared = [a if a == b else None for a, b in zip(ends, other_ends, strict=True)]
        return results, _placed([*of_first, *of_second], iter(results[count:])), shared

    def _scan(
        self, new: Rewriter, node: Node, inputs: list[Var], theirs: list[int | None]
    ) -> tuple[Sequence[Var], list[_Entry], list[int | None]]:
        body, carried = node.params["body"], theirs[: node.params["carried"]]
        loop = next(self._numbers), -1 if node.params["reverse"] else 1
        body, inner, ends = self.logged(body, dict(zip(body.inputs, carried, strict=False)))
        self.mixed.update(
            a for a, b in zip(carried, ends, strict=False) if a is not None and a != b
        )
        results = new.emit_all(control.scan, *inputs, **{**node.params, "body": body})
        entries = (_Entry(replace(x, loops=(loop, *x.loops)), logs) for x, logs in inner)
        return results, _placed(entries, iter(results[len(node.outputs) :])), carried


def _with_blanks(graph: Graph, at: int, logs: Sequence[Var]) -> Graph:
    """`graph` with results like `logs` inserted, whose positions are all out of range."""
    new = Rewriter()
    fills = zip(logs, itertools.cycle([-1, 0]))
    blanks = [
        new.emit(views.broadcast, new.constant(fill, var.type.dtype), shape=var.type.shape)
        for var, fill in fills
    ]
    nodes = *graph.nodes, *new.finish((), blanks).nodes
    return Graph(graph.inputs, nodes, (*graph.outputs[:at], *blanks, *graph.outputs[at:]))


def undo(array: NDArray, updates: Iterable[LoggedUpdate], results: Sequence[NDArray]) -> None:
    """Writes the old elements back into `array`, the latest first."""
    steps = []
    for update in updates:
        positions, old = (results[at] for at in update.logs)
        for trips in np.ndindex(positions.shape[: len(update.loops)]):
            loops = zip(update.loops, trips, strict=True)
            time = *((number, sign * trip) for (number, sign), trip in loops), (update.number, 0)
            steps.append((time, update, positions[*trips, ...], old[*trips, ...]))
    for _, update, positions, old in sorted(steps, key=lambda step: step[0], reverse=True):
        if old.size:
            after = math.prod(old.shape[update.axis + positions.ndim - update.batch :])
            view = array.reshape(*old.shape[: update.axis], -1, after)
            indexing.scatter_into(view, positions, old, update.axis, update.batch, None)
