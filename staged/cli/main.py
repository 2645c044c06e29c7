"""Parses the command line, and turns errors into a message and an exit status."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import staged
from staged.cli.cache import run_cache
from staged.cli.demo import run_demo
from staged.cli.devices import describe_devices
from staged.errors import StagedError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m staged", description="A tracing compiler for CPUs and Vulkan GPUs."
    )
    parser.add_argument("--version", action="version", version=f"staged {staged.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "classify a photo with ResNet-50, on each target and in each precision"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("image", nargs="?", metavar="IMAGE", help="a photo (default: a bundled cat)")
    demo.add_argument(
        "--weights", metavar="FOLDER", help="a local copy of huggingface.co/microsoft/resnet-50"
    )
    summary = "list the processor and the Vulkan devices, with their limits"
    commands.add_parser("devices", help=summary, description=summary)
    summary = "show what the disk cache holds, or clear it"
    cache = commands.add_parser("cache", help=summary, description=summary)
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    options = parser.parse_args(arguments)
    try:
        if options.command == "devices":
            print(describe_devices())
        elif options.command == "cache":
            print(run_cache(options.action))
        else:
            run_demo(options.image, options.weights)
    except StagedError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
