"""Vulkan's own declarations in C, from those of the Python runtime, so that no SDK is needed."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from typing import Any

from staged.runtime.vulkan import loader, structs

_C_TYPES = {
    ctypes.c_char: "char", ctypes.c_uint8: "uint8_t", ctypes.c_int32: "int32_t",
    ctypes.c_uint32: "uint32_t", ctypes.c_uint64: "uint64_t", ctypes.c_float: "float",
    ctypes.c_void_p: "const void *",
}  # fmt: skip


def declarations(code: str) -> str:
    """The structures, constants and functions that `code` mentions."""
    words, lines = set(re.findall(r"\w+", code)), ["#define IS(type) .sType = TYPE_OF_##type"]
    known = {name: value for name, value in vars(structs).items() if name in words}
    kinds = (x for x in known.values() if isinstance(x, type) and issubclass(x, structs.Struct))
    for kind in dict.fromkeys(part for whole in kinds for part in _with_parts(whole)):
        members = " ".join(_member(name, type) for name, type in kind._fields_)
        lines.append(f"typedef struct {{ {members} }} {kind.__name__};")
        if kind.structure_type is not None:
            lines.append(f"enum {{ TYPE_OF_{kind.__name__} = {kind.structure_type} }};")
    lines += [f"enum {{ {name} = {x} }};" for name, x in known.items() if isinstance(x, int)]
    used = {name: letters for name, letters in loader.SIGNATURES.items() if name in words}
    lines += ["typedef struct {", *(f"    {_pointer(*pair)}" for pair in used.items()), "} Api;"]
    names = "".join(f'"vk{name}", ' for name in used)
    return "\n".join([*lines, f"static const char *const functions[] = {{{names}NULL}};"])


def _with_parts(kind: Any) -> Iterator[Any]:
    for _, field in kind._fields_:
        element = field._type_ if issubclass(field, ctypes.Array) else field
        if issubclass(element, structs.Struct):
            yield from _with_parts(element)
    yield kind


def _member(name: str, type: Any) -> str:
    if issubclass(type, ctypes.Array):
        return _member(f"{name}[{type._length_}]", type._type_)
    return f"{_C_TYPES.get(type, type.__name__)} {name};"


def _pointer(name: str, letters: str) -> str:
    types = ({"P": "void *", "I": "uint32_t", "Q": "uint64_t"}[x] for x in letters.lstrip("!@"))
    result = {"!": "int32_t ", "@": "void *"}.get(letters[0], "void ")
    return f"{result}(*{name})({', '.join(types)});"
