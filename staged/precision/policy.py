"""`Policy`: which ops run in a narrow dtype, and its stored form."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from staged.errors import PolicyError
from staged.files import write_atomically

_FORMAT, _VERSION = "staged.policy", 1
_DTYPES = ("float16", "bfloat16", "float32")
_MODES = ("always", "follow", "never")
DEFAULT_MODES = {"matmul": "always", "conv": "always", "elementwise": "never", "reduction": "never"}


@dataclass(frozen=True, repr=False)
class Policy:
    """A precision with exceptions. Pass it wherever a precision is taken.

    dtype: "float16", "bfloat16", "float32", or None for a function as it is written.
    ops: a mode for "matmul", "conv", "elementwise" or "reduction".
    scopes: a mode for the products within a `named_scope`. "never" holds for every op there.
    sites: a mode for one op, by the name that `precision_report` gives it.
    site_count: how many products the function must have, since a site's name is a position.

    The modes are "always", "never", and "follow": narrow where the operands come from narrowed
    ops. A site outranks a scope, which outranks a kind of op. Sums and the statistics of norms
    stay in float32 whatever the policy says.
    """

    dtype: str | None = "float16"
    _: KW_ONLY
    ops: Mapping[str, str] = field(default_factory=dict)
    scopes: Mapping[str, str] = field(default_factory=dict)
    sites: Mapping[str, str] = field(default_factory=dict)
    site_count: int | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            _check_choice("precision", self.dtype, _DTYPES)
        for name in ("ops", "scopes", "sites"):
            modes = getattr(self, name)
            if not isinstance(modes, Mapping) or not all(isinstance(key, str) for key in modes):
                raise PolicyError(f"{name}={modes!r} must map names to modes")
            for mode in modes.values():
                _check_choice("mode", mode, _MODES)
            object.__setattr__(self, name, MappingProxyType(dict(modes)))
        for kind in self.ops:
            _check_choice("kind of op", kind, tuple(DEFAULT_MODES))
        count = self.site_count
        if count is not None and (type(count) is not int or count < 0):
            raise PolicyError(f"site_count={count!r} is not a count")

    def _options(self) -> dict[str, Any]:
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return {name: dict(x) if isinstance(x, Mapping) else x for name, x in values.items()}

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": _VERSION, **self._options()}, indent=2)

    @staticmethod
    def from_json(text: str | bytes) -> Policy:
        try:
            stored = json.loads(text)
        except (ValueError, TypeError, RecursionError) as error:
            raise PolicyError(f"this is not a policy, as it is not JSON: {error}") from None
        if not isinstance(stored, dict) or stored.pop("format", None) != _FORMAT:
            raise PolicyError(f'this is not a policy: it lacks "format": "{_FORMAT}"')
        version = stored.pop("version", None)
        if type(version) is not int or version != _VERSION:
            raise PolicyError(
                f"the policy has version {version!r}, and this release reads version {_VERSION}",
                "If a later release wrote it, upgrade staged.",
            )
        for name in stored:
            _check_choice("field", name, tuple(item.name for item in fields(Policy)))
        return Policy(**stored)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_json() + "\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Policy:
        try:
            return Policy.from_json(Path(path).read_bytes())
        except PolicyError as error:
            raise PolicyError(
                f"cannot load {path}: {error.args[0]}", " ".join(error._hints)
            ) from None

    def __hash__(self) -> int:
        return hash((self.dtype, frozenset(self.sites.items())))

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        options = [f"{k}={v!r}" for k, v in self._options().items() if v and k != "dtype"]
        return f"Policy({', '.join([repr(self.dtype), *options])})"


def _check_choice(what: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise PolicyError(
            f"unknown {what} {value!r}", f"The choices are {', '.join(map(repr, choices))}."
        )


def as_policy(precision: Any) -> Policy:
    return precision if isinstance(precision, Policy) else Policy(precision)


def widened(policy: Policy, sites: list[str], site_count: int) -> Policy:
    if not sites:
        return policy
    modes = {**policy.sites, **dict.fromkeys(sites, "never")}
    return replace(policy, sites=modes, site_count=site_count)
