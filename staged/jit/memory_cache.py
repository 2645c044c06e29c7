"""The cache in memory: one function's compiled code, for each of its recent signatures."""

from __future__ import annotations

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias

from staged.arguments import Arguments, Feed, Static
from staged.errors import RecompileWarning
from staged.locks import freed_by_fork
from staged.precision.widening import Widening
from staged.rebinding import Bindings
from staged.settings import integer_setting
from staged.source import user_depth
from staged.stages import Compiled

_Signature: TypeAlias = tuple[Hashable, ...]
_log = logging.getLogger("staged.cache")
_DEFAULT_SIGNATURES = 128
#: A server may well have this many sizes of batch, less one.
_SUSPICIOUS_COMPILES = 10
_SAME_LEAVES = "the same arguments were passed in another way, or its code had been dropped"


@dataclass(slots=True)
class Entry:
    compiled: Compiled
    bindings: Bindings
    #: The number of look-ups that there had been when it was last found.
    last_used: int


class Signatures:
    def __init__(self, widening: Widening) -> None:
        self.widening = widening
        self.entries: dict[_Signature, Entry] = {}
        #: The same entries, for calls that need no flattening, by `quick_signature`.
        self.shortcuts: dict[Hashable, Entry] = {}
        #: By a signature of types, the arguments whose values have turned out to matter too.
        self._static: dict[_Signature, tuple[Feed, ...]] = {}
        self.look_ups = self.disk_hits = self.misses = 0
        self._changing = freed_by_fork(threading.RLock())
        self._latest: dict[str, tuple[Hashable, str]] | None = None
        self._causes: Counter[str] = Counter()

    def find(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        compile: Callable[[Arguments], Compiled],
        shortcut: Hashable | None = None,
    ) -> Compiled:
        entry = self.entries.get(self._signature(arguments))
        if entry is None or entry.bindings.rebound():
            with self._changing:
                entry = self._renewed(function, arguments, compile)
        self.look_ups = entry.last_used = self.look_ups + 1
        shortcuts = self.shortcuts  # First: if the entry is dropped from here on, so is this.
        if shortcut is not None and self.entries.get(arguments.signature) is entry:
            shortcuts[shortcut] = entry
        return entry.compiled

    def _signature(self, arguments: Arguments) -> _Signature:
        if not self._static:
            return arguments.signature
        return arguments.signature_with(self._static.get(arguments.signature, ()))

    def _renewed(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        compile: Callable[[Arguments], Compiled],
    ) -> Entry:
        signature, capacity = (
            self._signature(arguments),
            integer_setting("STAGED_CACHE_SIGNATURES", 1),
        )
        rebound = {key: entry.bindings.rebound() for key, entry in self.entries.items()}
        self._keep([key for key, name in rebound.items() if name is None])
        if signature in self.entries:  # Another thread has compiled it.
            return self.entries[signature]

        statics = (leaf.value if isinstance(leaf, Static) else leaf for leaf in arguments.leaves)
        bindings = Bindings([function, *filter(callable, statics)])
        try:
            compiled = compile(arguments)
        finally:
            for its in (bindings, *(entry.bindings for entry in self.entries.values())):
                its.accept_own_assignments()
        recent = sorted(self.entries, key=lambda key: -self.entries[key].last_used)
        self._keep(recent[: (capacity or _DEFAULT_SIGNATURES) - 1])
        if static := compiled._traced._capture.static:
            earlier = self._static.get(arguments.signature, ())
            self._static[arguments.signature] = tuple(sorted({*earlier, *static}))
        entry = Entry(compiled, bindings, self.look_ups)
        self.entries[self._signature(arguments)] = entry
        self._account(compiled, arguments, rebound.get(signature))
        return entry

    def _keep(self, signatures: list[_Signature]) -> None:
        if len(signatures) < len(self.entries):
            self.entries, self.shortcuts = {key: self.entries[key] for key in signatures}, {}
            # Types that no entry has any more are forgotten too.
            self._static = {
                types: feeds
                for types, feeds in self._static.items()
                if any(key[: len(types)] == types for key in signatures)
            }

    def clear(self) -> None:
        with self._changing:
            self._keep([])

    def _account(self, compiled: Compiled, arguments: Arguments, rebound: str | None) -> None:
        """Counts a miss in memory, and says why it happened."""
        capture = compiled._traced._capture
        name, described = capture.name, arguments.described(capture.static)
        changes = _changes(self._latest, described) if self._latest is not None else {}
        if rebound:
            changes = {f"the variable {rebound}": "was rebound"}
        why = "; ".join(map(" ".join, changes.items()))
        unchanged = "this is its first call" if self._latest is None else _SAME_LEAVES
        _log.info("%s was traced: %s", name, why or unchanged)
        self._latest = described
        self._causes.update(changes.keys())
        if compiled._from_disk:
            self.disk_hits += 1
        else:
            self.misses += 1
        if self.disk_hits + self.misses == _SUSPICIOUS_COMPILES and self._causes:
            ((cause, _),) = self._causes.most_common(1)
            warnings.warn(
                f"{name} has been traced {_SUSPICIOUS_COMPILES} times, as {cause} keeps "
                f"changing. This time, {why or unchanged}. Pad arrays to a few sizes, and pass "
                "values that vary as arrays or numbers.",
                RecompileWarning,
                stacklevel=user_depth(),
            )


def _changes(
    old: dict[str, tuple[Hashable, str]], new: dict[str, tuple[Hashable, str]]
) -> dict[str, str]:
    absent = None, "nothing"
    pairs = {name: (old.get(name, absent), new.get(name, absent)) for name in old | new}
    return {
        f"the argument {name}": f"changed from {before[1]} to {after[1]}"
        for name, (before, after) in pairs.items()
        if before[0] != after[0]
    }
