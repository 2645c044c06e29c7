"""Answers a trace that asks for a size which depends on data, or for fresh random numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable

from staged.errors.source import SourceLine, user_line
from staged.frontend.static_values import Needs, known_value
from staged.ir.sizes import most
from staged.ir.sizes.assumptions import Questions
from staged.ir.tracing import Array, Tracer
from staged.jit.arguments import Arguments

#: What a size is traced at until a call has found it. It is neither 0 nor 1, and divides well.
_TYPICAL = 60
#: A bound that is guessed is a power of two: this many times the size or more, and at least this.
_HEADROOM, _LEAST_GUESS = 4, 4096
_LARGEST = 2**31 - 1


class NotFoundYet(BaseException):
    """A trace at fixed sizes needs one that no call has found. No traced code may catch this."""


class Asked:
    """One trace's `Unknowns`. Without `questions`, its sizes are those that the call has found."""

    def __init__(self, arguments: Arguments, questions: Questions | None = None) -> None:
        self._arguments, self._questions = arguments, questions
        self.are_symbols = questions is not None
        self._occurrences: Counter[SourceLine | None] = Counter()
        self._sizes: dict[int, int] = {}
        #: The scalar behind each size. Its key names it in every trace of the function.
        self.counts: dict[Hashable, Tracer] = {}
        #: Makes the input that holds a call's random key.
        self.new_entropy: Callable[[], Array] = lambda: arguments.entropy
        self._entropy: Array = None

    def size(self, count: Tracer, number: int, limit: int | None) -> int:
        self._occurrences[line := user_line()] += 1
        if number not in self._sizes:
            self.counts[key := (line, self._occurrences[line])] = count
            self._sizes[number] = self._new_size(key, count, limit)
        return self._sizes[number]

    def _new_size(self, key: Hashable, count: Tracer, limit: int | None) -> int:
        found, questions = self._arguments.found, self._questions
        if questions is None:
            if key not in found:
                raise NotFoundYet
            return found[key]
        if key not in questions.assumed.found:
            value = found[key] if key in found else _likely(count, questions)
            if limit is not None:  # Another trace may have found it in another branch.
                value = max(min(value, questions.assumed.now(limit)), 0)
            low, high = int(value < 0), _guess(abs(value)) if limit is None else most(limit)
            high = min(high, 2 * abs(value)) if self._arguments.is_cramped else high
            ends = (abs(value),) * 2 if abs(value) > _LARGEST else (low, min(high, _LARGEST))
            questions.assumed = questions.assumed.finding(key, value, *ends)
        return self.size_of(key)

    def size_of(self, key: Hashable) -> int:
        assert self._questions is not None
        return self._questions.assumed.found[key]

    def entropy(self) -> Array:
        if self._entropy is None:
            self._entropy = self.new_entropy()
        return self._entropy


def _likely(count: Tracer, questions: Questions) -> int:
    """One that follows from other sizes is worked out, by questions that leave no mark."""
    with Questions(questions.assumed, True).answering():
        known = known_value(count, Needs.CONSTANTS, fixes=True)
    return _TYPICAL if known is None else questions.assumed.now(known.item())


def _guess(size: int) -> int:
    return max(1 << (_HEADROOM * size - 1).bit_length(), _LEAST_GUESS)
