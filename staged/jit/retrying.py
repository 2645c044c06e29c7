"""The only retry after an alarm: the offending sites are mended, and the work is done again."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from staged.jit.compilation import Compilation
from staged.jit.findings import Uncovered
from staged.jit.traced import TracedFunction
from staged.jit.weights import OutOfRange
from staged.precision.widening import Offence, range_error
from staged.support.locks import freed_by_fork

_Result = TypeVar("_Result")
_log = logging.getLogger("staged.precision")


class Retrying:
    """One trace's code, which gives way to wider code when the guard raises an alarm.

    Its methods add to `widened` the sites that the user has yet to be told of.
    """

    def __init__(self, traced: TracedFunction, compilation: Compilation | None = None) -> None:
        self.traced, self.compilation = traced, compilation or traced.compilation()
        self._replacing = freed_by_fork(threading.RLock())

    def attempt(
        self,
        work: Callable[[Compilation, Sequence[Any]], _Result],
        leaves: Sequence[Any],
        widened: list[Offence],
    ) -> _Result:
        """Does `work` again and again until it raises no alarm."""
        while True:
            compilation = self.compilation
            try:
                return work(compilation, leaves)
            except OutOfRange as caught:
                alarm = caught  # Acted on below, so that an error there does not chain to it.
            self.answer(compilation, alarm, leaves, widened)

    def catch_up(self) -> None:
        """Takes on what the function has learnt since this was compiled."""
        with self._replacing:
            if self.compilation.precision is not self.traced.widening.precision:
                self.compilation = self.traced.compilation()

    def answer(
        self, failed: Compilation, alarm: OutOfRange, leaves: Sequence[Any], widened: list[Offence]
    ) -> None:
        """Replaces the compilation that raised `alarm`."""
        narrowed, alarms = failed.narrow(), alarm.alarms
        if not alarm.in_weights:  # What follows the first alarm was computed from spoilt values.
            order = list(narrowed.watches)
            alarms = [min(alarms, key=lambda its: order.index(its.watch))]
        found = narrowed.offences(alarms)
        if self.traced.widening.on_overflow == "raise":
            raise range_error(found)
        with self._replacing:
            if self.compilation is failed:  # Otherwise another thread has replaced it.
                if len(narrowed.decided.sites) > len(found) and not alarm.in_weights:
                    found = self._probe(leaves) or found
                self._mend(found, narrowed.decided.site_count, widened)

    def look_ahead(self, leaves: Sequence[Any], widened: list[Offence]) -> None:
        """Finds a call's alarms without making it, for one that they might keep from ending."""
        on_overflow = self.traced.widening.on_overflow
        if on_overflow != "ignore" and (found := self._probe(leaves)):
            if on_overflow == "raise":
                raise range_error(found)
            self._mend(found, self.compilation.narrow().decided.site_count, widened)

    def _mend(self, found: Sequence[Offence], site_count: int, widened: list[Offence]) -> None:
        # In a function with state, small rows are mostly gradients. They get ever smaller, and
        # widening would leave no product narrow.
        has_state = bool(self.traced.capture.donated)
        modes = {x.site: "scaled" if has_state and x.is_scalable else "never" for x in found}
        news = self.traced.widening.learn(modes, site_count)
        for offence in found:
            if news.get(offence.site) == "never":
                widened.append(offence)
            elif offence.site in news:
                _log.info("%s. Its rows are now scaled.", offence)
        self.catch_up()

    def _probe(self, leaves: Sequence[Any]) -> list[Offence]:
        """Every site that is out of range when all is computed in float32."""
        probe = self.traced.compilation(probing=True)
        try:
            probe.load().run(leaves)
        except OutOfRange as alarm:
            return probe.narrow().offences(alarm.alarms)
        except Uncovered:  # In float32 the call has other sizes.
            return []
        return []
