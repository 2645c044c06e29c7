"""Makes a shared library of an object that needs no other symbol, in each system's format."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from staged.targets.linking.tools import link
from staged.targets.target import SimdTarget

IMPORT_LIBRARY = ".lib"
_SUFFIXES = {"windows": (".o", ".obj", ".dll"), "macos": (".o", ".dylib")}
#: Android 15 may have pages of 16 KB, and then refuses a library that is aligned to less.
_ANDROID_PAGES = "-z", "max-page-size=16384", "-z", "common-page-size=16384"
#: dyld refuses a library that does not name libSystem. This stands for it, and offers nothing.
_LIBSYSTEM = b"""\
--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos, x86_64-macos ]
install-name: /usr/lib/libSystem.B.dylib
...
"""


def suffixes(target: SimdTarget) -> tuple[str, ...]:
    """Those of an object, the usual one first, and then that of a shared library."""
    return _SUFFIXES.get(target.system, (".o", ".so"))


def shared_library(
    code: bytes, path: Path, symbols: Sequence[str], target: SimdTarget
) -> dict[Path, bytes]:
    """The contents of `path`, and on Windows those of its import library."""
    is_arm, inputs = target.architecture == "aarch64", [code]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, path.name)  # A DLL is known by the name that it is written under.
        if target.system == "windows":
            flavor, options = "link", ["/dll", "/noentry", "/nodefaultlib", "/brepro"]
            options += [f"/export:{symbol}" for symbol in symbols]
        elif target.system == "macos":
            flavor, options = "darwin", ["-dylib", "-arch", "arm64" if is_arm else "x86_64"]
            options += ["-platform_version", "macos", "11.0", "11.0"]
            options += ["-install_name", f"@rpath/{path.name}"]
            inputs.append(_LIBSYSTEM)
        else:
            flavor, options = "gnu", ["-shared", "-Bsymbolic", "-z", "defs", "-z", "text"]
            options += [f"--soname={path.name}", *_ANDROID_PAGES * (target.system == "android")]
        link(inputs, options, output, flavor)
        return {path.with_name(its.name): its.read_bytes() for its in Path(folder).iterdir()}
