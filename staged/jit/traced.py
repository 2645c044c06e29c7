"""`TracedFunction`: a trace with its options, and which calls it serves."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from staged.jit.arguments import Arguments, Parameters
from staged.jit.capture import Capture
from staged.jit.compilation import Compilation
from staged.jit.findings import Progress
from staged.jit.shapes import AxisOf
from staged.jit.state import State
from staged.precision.widening import Widening
from staged.targets.target import Target


@dataclass(frozen=True)
class TracedFunction:
    """A function's graph for one signature, with the options that it is to be compiled under."""

    capture: Capture
    parameters: Parameters
    target: Target
    widening: Widening
    #: Of the arguments that it was traced on, as `Arguments` has them.
    signature: tuple[Hashable, ...]
    state: State
    #: The values of the capture's static feeds.
    values: list[bytes]

    @property
    def types(self) -> Any:
        return self.signature[0]

    def takes(self, arguments: Arguments) -> bool:
        """Whether these have its types and static values. The graph may still not be theirs."""
        coverage, given = self.capture.coverage, arguments.types
        has_types = (
            coverage.covers(self.types, given, arguments.leaves)
            if coverage
            else given == self.types
        )
        return (
            has_types
            and arguments.values(self.capture.static_feeds) == self.values
            and self._takes_data(arguments)
        )

    def _takes_data(self, arguments: Arguments) -> bool:
        """Whether it may serve the call, as far as that has found its sizes."""
        capture, found = self.capture, arguments.found
        if capture.is_pinned or any(capture is other for other in arguments.ruled_out):
            return False
        if not (capture.findings and capture.coverage and found):
            return True
        given = capture.coverage.sizes(arguments.leaves)
        return Progress(capture.findings, found).values(given, found) is not None

    def differs_only_at(self, axes: Collection[AxisOf], arguments: Arguments) -> bool:
        """Whether these have its types, but for the sizes of `axes`."""
        given: list[Any] = list(arguments.types)
        if given[0] != self.types[0]:
            return False
        for leaf, axis in axes:
            (shape, dtype), traced = given[leaf + 1], self.types[leaf + 1][0]
            if isinstance(traced, tuple):
                given[leaf + 1] = (
                    (*shape[:axis], *traced[axis : axis + 1], *shape[axis + 1 :]),
                    dtype,
                )
        return bool(tuple(given) == self.types)

    def fits(self, arguments: Arguments) -> bool:
        """Whether tracing these would give the same graph."""
        return self.is_for(arguments) and self.state.matches(arguments.state)

    def is_for(self, arguments: Arguments) -> bool:
        """Whether these have its signature, but for the sizes that vary."""
        return self.takes(arguments) and arguments.signature[1:] == self.signature[1:]

    def compilation(self, probing: bool = False) -> Compilation:
        """With the sites that have been widened by now."""
        return Compilation(self.capture, self.widening.precision, self.target, probing)
