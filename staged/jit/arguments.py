"""Flattens a call's arguments, and gives the signature that compiled code is cached by."""

from __future__ import annotations

import copy
import inspect
import os
import reprlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staged.errors import ArgumentError, StagedError
from staged.frontend.model import declaration_of
from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.tracing import Tracer, refuse_escaped, type_of
from staged.jit.shapes import AUTO, Declared, Pattern, Shapes, patterns_of_leaves
from staged.jit.state import NO_STATE, State, object_key
from staged.ops.operands import is_number
from staged.pytrees import trees
from staged.pytrees.frozen import Frozen, contents
from staged.pytrees.leaves import (
    is_object,
    is_static,
    leaf_key,
    normalised,
    particulars,
    static_key,
    too_deep,
)
from staged.pytrees.objects import is_fixed
from staged.runtime.device_array import DeviceArray, check_not_donated
from staged.support.locks import cached_property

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
    """A function's parameter names, and which are static, donated, or of sizes that vary."""

    shapes: str | Declared | None = None
    #: Whether the results stay on the device.
    keeps_results = False

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: Any,
        static_argnames: Any,
        donate_argnums: Any = (),
        shapes: Shapes = None,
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
        # An imported model's inputs have names, such as "past.0.key", that no parameter can.
        self._declared = found.inputs if (found := declaration_of(function)) else ()
        count, known = len(self._positional), [parameter.name for parameter in parameters]
        any_number = inspect.Parameter.VAR_POSITIONAL in kinds
        unknown: list[Any] = [
            n for n in numbers + donated if not any_number and not -count <= n < count
        ]
        self.sees_keyword_order = inspect.Parameter.VAR_KEYWORD in kinds
        unknown += [n for n in names if n not in known and not self.sees_keyword_order]
        if shapes is not None:
            self.shapes = AUTO if isinstance(shapes, str) and shapes == AUTO else Declared(shapes)
        for key in self.shapes.entries if isinstance(self.shapes, Declared) else ():
            if type(key) is int and not isinstance(shapes, dict):
                unknown += [key] * (key >= count and not any_number)
            elif key not in known and not (self.sees_keyword_order and isinstance(key, str)):
                unknown.append(key)
        if unknown:
            raise ArgumentError(
                f"the argument {unknown[0]!r} is not a parameter of the function",
                f"Its parameters are: {', '.join(known)}.",
            )
        self._static_numbers = {n if any_number else n % count for n in numbers}
        self._static_numbers.update(at for at, name in enumerate(self._positional) if name in names)
        self._static_names = {*names, *(self.name(at) for at in self._static_numbers if at >= 0)}
        self.has_static = bool(self._static_numbers or self._static_names)
        self.donated = {n if any_number else n % count for n in donated}
        if both := self.donated & self._static_numbers:
            raise ArgumentError(f"the argument {self.name(min(both))} is both static and donated")

    @cached_property
    def without_first(self) -> Parameters:
        """The parameters of the method, once it is bound to an instance."""
        bound = copy.copy(self)
        bound._positional = self._positional[1:]
        bound._static_numbers = {n - (n > 0) for n in self._static_numbers if n}
        bound.donated = {n - (n > 0) for n in self.donated if n}
        if isinstance(self.shapes, Declared):
            bound.shapes = shapes = copy.copy(self.shapes)
            shapes.entries = {k - 1 if type(k) is int else k: x for k, x in shapes.entries.items()}
        return bound

    def name(self, position: int) -> str:
        return (
            self._positional[position] if position < len(self._positional) else f"args[{position}]"
        )

    def shapes_entry(self, key: int | str) -> Any:
        """What an explicit `shapes` says of the argument at this position, or with this keyword."""
        assert isinstance(self.shapes, Declared)
        names = [*self._positional[:1], *self._declared] if self._declared else self._positional
        positions = {name: at for at, name in enumerate(names)}
        other = dict(enumerate(names)).get(key) if isinstance(key, int) else positions.get(key)
        return self.shapes.entries.get(key, self.shapes.entries.get(other))

    def mark_static(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not self.has_static:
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
    if is_number(leaf):
        return f"a Python {type(leaf).__name__}"
    return reprlib.repr(leaf.value if isinstance(leaf, Static) else leaf)


class Arguments:
    """One call's arguments, flattened, with the signature that its code is found by.

    A leaf is a `Frozen`, a `Static`, a `DeviceArray`, or what `leaves.normalised` returns.
    """

    def __init__(
        self, parameters: Parameters, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._parameters = parameters
        if len(kwargs) > 1 and not parameters.sees_keyword_order:
            kwargs = {name: kwargs[name] for name in sorted(kwargs)}
        self.leaves: list[Any]
        tree: Any = parameters.mark_static(args, kwargs)
        try:
            self.leaves, self.structure = trees.flatten(tree)
        except RecursionError:
            raise too_deep("an argument") from None
        self._variant, self._objects = particulars(self.structure)
        try:
            keys = [
                (leaf.shape, leaf.dtype)
                if type(leaf) is np.ndarray and dtypes.is_canonical(leaf.dtype)
                else self._normalise(at, "")
                for at, leaf in enumerate(self.leaves)
            ]
        except StagedError:  # Names are slow to spell, so they are made only for the error.
            keys = [self._normalise(at, name) for at, name in enumerate(self.names())]
        #: The structure, shapes, dtypes and static values. Of an object, only its class.
        self.types: tuple[Hashable, ...] = (self.structure, *keys)
        #: With the order of dicts, and which objects these are.
        self.signature: tuple[Hashable, ...] = (self.types, *self._variant)
        self.state = State(self._objects) if self._objects else NO_STATE
        #: The sizes that depend on data, as far as this call has found them.
        self.found: dict[Hashable, int] = {}
        #: The captures that have turned out not to serve it, and whether it has needed a trace.
        self.ruled_out: list[Any] = []
        self.has_missed = False
        #: Whether the bounds that were guessed for it have passed a limit of the target.
        self.is_cramped = False

    @cached_property
    def entropy(self) -> NDArray:
        """A random key, which stays the same if the call is made again or checked."""
        return np.frombuffer(os.urandom(8), np.uint32)

    def _normalise(self, position: int, name: str) -> Hashable:
        leaf = self.leaves[position]
        if isinstance(leaf, Frozen):
            self._variant.append(contents(leaf).variant)
            self._objects += contents(leaf).objects
            return contents(leaf).signature
        if isinstance(leaf, DeviceArray):
            check_not_donated(leaf)
            return leaf.shape, leaf.dtype
        if isinstance(leaf, Tracer):
            refuse_escaped(leaf)
        if not isinstance(leaf, Static):
            if is_number(leaf) or not (is_static(leaf) or is_object(leaf)):
                self.leaves[position] = normalised(leaf, f"the argument {name}")
                return leaf_key(self.leaves[position], name)
            leaf = self.leaves[position] = Static(leaf)
        if is_fixed(leaf.value):
            return static_key(leaf.value, name)
        kind, instance = object_key(leaf.value, name)
        self._variant.append(instance)
        self._objects.append(leaf.value)
        return kind

    def python_values(self) -> list[Any]:
        """All that the function gets as it is, and not as a traced array."""
        statics = [leaf.value for leaf in self.leaves if isinstance(leaf, Static)]
        frozen = [leaf for leaf in self.leaves if isinstance(leaf, Frozen)]
        structures = self.structure, *(contents(tree).structure for tree in frozen)
        return [*statics, *frozen, *(x for its in structures for x in trees.held_by(its))]

    def leaf(self, feed: Feed) -> Any:
        leaf = self.leaves[feed.leaf]
        return leaf if feed.within is None else contents(leaf).leaves[feed.within]

    def signature_with(self, static: tuple[Feed, ...]) -> tuple[Hashable, ...]:
        """The signature, and the values of those leaves that a trace read to decide shapes."""
        if not static:
            return self.signature
        return self.signature, static, *self.values(static)

    def values(self, feeds: tuple[Feed, ...]) -> list[bytes]:
        return [np.asarray(self.leaf(feed)).tobytes() for feed in feeds]

    def donated_leaves(self) -> set[int]:
        """The donated arrays' positions. Frozen weights and numbers have no buffer to give."""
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

    @property
    def shapes(self) -> str | Declared | None:
        """The function's `shapes`."""
        return self._parameters.shapes

    def patterns(self) -> list[Pattern | None]:
        """What an explicit `shapes` says of each leaf."""
        positional, keywords = self.structure.children()
        keys = [*range(positional.num_children), *keywords.entries()]
        found = []
        for key, part in zip(keys, [*positional.children(), *keywords.children()], strict=True):
            name = self._parameters.name(key) if isinstance(key, int) else key
            found += patterns_of_leaves(self._parameters.shapes_entry(key), part, name)
        return found

    def described(self, static: tuple[Feed, ...]) -> dict[str, tuple[Hashable, str]]:
        """By each leaf's name, its part of the signature, and that in words."""
        names = self.names()
        named = zip(names, self.types[1:], self.leaves, strict=True)
        described = {name: (key, _in_words(leaf)) for name, key, leaf in named}
        for name, leaf in zip(names, self.leaves, strict=True):
            if isinstance(leaf, Static):
                described[name] = object_key(leaf.value, name), described[name][1]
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
