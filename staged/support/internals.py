"""Every use of what CPython, NumPy, optree and llvmlite do not promise. Check each new version."""

from __future__ import annotations

import ctypes
import dis
import functools
import types
from typing import Any, NamedTuple

import optree


def llvmlite_lock(binding: Any) -> Any:
    """The lock that llvmlite holds during each call into LLVM."""
    return binding.ffi.lib._lock._lock


def reset_lock(lock: Any) -> None:
    """Releases a lock in a forked child, whichever of the parent's threads held it."""
    lock._at_fork_reinit()


def cached_property_lock(cached: functools.cached_property[Any]) -> Any:
    """The lock that it has in Python 3.11. None in later versions."""
    return getattr(cached, "lock", None)


def offset_within(holder: object, pointer: int) -> int:
    """Where an object keeps a pointer. It is measured, as Python's builds differ in layout."""
    words = (ctypes.c_size_t * (holder.__sizeof__() // 8)).from_address(id(holder))
    return 8 * next(at for at, word in enumerate(words) if word == pointer)


#: optree's classes, by `(namespace, class)`, or by the class alone if it has no namespace.
pytree_registry: dict[Any, Any] = optree.registry._NODETYPE_REGISTRY


def keys_and_metadata(structure: optree.PyTreeSpec) -> tuple[list[Any], list[Any]]:
    """The keys of a tree's dicts in their own order, and the metadata of its registered classes."""
    keys: list[Any] = []
    metadata = []
    for node in structure.__getstate__()[0]:  # type: ignore[index]
        if node[2] is not None:
            if node[4] is not None:
                metadata.append(node[2])
            elif node[7]:
                keys += node[7]
            elif type(node[2]) is list:  # An OrderedDict's.
                keys += node[2]
    return keys, metadata


def node_classes(structure: optree.PyTreeSpec) -> set[type]:
    """The registered classes and the named tuples in a tree."""
    nodes = structure.__getstate__()[0]  # type: ignore[index]
    return {kind for node in nodes for kind in (node[2], node[4]) if isinstance(kind, type)}


class Names(NamedTuple):
    """The names in a function's code, and in that of the functions defined within it."""

    globals: list[str]
    attributes: list[str]
    #: The outer variables and the attributes that it assigns.
    assigned: list[str]
    #: Its strings, among which are the modules that it imports.
    strings: list[str]


@functools.lru_cache(maxsize=2048)
def names_used(code: types.CodeType) -> Names:
    names, pending = Names([], [], [], []), [code]
    while pending:
        inner = pending.pop()
        pending += [value for value in inner.co_consts if isinstance(value, types.CodeType)]
        for instruction in dis.get_instructions(inner):
            operation, name = instruction.opname, instruction.argval
            if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.globals.append(name)
            elif operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                names.attributes.append(name)
            elif operation in ("STORE_GLOBAL", "STORE_ATTR") or (
                operation == "STORE_DEREF" and name in code.co_freevars
            ):
                names.assigned.append(name)
            elif operation in ("IMPORT_NAME", "LOAD_CONST") and isinstance(name, str):
                names.strings.append(name)
    return names
