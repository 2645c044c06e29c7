"""The cache in memory: one function's compiled code, for each of its recent signatures."""

from __future__ import annotations

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias

from staged.errors import RecompileWarning
from staged.errors.source import user_depth
from staged.jit.arguments import Arguments, Feed
from staged.jit.capture import Capture
from staged.jit.rebinding import Bindings
from staged.jit.shortcuts import Reorder
from staged.jit.specialization import Specialization
from staged.jit.state import NO_STATE
from staged.jit.symbols import SizeHistory
from staged.jit.traced import TracedFunction
from staged.precision.widening import Widening
from staged.support.collecting import seldom_collecting
from staged.support.locks import freed_by_fork
from staged.support.settings import integer_setting

_Signature: TypeAlias = tuple[Hashable, ...]
_log = logging.getLogger("staged.cache")
_DEFAULT_SIGNATURES = 128
#: The trace that gives a `RecompileWarning`. A server may well need all the earlier ones.
_SUSPICIOUS_TRACES = 10
#: How many earlier traces of the same types a new one is compared with, to share their code.
_MOST_LENDERS = 4
#: Where sizes vary, one entry gets a shortcut for each shape that it is called with.
_MOST_SHORTCUTS = 4096
_SAME_LEAVES = "the same arguments were passed in another way, or its code had been dropped"


@dataclass(slots=True)
class Entry:
    """One signature's code, and the variables that its trace depended on."""

    specialization: Specialization
    bindings: Bindings
    #: The number of look-ups that there had been when it was last found.
    last_used: int

    @property
    def traced(self) -> TracedFunction:
        return self.specialization.traced

    def has_changed(self, arguments: Arguments) -> bool:
        """Whether an object among these is not as it was when it was traced."""
        return arguments.state is not NO_STATE and not self.traced.state.matches(arguments.state)

    def is_stale(self) -> bool:
        return self.traced.state.is_orphaned or self.bindings.rebound() is not None


