"""The table that pool.ll walks: a %Launch for each step, and then the words that those point to."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from staged.ir.dtypes import NDArray
from staged.ir.sizes import varies
from staged.targets.bases import Bases
from staged.targets.program import Jump, NativeKernel, Program

LAUNCH_WORDS = 4


class LaunchTable:
    """A program's table, of which each call in progress has a copy with its own sizes in it."""

    def __init__(
        self, program: Program, kernels: Sequence[NativeKernel], address: Callable[[str], int]
    ) -> None:
        bases, words = Bases(program), [0] * (LAUNCH_WORDS * len(program.steps))
        self._pointers = []
        places: tuple[int, ...]
        for at, step in enumerate(program.steps):
            if isinstance(step, Jump):
                head, places = (0, step.to), bases.locate(step.unless) if step.unless else ()
            else:
                kernel = kernels[step.kernel]
                head = address(kernel.symbol), kernel.tasks
                places = *(x for place in step.buffers for x in bases.locate(place)), *kernel.sizes
            joins = not isinstance(step, Jump) and step.joins
            first = LAUNCH_WORDS * at
            words[first : first + LAUNCH_WORDS] = *head, 8 * len(words) if places else 0, joins
            self._pointers += [first + 2] * bool(places)
            words += places
        self._words = np.array([0 if varies(word) else word for word in words], np.int64)
        varying = {at: word for at, word in enumerate(words) if varies(word)}
        numbers = {size: at for at, size in enumerate(dict.fromkeys(varying.values()))}
        #: The sizes in it, each once.
        self.sizes = list(numbers)
        self._positions = np.array(list(varying), np.intp)
        self._numbers = np.array([numbers[size] for size in varying.values()], np.intp)

    def copy(self) -> NDArray:
        words = self._words.copy()
        words[self._pointers] += words.ctypes.data
        return words

    def fill(self, copy: NDArray, values: Sequence[int]) -> None:
        """Writes the value of each of `sizes` into a copy."""
        copy[self._positions] = np.array(values, np.int64)[self._numbers]

    def flag_offset(self, copy: NDArray, position: int) -> int:
        """Where in the arena the flag of the jump at this position lies."""
        return int(copy[self._words[LAUNCH_WORDS * position + 2] // 8 + 1])
