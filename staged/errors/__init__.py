"""The errors that staged raises. Each says what went wrong, where, and what to do next."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from staged.errors.source import SourceLine, user_line

__all__ = [
    "ArgumentError",
    "CacheWarning",
    "DTypeError",
    "DeviceError",
    "InternalError",
    "ModelError",
    "PolicyError",
    "PrecisionWarning",
    "RangeError",
    "RecompileWarning",
    "ShapeError",
    "SizeError",
    "StagedError",
    "TargetError",
    "TracerError",
    "UnsupportedError",
]


@dataclass
class Details:
    """What an error says after its cause. Code that an error passes through may add to it."""

    source: SourceLine | None
    hints: list[str]


class StagedError(Exception):
    """The base of every error that staged raises."""

    def __init__(self, cause: str, hint: str = "", source: SourceLine | None = None) -> None:
        super().__init__(cause)
        self._details = Details(source or user_line(), [hint] if hint else [])

    def __str__(self) -> str:
        place = [f"at {source.with_text()}"] if (source := self._details.source) else []
        return "\n  ".join([self.args[0], *place, *self._details.hints])


def details(error: StagedError) -> Details:
    """A function and not an attribute, so that it stays out of the public interface."""
    return error._details


class ShapeError(StagedError, ValueError, IndexError):
    """Shapes, axes or indices do not fit the operation."""


class SizeError(ShapeError, MemoryError):
    """Arrays need more memory than there is, or something is nested too deeply."""


class DTypeError(StagedError, TypeError):
    """A value has a type that the operation does not take."""


class ArgumentError(StagedError, ValueError, TypeError):
    """An option or an argument is not one of those allowed."""


class PolicyError(ArgumentError):
    """A precision or a policy is invalid, or does not fit the function."""


class RangeError(StagedError, OverflowError, FloatingPointError):
    """A value does not fit the narrow dtype that it was to be converted to."""


class PrecisionWarning(RuntimeWarning):
    """The range guard has moved part of a function to float32."""


class RecompileWarning(RuntimeWarning):
    """One function is being traced again and again."""


class CacheWarning(RuntimeWarning):
    """An entry of the disk cache was damaged, and is being made again."""


class UnsupportedError(StagedError, AttributeError, TypeError):
    """A function or a method that NumPy or JAX has, and staged does not."""


class TracerError(StagedError, TypeError):
    """A traced value was used where its contents, or its finished trace, were needed."""


class TargetError(StagedError, ValueError):
    """The target is unknown, or cannot do what the function needs."""


class DeviceError(StagedError, RuntimeError):
    """The driver or the device is missing, or has failed."""


class ModelError(StagedError, OSError):
    """A model's files are missing, unreachable or damaged."""


class InternalError(StagedError, AssertionError):
    """A fault in staged itself, never in the user's program."""

    def __init__(
        self, cause: str, hint: str = "This is a bug in staged. Please report it."
    ) -> None:
        super().__init__(cause, hint)


def check_choice(
    what: str, value: object, choices: Collection[str], error: type[StagedError] = ArgumentError
) -> None:
    """Raises `error`, and lists the choices, unless `value` is one of them."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise error(f"unknown {what} {value!r}", f"The choices are {listed}.")
