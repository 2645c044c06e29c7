"""The command line's grammar and its help."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

import staged
from staged.cli.job import PRECISIONS
from staged.models import catalog

_EXAMPLES = """examples:
  staged run resnet50 --target vulkan --precision float16
  staged run model.onnx --input inputs.npz --output outputs.npz
  staged bench model.onnx --shape input_ids=8,128 --json
  staged report model.onnx --input x.npy --output report.html
  staged export model.onnx --target hexagon --output build/model.o"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}."
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description
    )
    return parser


def _model_command(
    commands: Any, name: str, summary: str, precision: str | None = None
) -> argparse.ArgumentParser:
    parser = _command(commands, name, summary)
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"an .onnx file, or one of {', '.join(catalog.NAMES)}")
    add("--target", choices=["cpu", "vulkan", "hexagon"], default="cpu", help="(default: cpu)")
    add(
        "--precision",
        default=precision,
        help=f"{', '.join(PRECISIONS)} or a saved policy (default: {precision or 'as written'})",
    )
    several: dict[str, Any] = {"action": "append", "default": []}
    add(
        "-i",
        "--input",
        metavar="[NAME=]FILE",
        help="an .npy file for one input, or an .npz file for several; may be repeated",
        **several,
    )
    add(
        "--shape",
        metavar="[NAME=]SIZES",
        help="seed an input of this shape, such as 1,3,224,224; may be repeated "
        "(default: without --input, every input is seeded in its usual shape)",
        **several,
    )
    add("--threads", type=_count, metavar="N", help="for cpu (default: every processor)")
    add("--device", help="for vulkan: an index of `staged devices`, or a part of a name")
    add("--weights", metavar="FOLDER", help="a local copy of a bundled model's checkpoint")
    add("--json", action="store_true", help="print the result as one JSON object")
    return parser


def parser() -> argparse.ArgumentParser:
    main = _Parser(
        prog="staged",
        description="Compiles models for CPUs, Vulkan GPUs and Hexagon, in checked float16.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    main.add_argument("--version", action="version", version=f"staged {staged.__version__}")
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    add = _model_command(commands, "run", "run a model once, and show its outputs").add_argument
    add("-o", "--output", metavar="FILE", help="save them as .npz, or a single one as .npy")

    add = _model_command(commands, "bench", "time a model").add_argument
    add("--runs", type=_count, metavar="N", help="calls to time (default: as many as fit in 2 s)")
    add("--profile", action="store_true", help="time each kernel too")

    summary = "show each product's range and error in a precision, which hold for every target"
    add = _model_command(commands, "report", summary, "float16").add_argument
    add("-o", "--output", metavar="FILE.html", help="save it as a page, with a plot")

    add = _model_command(commands, "export", "write a model as an object for C").add_argument
    add("-o", "--output", metavar="PATH", help="X.o, X.so or a folder (default: MODEL-TARGET/)")

    summary = "classify a photo with ResNet-50, on each target and in each precision"
    add = _command(commands, "demo", summary).add_argument
    add("image", nargs="?", metavar="IMAGE", help="a photo (default: a bundled cat)")
    add("--weights", metavar="FOLDER", help="a local copy of huggingface.co/microsoft/resnet-50")

    _command(commands, "devices", "list the processor and the Vulkan devices, with their limits")

    add = _command(commands, "cache", "show what the disk cache holds, or clear it").add_argument
    add("action", nargs="?", choices=["show", "clear"], default="show")
    return main
