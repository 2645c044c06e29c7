"""Flattens a call's arguments, and gives the signature that compiled code is cached by."""

from __future__ import annotations

import copy
import inspect
import reprlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staged import trees
from staged.errors import ArgumentError, StagedError
from staged.frozen import Frozen
from staged.ir import dtypes
from staged.ir.tracing import Tracer, refuse_escaped, type_of
from staged.leaves import leaf_key, normalised, static_key, too_deep
from staged.resident import DeviceArray

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Static:
    """Hides a static argument from flattening."""

    value: Any


class Feed(NamedTuple):
    """Where an input's value is: a leaf of the call, or one `within` that frozen leaf."""

    leaf: int
    within: int | None = None


class Parameters:
    """A function's parameter names, and which are static or donated."""

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: Any,
        static_argnames: Any,
        donate_argnums: Any = (),
    ) -> None:
        numbers = _as_tuple(static_argnums, int, "static_argnums")
        donated = _as_tuple(donate_argnums, int, "donate_argnums")
        names = _as_tuple(static_argnames, str, "static_argnames")
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        kinds = {parameter.kind for parameter in parameters}
        self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        count, known = len(self._positional), [parameter.name for parameter in parameters]
        any_number = inspect.Parameter.VAR_POSITIONAL in kinds
        unknown: list[Any] = [
            n for n in numbers + donated if not any_number and not -count <= n < count
        ]
        unknown += [
            n for n in names if n not in known and inspect.Parameter.VAR_KEYWORD not in kinds
        ]
        if unknown:
            raise ArgumentError(
                f"the argument {unknown[0]!r} is not a parameter of the function",
                f"Its parameters are: {', '.join(known)}.",
            )
        self._static_numbers = {n if any_number else n % count for n in numbers}
        self._static_numbers.update(at for at, name in enumerate(self._positional) if name in names)
        self._static_names = {*names, *(self.name(at) for at in self._static_numbers if at >= 0)}
        self.donated = {n if any_number else n % count for n in donated}
        if both := self.donated & self._static_numbers:
            raise ArgumentError(f"the argument {self.name(min(both))} is both static and donated")

    def without_first(self) -> Parameters:
        """Those of the method, once it is bound to an instance."""
        bound = copy.copy(self)
        bound._positional = self._positional[1:]
        bound._static_numbers = {n - (n > 0) for n in self._static_numbers if n}
        bound.donated = {n - (n > 0) for n in self.donated if n}
        return bound

    def name(self, position: int) -> str:
        return (
            self._positional[position] if position < len(self._positional) else f"args[{position}]"
        )

    def mark_static(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not (self._static_numbers or self._static_names):
            return args, kwargs
        static = {number + len(args) if number < 0 else number for number in self._static_numbers}
        return (
            tuple(Static(arg) if at in static else arg for at, arg in enumerate(args)),
            {key: Static(arg) if key in self._static_names else arg for key, arg in kwargs.items()},
        )


def _as_tuple(values: Any, type: type, option: str) -> tuple[Any, ...]:
    items = tuple(values) if isinstance(values, list | tuple | set | range) else (values,)
    if values is not None and not all(isinstance(item, type) for item in items):
        raise ArgumentError(f"{option}={values!r} must be one {type.__name__} or several")
    return () if values is None else items


def _in_words(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray | DeviceArray):
        return str(type_of(leaf))
    if isinstance(leaf, Frozen):
        return repr(leaf)
    if isinstance(leaf, int | float):
        return f"a Python {type(leaf).__name__}"
    return reprlib.repr(leaf.value if isinstance(leaf, Static) else leaf)


def quick_signature(args: tuple[Any, ...]) -> Hashable | None:
    """For arguments that are their own leaves and need no conversion. Otherwise None."""
    keys: list[Any] = []
    for arg in args:
        if type(arg) is np.ndarray:
            keys += arg.shape, arg.dtype
        elif type(arg) is Frozen:
            keys.append(arg._signature)
        elif type(arg) is float:
            keys.append(None)
        else:
            return None
    return tuple(keys)


class Arguments:
    """The leaves are `Frozen`, `Static`, `DeviceArray`, or as `leaves.normalised` leaves them."""

    def __init__(
        self, parameters: Parameters, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._parameters = parameters
        self.leaves: list[Any]
        tree: Any = parameters.mark_static(args, kwargs)
        try:
            self.leaves, self.structure = trees.flatten(tree)
        except RecursionError:
            raise too_deep("an argument") from None
        try:
            keys = [self._normalise(at, "") for at in range(len(self.leaves))]
        except StagedError:  # Names are slow to spell, so they are made only for the error.
            keys = [self._normalise(at, name) for at, name in enumerate(self.names())]
        self.signature: tuple[Hashable, ...] = (self.structure, *keys)

    def _normalise(self, position: int, name: str) -> Hashable:
        leaf = self.leaves[position]
        if type(leaf) is np.ndarray and dtypes.is_canonical(leaf.dtype):
            return leaf.shape, leaf.dtype
        if isinstance(leaf, Frozen):
            return leaf._signature
        if isinstance(leaf, DeviceArray):
            leaf._check_alive()
            return leaf.shape, leaf.dtype
        if isinstance(leaf, Static):
            return static_key(leaf.value, name)
        if isinstance(leaf, Tracer):
            refuse_escaped(leaf)
        self.leaves[position] = normalised(leaf, f"the argument {name}")
        return leaf_key(self.leaves[position], name)

    def leaf(self, feed: Feed) -> Any:
        leaf = self.leaves[feed.leaf]
        return leaf if feed.within is None else leaf._leaves[feed.within]

    def signature_with(self, static: tuple[Feed, ...]) -> tuple[Hashable, ...]:
        """With the values of those leaves, which a trace has found to decide shapes."""
        if not static:
            return self.signature
        return *self.signature, static, *(np.asarray(self.leaf(f)).tobytes() for f in static)

    def donated_leaves(self) -> set[int]:
        """Frozen weights and Python numbers have no buffer to give."""
        positional, keywords = self.structure.children()
        numbers = {n + positional.num_children if n < 0 else n for n in self._parameters.donated}
        names = set(map(self._parameters.name, numbers))
        marks = [
            *(at in numbers for at in range(positional.num_children)),
            *(k in names for k in keywords.entries()),
        ]
        parts = zip(marks, [*positional.children(), *keywords.children()], strict=True)
        flags = enumerate(mark for mark, part in parts for _ in range(part.num_leaves))
        return {
            at
            for at, mark in flags
            if mark and isinstance(self.leaves[at], np.ndarray | DeviceArray)
        }

    def described(self, static: tuple[Feed, ...]) -> dict[str, tuple[Hashable, str]]:
        """By each leaf's name, its part of the signature, and that in words."""
        names = self.names()
        named = zip(names, self.signature[1:], self.leaves, strict=True)
        described = {name: (key, _in_words(leaf)) for name, key, leaf in named}
        for feed in static:
            values = str(np.asarray(self.leaf(feed)).tolist())
            described[names[feed.leaf]] = values, values
        return described

    def names(self) -> list[str]:
        positional, keywords = self.structure.children()
        roots = [*map(self._parameters.name, range(positional.num_children)), *keywords.entries()]
        parts = [*positional.children(), *keywords.children()]
        return [
            name
            for part, root in zip(parts, roots, strict=True)
            for name in trees.leaf_names(part, root)
        ]
