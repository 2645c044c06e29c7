"""Where an export's files go, and which files it may replace."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from staged.errors import ArgumentError
from staged.jit.platforms import platform_of
from staged.targets.linking import packing
from staged.targets.linking.shared import IMPORT_LIBRARY
from staged.targets.target import Target
from staged.tools.exporting.fastrpc import remote_name
from staged.tools.exporting.header import identifier

#: How each file but an object starts, if an export wrote it.
_OPENINGS = {
    **dict.fromkeys((".h", ".c", ".idl"), rb"/\* Exported by staged "),
    IMPORT_LIBRARY: rb"(?s)!<arch>.*__IMPORT_DESCRIPTOR_",
    ".json": rb'\{\s*"format":\s*"staged export"',
    ".weights": re.escape(packing.MAGIC),
}
_OPENING_BYTES = 256


class Exported(NamedTuple):
    """The paths that `export` wrote. `weights` is None if they are linked in, or there are none.

    For Vulkan, `library` is the C file.
    """

    library: Path
    header: Path
    weights: Path | None
    manifest: Path


def paths_at(path: Any, target: Target, has_weights: bool) -> Exported:
    library = _library_at(path, platform_of(target).export.suffixes(target))
    weights = library.with_suffix(".weights") if has_weights else None
    return Exported(library, library.with_suffix(".h"), weights, library.with_suffix(".json"))


def c_name(library: Path) -> str:
    """What the export's names in C start with."""
    is_prefixed = library.suffix in (".so", ".dylib")
    name = identifier(library.stem.removeprefix("lib") if is_prefixed else library.stem)
    return name if name[:1].isalpha() else f"model{name}"


def companions(library: Path, target: Target) -> list[Path]:
    """What else a program may need to call the code: FastRPC's files, or an import library."""
    if platform_of(target).export.is_remote:
        stem = remote_name(c_name(library))
        return [library.with_name(stem + suffix) for suffix in (".idl", ".c")]
    return [library.with_suffix(IMPORT_LIBRARY)] * (library.suffix == ".dll")


def _library_at(path: Any, suffixes: Sequence[str]) -> Path:
    if isinstance(path, str | os.PathLike):
        if Path(path).is_dir() or not Path(path).suffix:
            return Path(path, f"model{suffixes[0]}")
        if Path(path).suffix in suffixes:
            return Path(path)
    raise ArgumentError(
        f"path={path!r} names neither a folder nor a file that this target is exported as",
        f"End it in {' or '.join(map(repr, suffixes))}, as in path='build/model{suffixes[0]}'.",
    )


def check_replaceable(paths: Exported, target: Target) -> None:
    """The user named only the library, so may not know that a file beside it is in the way."""
    for path in *paths, *companions(paths.library, target):
        if path and path.suffix in _OPENINGS and path.is_file():
            with path.open("rb") as file:
                opening = file.read(_OPENING_BYTES)
            if opening and not re.match(_OPENINGS[path.suffix], opening):
                raise ArgumentError(
                    f"exporting {paths.library} would replace {path}, which no export wrote",
                    "Export under another name or to another folder, or move that file.",
                )
