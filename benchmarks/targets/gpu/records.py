"""What the parent process and its worker tell each other: a case to run, and what came of it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field


class Status(enum.Enum):
    """A case has the first of these that applies to it."""

    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    ERROR = "error"
    WRONG = "wrong"
    #: The budget or the user stopped it, which is no fault of the device.
    UNFINISHED = "unfinished"
    #: Not what NumPy gives, in a way that docs/numerics.md allows a device.
    DIFFERS = "differs"
    RIGHT = "right"
    SKIPPED = "skipped"
    NOT_RUN = "not run"

    @property
    def is_failure(self):
        return self in (Status.CRASHED, Status.TIMED_OUT, Status.ERROR, Status.WRONG)


@dataclass(frozen=True)
class Case:
    """A worker calls `run(trial, *arguments)`. It is pickled, so `run` is a module's function."""

    name: str
    run: Callable
    arguments: tuple = ()
    #: For `Target.vulkan`.
    options: dict = field(default_factory=dict)
    #: A feature in the device's limits, or a kind of device, without which the case is skipped.
    needs: str | None = None
    #: A step of the case that takes this many seconds counts as hung.
    timeout: float = 30


@dataclass(frozen=True)
class Comparison:
    label: str
    status: Status
    detail: str = ""


@dataclass
class Outcome:
    """Filled in while the case runs, so a crash loses nothing that was found before it."""

    case: Case
    #: How the case ended, unless it ran to its end.
    ending: Status | None = Status.NOT_RUN
    reason: str = ""
    #: What the worker was last doing.
    step: str = "starting the worker"
    comparisons: list[Comparison] = field(default_factory=list)
    #: The columns of its row in the table of timings, and any other findings, by name.
    figures: dict = field(default_factory=dict)
    profile: str = ""
    #: What the worker and the driver printed: warnings, and the stack at a crash or a hang.
    log: str = ""
    seconds: float = 0

    @property
    def status(self):
        found = {self.ending, *(comparison.status for comparison in self.comparisons)}
        return next((status for status in Status if status in found), Status.RIGHT)
