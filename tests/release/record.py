"""Records a release: `python -m tests.release.record NAME`, in a checkout of that release.

It writes the folder NAME beside this file, which test_release.py holds every later version to.
Add a C program, `caller.c`, that uses whatever is new in the exported header.
"""

import contextlib
import json
import re
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import staged
from tests.release import command_line, interface, programs

_SHARED = (
    "--json --target cpu --threads 1 --precision float16 --input x.npy",
    "--json --target vulkan --device 0 --precision bfloat16 -i x.npz",
    "--json --target hexagon --precision float32 --shape features=3,4",
    "--json --precision policy.json -i features=x.npy",
    "--weights nowhere",
)
#: Between them they use every flag. A status of 1 shows that a flag is known, as 2 is for usage.
COMMANDS = [
    *(f"{name} m.onnx {flags}" for name in ("run", "report") for flags in _SHARED),
    *(f"bench m.onnx --runs 2 --profile {flags}" for flags in _SHARED),
    *(f"export m.onnx {flags}" for flags in _SHARED if "vulkan" not in flags),
    "export m.onnx --device 0",
    "run m.onnx --json -o y.npy",
    "run m.onnx --json --output y.npz",
    "run resnet50 --json --shape 1x3x32x32",
    "report m.onnx --json -o report.html",
    "report m.onnx --json --output report.html",
    "export m.onnx --json -o out/model.o",
    "export m.onnx --json --output out/libmodel.so",
    "demo nowhere.jpg --weights nowhere",
    "devices",
    "cache",
    "cache show",
    "cache clear",
    "--version",
    "--help",
    "-h",
    "run m.onnx --no-such-flag",
]


def _check_every_flag_is_used():
    for name in re.findall(r"^    (\w+) ", command_line.run("--help")[1], re.MULTILINE):
        usage = command_line.run(f"{name} --help")[1]
        offered = set(re.findall(r"(?:^  |, )(--?[a-z]+)", usage, re.MULTILINE)) - {"-h", "--help"}
        uses = [command.split() for command in COMMANDS if command.split()[0] == name]
        assert uses and not (unused := offered.difference(*uses)), f"{name} lacks {uses and unused}"


def _write(path, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(name):
    folder = Path(__file__).resolve().with_name(name)
    folder.mkdir(exist_ok=True)
    _check_every_flag_is_used()
    _write(folder / "interface.json", interface.describe())
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        command_line.write_inputs(scratch)
        _write(folder / "commands.json", {c: command_line.describe(c) for c in COMMANDS})
        shutil.copy(programs.export(scratch).manifest, folder / "manifest.json")

    given = staged.Policy(ops={"conv": "never"}, scopes={"encoder/mlp": "never"})
    f = staged.compile(programs.network, precision=given)
    with warnings.catch_warnings(action="ignore"):
        f(programs.WEIGHTS, programs.X)
    f.policy.save(folder / "policy.json")
    _write(folder / "sites.json", programs.site_dtypes(f.policy))


if __name__ == "__main__":
    main(*sys.argv[1:])
