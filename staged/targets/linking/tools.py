"""The linker, and the routines that LLVM's Hexagon code expects of a C library."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from staged.errors import DeviceError
from staged.targets.linking.packing import check_fits_hexagon

HOW_TO_INSTALL = "On Debian or Ubuntu, `sudo apt-get install qemu-user lld-19` installs it."
_ELSEWHERE = "So does `brew install lld` on macOS, and `winget install LLVM.LLVM` on Windows."
_SECONDS = 120


def with_hexagon_helpers(text: str) -> str:
    helpers = resources.files(__package__).joinpath("hexagon_helpers.ll").read_text()
    return re.sub(r"^declare .* @__hexagon_.*$", "", text, flags=re.MULTILINE) + helpers


def standalone_for_hexagon(text: str, nbytes: int) -> str:
    check_fits_hexagon(nbytes)
    return with_hexagon_helpers(text)


def linker() -> str:
    """The path of the newest `ld.lld-NN`, or else of a plain `ld.lld`, which may be older."""
    folders = filter(os.path.isdir, os.get_exec_path())
    names = {path.name for folder in folders for path in Path(folder).glob("ld.lld-[0-9][0-9]")}
    for name in (*sorted(names, reverse=True), "ld.lld"):
        if found := shutil.which(name):
            return os.path.abspath(found)
    raise DeviceError("the linker ld.lld is not on the PATH", f"{HOW_TO_INSTALL} {_ELSEWHERE}")


def link(
    objects: Sequence[bytes], options: Sequence[str], output: Path, flavor: str = "gnu"
) -> None:
    """`flavor` is the linker that lld is to act as: "gnu", "link" or "darwin"."""
    program = linker()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{at}.o") for at in range(len(objects))]
        for path, contents in zip(paths, objects, strict=True):
            path.write_bytes(contents)
        naming = [f"/out:{output}"] if flavor == "link" else ["-o", str(output)]
        command = [program, "-flavor", flavor, *options, *naming, *map(str, paths)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_SECONDS, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise DeviceError(f"{program} could not be run: {error}", HOW_TO_INSTALL) from None
    if done.returncode or not output.exists():
        said = done.stderr.decode(errors="replace").strip()
        raise DeviceError(f"{program} failed with status {done.returncode}: {said}")
