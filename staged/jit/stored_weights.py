"""Keeps narrowed weights in the disk cache, where they are made from a checkpoint's file alone.

Rounding them takes seconds, which would otherwise be most of a language model's start.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph, Var
from staged.runtime import Storage
from staged.support.deferred import DeferredArray
from staged.support.disk_cache import Key, arrays, digest, folder


class StoredWeights:
    """The entry for those of `buffers` that follow from `DeferredArray`s and from nothing else.

    `recipes` tells for each how it is computed, and from which contents.
    """

    def __init__(
        self,
        prepare: Graph,
        inputs: Sequence[Any],
        recipes: Mapping[Var, bytes],
        buffers: Mapping[Var, Any],
        storage: Storage,
    ) -> None:
        given = dict(zip(prepare.inputs, inputs, strict=True))
        in_files = {var for var, x in given.items() if isinstance(x, DeferredArray)}
        in_memory = given.keys() - in_files
        for node in prepare.nodes:
            for reached in in_files, in_memory:
                if not reached.isdisjoint(node.inputs):
                    reached.update(node.outputs)
        self.buffers = {v: x for v, x in buffers.items() if v in in_files and v not in in_memory}
        used = Graph.pruned(prepare.inputs, prepare.nodes, self.buffers).nodes
        sources = {var for node in used for var in node.inputs if var in given}
        nbytes = sum(var.type.nbytes for var in self.buffers)
        if nbytes >= sum(var.type.nbytes for var in sources) or not arrays.would_keep(nbytes):
            self.buffers = {}
        self._storage = storage
        self._key = Key.of(
            folder.WEIGHTS, weights=digest(b"".join(map(recipes.__getitem__, self.buffers)))
        )

    def load(self, name: str) -> bool:
        """Fills the buffers, if the cache has them. `name` is the function's, for the log."""
        return bool(self.buffers) and arrays.load(self._key, f"what {name} packs", self._places())

    def store(self) -> None:
        if self.buffers:
            download = self._storage.download
            arrays.store(self._key, (download(x, var.type) for var, x in self.buffers.items()))

    def _places(self) -> Iterator[NDArray]:
        for var, buffer in self.buffers.items():
            if self._storage.reads_arrays:
                yield buffer
            else:
                yield (array := np.empty(var.type.shape, var.type.dtype))
                self._storage.write(buffer, array)
