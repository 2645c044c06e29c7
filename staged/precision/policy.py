"""`Policy`: which ops run in a narrow dtype, and its stored form."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from staged.errors import PolicyError, check_choice, details
from staged.support.files import write_atomically
from staged.support.strict_json import parse_json

_FORMAT = "staged.policy"
#: The bits of a weight on each quantised rung.
BITS = {"int4": 4, "int8": 8}
#: Each precision and each mode, with the first version of the format that has it.
RUNGS = {"float16": 1, "bfloat16": 1, "float32": 1, **dict.fromkeys(BITS, 2)}
_MODES = {"always": 1, "follow": 1, "never": 1, "scaled": 2, **dict.fromkeys(RUNGS, 2)}
_LATEST = max(_MODES.values())
DEFAULT_MODES = {
    **dict.fromkeys(("matmul", "conv", "table"), "always"),
    **dict.fromkeys(("elementwise", "reduction"), "never"),
}


@dataclass(frozen=True, repr=False)
class Policy:
    """A precision with exceptions. Pass it wherever a precision is taken.

    dtype: "float16", "bfloat16", "float32", "int8", "int4", or None for a function as written.
    ops: a mode for "matmul", "conv", "table", "elementwise" or "reduction".
    scopes: a mode for the products within a `named_scope`. "never" holds for every op there.
    sites: a mode for one op, by the name that `precision_report` gives it.
    site_count: how many products the function must have, since a site's name is a position.

    The modes are "always", "never", "follow": narrow where the operands come from narrowed ops,
    "scaled": narrow, after small rows are scaled by a power of two, and the name of any precision.
    A site outranks a scope, which outranks a kind of op. Sums and the statistics of norms stay in
    float32 whatever the policy says.
    """

    dtype: str | None = "float16"
    _: KW_ONLY
    ops: Mapping[str, str] = field(default_factory=dict)
    scopes: Mapping[str, str] = field(default_factory=dict)
    sites: Mapping[str, str] = field(default_factory=dict)
    site_count: int | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            check_choice("precision", self.dtype, RUNGS, PolicyError)
        for name in ("ops", "scopes", "sites"):
            modes = getattr(self, name)
            if not isinstance(modes, Mapping) or not all(isinstance(key, str) for key in modes):
                raise PolicyError(f"{name}={modes!r} must map names to modes")
            for mode in modes.values():
                check_choice("mode", mode, _MODES, PolicyError)
            object.__setattr__(self, name, MappingProxyType(dict(modes)))
        for kind in self.ops:
            check_choice("kind of op", kind, DEFAULT_MODES, PolicyError)
        count = self.site_count
        if count is not None and (type(count) is not int or count < 0):
            raise PolicyError(f"site_count={count!r} is not a count")

    def to_json(self) -> str:
        """Its stored form, which every later release reads."""
        needed = [_MODES[mode] for mode in _modes(self)] + [2] * ("table" in self.ops)
        version = max([RUNGS.get(self.dtype or "", 1), *needed])
        return json.dumps({"format": _FORMAT, "version": version, **policy_fields(self)}, indent=2)

    @staticmethod
    def from_json(text: str | bytes) -> Policy:
        """Reads what `to_json` wrote. Anything else is a `PolicyError`."""
        try:
            stored = parse_json(text)
        except ValueError as error:
            raise PolicyError(f"this is not a policy, as {error}") from None
        if not isinstance(stored, dict) or stored.pop("format", None) != _FORMAT:
            raise PolicyError(f'this is not a policy: it lacks "format": "{_FORMAT}"')
        version = stored.pop("version", None)
        if type(version) is not int or not 1 <= version <= _LATEST:
            raise PolicyError(
                f"the policy has version {version!r}, and this release reads 1 to {_LATEST}",
                "If a later release wrote it, upgrade staged.",
            )
        for name in stored:
            check_choice("field", name, [item.name for item in fields(Policy)], PolicyError)
        return Policy(**stored)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON. A failure leaves an earlier file whole."""
        write_atomically(path, self.to_json() + "\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Policy:
        """Reads a file that `save` wrote."""
        try:
            return Policy.from_json(Path(path).read_bytes())
        except PolicyError as error:
            raise PolicyError(
                f"cannot load {path}: {error.args[0]}", " ".join(details(error).hints)
            ) from None

    def __hash__(self) -> int:
        return hash((self.dtype, frozenset(self.sites.items())))

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        options = [f"{k}={v!r}" for k, v in policy_fields(self).items() if v and k != "dtype"]
        return f"Policy({', '.join([repr(self.dtype), *options])})"


def _modes(policy: Policy) -> tuple[str, ...]:
    return *policy.ops.values(), *policy.scopes.values(), *policy.sites.values()


def quantises(policy: Policy) -> bool:
    """Whether it asks for int8 or int4 anywhere."""
    return not BITS.keys().isdisjoint((policy.dtype, *_modes(policy)))


def policy_fields(policy: Policy) -> dict[str, Any]:
    values = {item.name: getattr(policy, item.name) for item in fields(policy)}
    return {name: dict(x) if isinstance(x, Mapping) else x for name, x in values.items()}


def as_policy(precision: Any) -> Policy:
    return precision if isinstance(precision, Policy) else Policy(precision)


def with_sites(policy: Policy, modes: Mapping[str, str], site_count: int) -> Policy:
    if not modes:
        return policy
    return replace(policy, sites={**policy.sites, **modes}, site_count=site_count)