class MemoryCache:
    """Finds a call's specialization by its signature, and says why when there is none."""

    def __init__(self, widening: Widening, of_instance: bool = False) -> None:
        self.widening, self._of_instance = widening, of_instance
        self.entries: dict[_Signature, Entry] = {}
        #: The same entries, for calls that need no flattening, by the key of `describe`.
        self.shortcuts: dict[Hashable, tuple[Entry, Reorder]] = {}
        #: By a signature of types alone, the array arguments whose values a trace has read.
        self._static: dict[_Signature, tuple[Feed, ...]] = {}
        self.look_ups = self.disk_hits = self.misses = self._traces = 0
        self._changing = freed_by_fork(threading.RLock())
        self._latest: dict[str, tuple[Hashable, str]] | None = None
        self._causes: Counter[str] = Counter()
        self.sizes = SizeHistory()

    def find(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        trace: Callable[[Arguments], TracedFunction],
    ) -> Specialization:
        entry = self._entry(arguments)
        if entry is None or entry.bindings.rebound() or entry.has_changed(arguments):
            with self._changing, seldom_collecting():
                entry = self._renewed(function, arguments, trace)
        self.look_ups = entry.last_used = self.look_ups + 1
        return entry.specialization

    def add_shortcut(self, key: Hashable, arguments: Arguments, reorder: Reorder) -> None:
        shortcuts = self.shortcuts  # Read first: a thread that drops the entry replaces this too.
        if (entry := self._entry(arguments)) and not self._static.get(entry.traced.types):
            if len(shortcuts) >= _MOST_SHORTCUTS:
                shortcuts.clear()
            shortcuts[key] = entry, reorder

    def _entry(self, arguments: Arguments) -> Entry | None:
        """The entry for this very signature, or else the newest whose sizes vary and take these."""
        if (entry := self.entries.get(self._signature(arguments))) is not None:
            return entry
        general = [x for x in reversed([*self.entries.values()]) if x.traced.capture.coverage]
        # Only a run tells which of these serves a call's data, and the latest is the likeliest.
        general.sort(key=lambda entry: -entry.last_used if entry.traced.capture.findings else 0)
        return next((entry for entry in general if entry.traced.is_for(arguments)), None)

    def _signature(self, arguments: Arguments) -> _Signature:
        if not self._static:
            return arguments.signature
        return arguments.signature_with(self._static.get(arguments.types, ()))

    def _renewed(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        trace: Callable[[Arguments], TracedFunction],
    ) -> Entry:
        capacity = integer_setting("STAGED_CACHE_SIGNATURES", 1) or _DEFAULT_SIGNATURES
        entries, cause = self.entries, {}
        if entry := self._entry(arguments):
            if name := entry.bindings.rebound():
                cause = {f"the variable {name}": "was rebound"}
            elif entry.has_changed(arguments):
                cause = {"an object among the arguments": "has other contents"}
            else:  # Another thread has compiled it.
                return entry
        alike = [
            x.specialization
            for x in entries.values()
            if x.traced.types == arguments.types or x.traced.capture.coverage
        ]
        self._keep([key for key, x in entries.items() if x is not entry and not x.is_stale()])

        traced, bindings = self._traced(function, arguments, trace)
        specialization = Specialization(traced)
        compilation = specialization.compilation
        if not any(compilation.borrow(other.compilation) for other in alike[-_MOST_LENDERS:]):
            from_disk = compilation.load().from_disk
            self.disk_hits += from_disk and not arguments.has_missed
            self.misses += not (from_disk or arguments.has_missed)
        recent = sorted(self.entries, key=lambda key: -self.entries[key].last_used)
        self._keep(recent[: capacity - 1])
        if static := traced.capture.static_feeds:
            earlier = self._static.get(arguments.types, ())
            self._static[arguments.types] = tuple(sorted({*earlier, *static}))
        entry = Entry(specialization, bindings, self.look_ups)
        # A signature may have several entries, for different data.
        own = [id(entry)] if traced.capture.findings else []
        self.entries[(*self._signature(arguments), *own)] = entry
        if not arguments.has_missed:
            self._explain(traced.capture, arguments, cause)
        arguments.has_missed = True
        return entry

    def _traced(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        trace: Callable[[Arguments], TracedFunction],
    ) -> tuple[TracedFunction, Bindings]:
        # The cache must keep alive neither a method's instance nor an argument.
        passed, weakly = (
            arguments.python_values(),
            self._of_instance or arguments.state is not NO_STATE,
        )
        before = Bindings(function, passed, weakly)
        try:
            traced = trace(arguments)
        finally:
            for its in (before, *(entry.bindings for entry in self.entries.values())):
                its.accept_own_assignments()
        # Found again, since the trace may have imported a module or made a layer.
        bindings = Bindings(function, passed, weakly)
        bindings.recall(before)
        return traced, bindings

    def _keep(self, signatures: list[_Signature]) -> None:
        if len(signatures) < len(self.entries):
            self.entries, self.shortcuts = {key: self.entries[key] for key in signatures}, {}
            # Types that no entry has any more are forgotten too.
            types = {entry.traced.types for entry in self.entries.values()}
            self._static = {key: feeds for key, feeds in self._static.items() if key in types}

    def clear(self) -> None:
        with self._changing:
            self._keep([])
            self.sizes = SizeHistory()

    def _explain(self, capture: Capture, arguments: Arguments, cause: dict[str, str]) -> None:
        """Logs why the function was traced, and warns if that keeps happening."""
        name, described = capture.name, arguments.described(capture.static_feeds)
        changes = cause or (_changes(self._latest, described) if self._latest is not None else {})
        why = "; ".join(map(" ".join, changes.items()))
        unchanged = "this is its first call" if self._latest is None else _SAME_LEAVES
        _log.info("%s was traced: %s", name, why or unchanged)
        self._latest = described
        self._causes.update(changes.keys())
        self._traces += 1
        if self._traces == _SUSPICIOUS_TRACES and self._causes:
            ((usual, _),) = self._causes.most_common(1)
            warnings.warn(
                f"{name} has been traced {_SUSPICIOUS_TRACES} times, as {usual} keeps "
                f"changing. This time, {why or unchanged}. If sizes vary, compile with "
                'shapes="auto", or name them in `shapes`. Pass values that vary as arrays or '
                "numbers.",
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
