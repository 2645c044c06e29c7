"""`Config`: a checkpoint's `config.json`, which decides the architecture."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from staged.errors import ModelError
from staged.support.strict_json import parse_json

_MOST_LABELS = 10**7


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        found = parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(found, dict):
        raise ModelError(f"cannot read {path}: it is not a JSON object")
    return found


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


#: For each type of setting, how to describe it and how to recognise it in JSON.
_KINDS: dict[type, tuple[str, Any]] = {
    int: ("a positive integer", _is_count),
    type(None): ("a positive integer or null", lambda x: x is None or _is_count(x)),
    float: (
        "a number from 0 up",
        lambda x: type(x) in (int, float) and 0 <= x <= sys.float_info.max,
    ),
    bool: ("true or false", lambda x: type(x) is bool),
    str: ("a string", lambda x: type(x) is str),
    tuple: (
        "a list of positive integers",
        lambda x: type(x) is list and x and all(map(_is_count, x)),
    ),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """Settings by their names in transformers. Each refusal names the file and the key."""

    path: Path
    values: dict[str, Any]
    #: The keys that lead to `values`, if they are a section of the file.
    within: str = ""

    @staticmethod
    def read(path: Path) -> Config:
        """The settings in `path`, or none if there is no such file."""
        config = Config(path, read_object(path) if os.path.lexists(path) else {})
        for key in ("quantization_config", "pruned_heads"):
            if config.values.get(key):
                raise ModelError(f"{path} has a {key}, which is not supported")
        return config

    def refusal(self, key: str, value: Any, wanted: str) -> ModelError:
        return ModelError(
            f"in {self.path}, {self.within}{key} is {json.dumps(value):.80}, and must be {wanted}"
        )

    def get(self, key: str, default: Any) -> Any:
        """A setting of the same type as `default`. None stands for an optional integer."""
        if key not in self.values:
            return default
        value, (wanted, fits) = self.values[key], _KINDS[type(default)]
        if not fits(value):
            raise self.refusal(key, value, wanted)
        return value if default is None else type(default)(value)

    def choice(self, key: str, default: str, choices: Collection[str]) -> str:
        value: str = self.get(key, default)
        if value not in choices:
            raise self.refusal(key, value, f"one of {', '.join(choices)}")
        return value

    def section(self, key: str) -> Config:
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise self.refusal(key, values, "an object")
        return Config(self.path, values, f"{self.within}{key}.")

    def require(self, **supported: Any) -> None:
        """Refuses other values for these keys, which would change the network's results."""
        for key, value in supported.items():
            found = self.values.get(key, value)
            # transformers writes null for a switch that does not apply.
            if found != value and not (found is None and value is False):
                wanted = f"{json.dumps(value)}: nothing else is supported"
                raise self.refusal(key, found, wanted)

    def applied_to(self, network: Any, **aliases: str) -> Any:
        """A copy of a dataclass, with the settings that its fields are named after.

        `aliases` gives a field's other name, which outranks its own as it does in transformers.
        """
        found = {}
        for name, default in vars(network).items():
            if type(default) in _KINDS:
                found[name] = self.get(
                    aliases[name] if aliases.get(name) in self.values else name, default
                )
        return dataclasses.replace(network, **found)

    def check_heads(self, network: Any, heads: str, width: str) -> None:
        """Refuses a network whose field `heads` does not divide its field `width`."""
        count, size = getattr(network, heads), getattr(network, width)
        if size % count:
            raise self.refusal(heads, count, f"a divisor of {width}, which is {size}")

    def labels(self) -> tuple[str, ...]:
        """The name of each class, if the file has them."""
        names = self.section("id2label").values
        try:
            count = max(map(int, names), default=-1) + 1
        except ValueError as error:
            raise self.refusal("id2label", names, "keyed by the classes' numbers") from error
        if count > _MOST_LABELS:
            raise self.refusal("id2label", names, f"keyed by numbers below {_MOST_LABELS:,}")
        return tuple(names.get(str(number), "N/A") for number in range(count))
