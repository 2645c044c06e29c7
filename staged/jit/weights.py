"""Runs the prepare graph, and shares its results among all the programs that need the same ones."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph, Node, Var
from staged.ir.interpreter import Argument, interpret
from staged.ir.literal import Literal
from staged.jit.capture import Capture
from staged.jit.stored_weights import StoredWeights
from staged.ops import views
from staged.ops.guard import Alarm, check_watch, watch
from staged.pytrees.frozen import contents
from staged.runtime import Storage
from staged.support import host
from staged.support.copying import in_shares
from staged.support.deferred import DeferredArray, fetched
from staged.support.disk_cache import folder
from staged.support.locks import freed_by_fork

_resident: weakref.WeakValueDictionary[tuple[Hashable, bytes], Any] = weakref.WeakValueDictionary()
_lock = freed_by_fork(threading.Lock())
#: A weight this large that needs no packing is read in place. Smaller ones get an aligned copy.
_TABLE = 1 << 20
_SMALL_BLOCK = 1 << 17


@dataclass
class OutOfRange(Exception):
    """The guard's alarms, on their way to the function that acts on them."""

    alarms: list[Alarm]
    #: Whether they came from preparing the weights, before any kernel ran.
    in_weights: bool


def prepare_weights(
    capture: Capture, prepare: Graph, frozen: Sequence[Var], leaves: Sequence[Any], storage: Storage
) -> list[Any]:
    """The results of `prepare`, in `storage`. Raises `OutOfRange` if a weight does not fit.

    It runs on the traced graph's inputs `frozen`, whose values are among a call's `leaves`.
    """
    inputs, places = capture.arrays(frozen, leaves), [capture.locate(v, leaves) for v in frozen]
    names = [f"{contents(tree).token}/{within}" for tree, within in places]
    keys = [(storage.memory, digest) for digest in _digests(prepare, names)]
    with _lock:
        found = {key: weight for key in keys if (weight := _resident.get(key)) is not None}
    if storage.reads_arrays:
        found = _worth_sharing(found)
        pairs = zip(prepare.inputs, inputs, strict=True)
        tables = {v: x for v, x in pairs if x.nbytes >= _TABLE and not isinstance(x, DeferredArray)}
        found.update(
            (k, tables[v]) for k, v in zip(keys, prepare.outputs, strict=True) if v in tables
        )
    missing = {key: var for key, var in zip(keys, prepare.outputs, strict=True) if key not in found}
    buffers = storage.allocate([var.type for var in missing.values()])
    unwritten = dict(zip(missing.values(), buffers, strict=True))
    stored = None
    if any(isinstance(x, DeferredArray) for x in inputs) and folder.location():
        checksums = [x.checksum if isinstance(x, DeferredArray) else "" for x in inputs]
        recipes = dict(zip(prepare.outputs, _digests(prepare, checksums), strict=True))
        stored = StoredWeights(prepare, inputs, recipes, unwritten, storage)
        if stored.load(capture.name):
            unwritten = {var: x for var, x in unwritten.items() if var not in stored.buffers}
            stored = None
    needed = Graph.pruned(prepare.inputs, prepare.nodes, unwritten)
    made = (node for node in needed.nodes if node.primitive is not views.broadcast)
    largest = max((var.type.nbytes for node in made for var in node.outputs), default=0)
    host.check_memory(largest, "a value that is computed from constants")

    def compute(share: Sequence[list[Var]]) -> list[Alarm]:
        its = {var: unwritten[var] for family in share for var in family}
        return _write_weights(needed, inputs, its, storage)

    # Only host memory is written from several threads.
    families = _by_source(needed)
    sizes = [sum(var.type.nbytes for var in its) * storage.reads_arrays for its in families]
    alarms = list(dict.fromkeys(in_shares(compute, families, sizes)))
    if alarms:  # Raised before the weights are shared, so that every shared one is in range.
        raise OutOfRange(alarms, in_weights=True)
    if stored:
        stored.store()
    found.update(zip(missing, buffers, strict=True))
    with _lock:
        _resident.update(found)
    return [found[key] for key in keys]


def _worth_sharing(found: dict[Any, NDArray]) -> dict[Any, NDArray]:
    """Less those that would keep alive a block which is mostly another program's, as a check's."""
    used = Counter[int]()
    for weight in found.values():
        used[id(weight.base)] += weight.nbytes
    return {
        key: weight
        for key, weight in found.items()
        if getattr(weight.base, "nbytes", 0) <= 2 * used[id(weight.base)] + _SMALL_BLOCK
    }


def _by_source(graph: Graph) -> list[list[Var]]:
    """The results, grouped by the largest input behind each, so that one thread reads that."""
    sources: dict[Var, Var | None] = {var: var for var in graph.inputs}
    for node in graph.nodes:
        behind = filter(None, (sources[var] for var in node.inputs))
        largest = max(behind, key=lambda var: var.type.size, default=None)
        sources.update(dict.fromkeys(node.outputs, largest))
    families = defaultdict(list)
    for var in graph.outputs:
        families[sources[var]].append(var)
    return list(families.values())


def _write_weights(
    prepare: Graph, inputs: Sequence[Argument], unwritten: dict[Var, Any], storage: Storage
) -> list[Alarm]:
    """Each weight is written as soon as it exists, so that few are held twice."""
    nodes, alarms = Graph.pruned(prepare.inputs, prepare.nodes, unwritten).nodes, []

    def keep(variables: Sequence[Var], arrays: Sequence[Argument]) -> None:
        for var, array in zip(variables, arrays, strict=True):
            if var in unwritten:
                storage.write(unwritten.pop(var), fetched(array))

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
        params = list(map(_spelled, node.params.values()))
        for position, var in enumerate(node.outputs):
            operands = [known[operand] for operand in node.inputs]
            known[var] = digest(node.primitive.name, params, operands, position, str(var.type))
    return [known[var] for var in graph.outputs]


def _spelled(param: Any) -> Any:
    """The same for a fresh graph and one from the disk cache, whose tuples have no names."""
    if isinstance(param, tuple):
        return tuple(param)
    return param.bits if isinstance(param, Literal) else param
