"""Runs the prepare graph, and shares its results among all the programs that need the same ones."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from staged import host
from staged.copying import in_shares
from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph, Node, Var
from staged.ir.interpreter import interpret
from staged.ir.literal import Literal
from staged.locks import freed_by_fork
from staged.ops import views
from staged.ops.guard import Alarm, check_watch, watch
from staged.runtime import Storage

_resident: weakref.WeakValueDictionary[tuple[Hashable, bytes], Any] = weakref.WeakValueDictionary()
_lock = freed_by_fork(threading.Lock())
_TABLE = 1 << 20  # Below this many bytes, an aligned copy is worth more than the memory.


@dataclass
class OutOfRange(Exception):
    """The guard's alarms, on their way to the function that acts on them."""

    alarms: list[Alarm]
    in_weights: bool
    #: Whether the call has used up a donated array.
    overwritten: bool


def prepare_weights(
    prepare: Graph, inputs: Sequence[NDArray], names: Sequence[str], storage: Storage
) -> list[Any]:
    """The graph's results, resident on the device. `names` identify the inputs' values for good."""
    keys = [(storage.memory, digest) for digest in _digests(prepare, names)]
    with _lock:
        found = {key: weight for key in keys if (weight := _resident.get(key)) is not None}
    if storage.reads_arrays:  # A large table that needs no packing is read in its snapshot.
        tables = {v: x for v, x in zip(prepare.inputs, inputs, strict=True) if x.nbytes >= _TABLE}
        found.update(
            (k, tables[v]) for k, v in zip(keys, prepare.outputs, strict=True) if v in tables
        )
    missing = {key: var for key, var in zip(keys, prepare.outputs, strict=True) if key not in found}
    buffers = storage.allocate([var.type for var in missing.values()])
    unwritten = dict(zip(missing.values(), buffers, strict=True))
    needed = Graph.pruned(prepare.inputs, prepare.nodes, unwritten)
    made = (node for node in needed.nodes if node.primitive is not views.broadcast)
    largest = max((var.type.nbytes for node in made for var in node.outputs), default=0)
    host.check_memory(largest, "a value that is computed from constants")

    def compute(share: Sequence[Var]) -> list[Alarm]:
        return _write_weights(needed, inputs, {var: unwritten[var] for var in share}, storage)

    sizes = [var.type.nbytes * storage.reads_arrays for var in unwritten]  # A device takes turns.
    alarms = list(dict.fromkeys(in_shares(compute, list(unwritten), sizes)))
    if alarms:  # Before they are shared, so that a resident weight is one that has passed.
        raise OutOfRange(alarms, in_weights=True, overwritten=False)
    found.update(zip(missing, buffers, strict=True))
    with _lock:
        _resident.update(found)
    return [found[key] for key in keys]


def _write_weights(
    prepare: Graph, inputs: Sequence[NDArray], unwritten: dict[Var, Any], storage: Storage
) -> list[Alarm]:
    """Each weight is written as soon as it exists, so that few are held twice."""
    nodes, alarms = Graph.pruned(prepare.inputs, prepare.nodes, unwritten).nodes, []

    def keep(variables: Sequence[Var], arrays: Sequence[NDArray]) -> None:
        for var, array in zip(variables, arrays, strict=True):
            if var in unwritten:
                storage.write(unwritten.pop(var), array)

    def inspect(node: Node, results: list[NDArray]) -> None:
        keep(node.outputs, results)
        if node.primitive is watch:
            alarms.extend(check_watch(node.params["fits"], *results))

    keep(prepare.inputs, inputs)
    interpret(Graph(prepare.inputs, nodes, ()), inputs, inspect)
    return alarms


def _digests(graph: Graph, names: Sequence[str]) -> list[bytes]:
    """For each result, a digest of how it is computed and from what."""

    def digest(*parts: object) -> bytes:
        return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()

    known = {
        var: digest(name, str(var.type)) for var, name in zip(graph.inputs, names, strict=True)
    }
    for node in graph.nodes:
        params = [p.bits if isinstance(p, Literal) else p for p in node.params.values()]
        for position, var in enumerate(node.outputs):
            operands = [known[operand] for operand in node.inputs]
            known[var] = digest(node.primitive.name, params, operands, position, str(var.type))
    return [known[var] for var in graph.outputs]
