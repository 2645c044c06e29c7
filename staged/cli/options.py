"""The command line's grammar and its help."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

import staged
from staged.cli.generate import USUAL_NEW_TOKENS
from staged.cli.job import HVX, PRECISIONS
from staged.jit.platforms import PLATFORMS
from staged.models import catalog
from staged.precision.search import as_tolerance
from staged.targets.target import LEVELS, SYSTEMS

_EXAMPLES = """examples:
  staged run resnet50 --target vulkan --precision float16
  staged run model.onnx --input inputs.npz --output outputs.npz
  staged run model.onnx --target vulkan --precision float16 --compare opencl
  staged generate HuggingFaceTB/SmolLM2-135M-Instruct "What is a cat?" --precision int8
  staged bench model.onnx --shape input_ids=8,128 --json
  staged report model.onnx --input x.npy --output report.html
  staged calibrate model.onnx --input samples.npz --tolerance 1e-3 --output policy.json
  staged export model.onnx --target hexagon --output build/model.o
  staged export model.onnx --varying 'input_ids=batch<=8,length<=512'"""


class _Parser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {' '.join(message.split())}. See `{self.prog} --help`.\n")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _tolerance(text: str) -> float:
    try:
        return as_tolerance(float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number") from None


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
    add(
        "model",
        metavar="MODEL",
        help=f"an .onnx file, a folder, a repository, or one of {', '.join(catalog.NAMES)}",
    )
    add(
        "--tolerance",
        type=_tolerance,
        metavar="ERROR",
        help="the relative error that each float output may have against float32, such as 1e-3",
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
    parser.set_defaults(varying=[])
    if name not in ("report", "calibrate"):  # What those find holds for every shape.
        add(
            "--varying",
            metavar="[NAME=]AXES",
            help="compile for every size of an input's named axes, such as 'batch<=8,length<=512'; "
            "_ keeps an axis fixed; may be repeated",
            **several,
        )
    _add_compiling_flags(parser, precision)
    return parser


def _add_compiling_flags(parser: argparse.ArgumentParser, precision: str | None = None) -> None:
    add = parser.add_argument
    add("--target", choices=list(PLATFORMS), default="cpu", help="(default: cpu)")
    add(
        "--precision",
        default=precision,
        help=f"{', '.join(PRECISIONS)} or a saved policy (default: {precision or 'as written'})",
    )
    add("--threads", type=_count, metavar="N", help="for cpu (default: every processor)")
    add(
        "--features",
        metavar="NAME",
        help=f"for cpu: {', '.join(LEVELS)} (default: all that this processor has)",
    )
    parser.set_defaults(target_system=None)
    add("--arch", help="for hexagon: v68, v69 or v73 (default: v68)")
    add("--hvx", choices=list(HVX), help="for hexagon: its vector arithmetic (default: qfloat)")
    add("--device", help="for vulkan or opencl: an index of `staged devices`, or a part of a name")
    add("--weights", metavar="FOLDER", help="a local copy of a bundled model's checkpoint")
    add("--json", action="store_true", help="print the result as one JSON object")


def _add_generate(commands: Any) -> None:
    parser = _command(commands, "generate", "stream a language model's reply, and its speeds")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a repository of the Llama family, or gpt2")
    add("prompt", metavar="PROMPT", help="your turn, or without a chat template a text to continue")
    add("--system", metavar="TEXT", help="the system's turn (default: the template's own)")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    count: dict[str, Any] = {"type": _count, "metavar": "N"}
    add("-n", "--max-new-tokens", help=f"(default: {USUAL_NEW_TOKENS}, or what fits)", **count)
    add("--capacity", help="the most tokens of prompt and reply (default: up to 2048)", **count)
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: 0, the likeliest)")
    add("--top-k", help="draw from this many of the likeliest tokens", **count)
    add("--top-p", type=float, metavar="P", help="draw from those with this share of probability")
    add("--seed", type=int, metavar="N", help="makes the draws repeatable")
    _add_compiling_flags(parser)


def parser() -> argparse.ArgumentParser:
    main = _Parser(
        prog="staged",
        description="Compiles models for CPUs, GPUs and Hexagon, in checked float16.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    main.add_argument("--version", action="version", version=f"staged {staged.__version__}")
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    add = _model_command(commands, "run", "run a model once, and show its outputs").add_argument
    add("-o", "--output", metavar="FILE", help="save them as .npz, or a single one as .npy")
    add("--compare", choices=list(PLATFORMS), help="run on this target too, and show differences")

    add = _model_command(commands, "bench", "time a model").add_argument
    add("--runs", type=_count, metavar="N", help="calls to time (default: as many as fit in 2 s)")
    add("--profile", action="store_true", help="time each kernel too")

    summary = "show each product's range and error in a precision, which hold for every target"
    add = _model_command(commands, "report", summary, "float16").add_argument
    add("-o", "--output", metavar="FILE.html", help="save it as a page, with a plot")

    summary = "find the sites that must stay in float32 for a tolerance, by default 1e-3"
    calibrate = _model_command(commands, "calibrate", summary, "float16")
    calibrate.set_defaults(tolerance=1e-3)
    calibrate.add_argument("-o", "--output", metavar="FILE.json", help="save the policy")

    add = _model_command(commands, "export", "write a model as files for a C program").add_argument
    add(
        "-o",
        "--output",
        metavar="PATH",
        help="X.o; X.so, X.dll or X.dylib; for vulkan X.c; or a folder (MODEL-TARGET/)",
    )
    add("--system", dest="target_system", choices=SYSTEMS, help="for cpu (default: this one)")

    _add_generate(commands)

    summary = "classify a photo with ResNet-50, on each target and in each precision"
    add = _command(commands, "demo", summary).add_argument
    add("image", nargs="?", metavar="IMAGE", help="a photo (default: a bundled cat)")
    add("--weights", metavar="FOLDER", help="a local copy of huggingface.co/microsoft/resnet-50")

    _command(commands, "devices", "list the processor and the Vulkan devices, with their limits")

    add = _command(commands, "cache", "show what the disk cache holds, or clear it").add_argument
    add("action", nargs="?", choices=["show", "clear"], default="show")
    return main
