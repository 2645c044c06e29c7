"""Vulkan's own declarations in C, from those of the Python runtime, so that no SDK is needed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from staged.runtime.vulkan import loader, structs

_C_TYPES = {
    "c": "char", "B": "uint8_t", "i": "int32_t", "I": "uint32_t", "Q": "uint64_t", "f": "float",
    "P": "const void *",
}  # fmt: skip


def declarations(code: str) -> str:
    """The structures, constants and functions that `code` mentions."""
    words, lines = set(re.findall(r"\w+", code)), ["#define IS(type) .sType = TYPE_OF_##type"]
    known = {name: value for name, value in vars(structs).items() if name in words}
    kinds = (x for x in known.values() if isinstance(x, type) and issubclass(x, structs.Struct))
    for kind in dict.fromkeys(part for whole in kinds for part in _with_parts(whole)):
        members = " ".join(_member(*member) for member in kind.members)
        lines.append(f"typedef struct {{ {members} }} {kind.__name__};")
        if kind.structure_type is not None:
            lines.append(f"enum {{ TYPE_OF_{kind.__name__} = {kind.structure_type} }};")
    lines += [f"enum {{ {name} = {x} }};" for name, x in known.items() if isinstance(x, int)]
    used = {name: letters for name, letters in loader.SIGNATURES.items() if name in words}
    lines += ["typedef struct {", *(f"    {_pointer(*pair)}" for pair in used.items()), "} Api;"]
    names = "".join(f'"vk{name}", ' for name in used)
    return "\n".join([*lines, f"static const char *const functions[] = {{{names}NULL}};"])


def _with_parts(kind: Any) -> Iterator[Any]:
    for _, base, _ in kind.members:
        if base not in _C_TYPES:
            yield from _with_parts(getattr(structs, base))
    yield kind


def _member(name: str, base: str, count: str) -> str:
    return f"{_C_TYPES.get(base, base)} {name}{f'[{count}]' if count else ''};"


def _pointer(name: str, letters: str) -> str:
    """A driver writes through some pointers, so none is const."""
    types = (_C_TYPES[letter].removeprefix("const ") for letter in letters.lstrip("!@"))
    result = {"!": "int32_t ", "@": "void *"}.get(letters[0], "void ")
    return f"{result}(*{name})({', '.join(types)});"
