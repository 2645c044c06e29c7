"""Runs a command, and turns an error into one line and an exit status."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from errno import EINVAL
from typing import Any

from staged.cli import commands
from staged.cli.cache import run_cache
from staged.cli.demo import run_demo
from staged.cli.devices import describe_devices
from staged.cli.generate import run_generate
from staged.cli.options import parser
from staged.cli.progress import interject
from staged.cli.terminal import printable
from staged.errors import StagedError, details

_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a name's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(options)
        sys.stdout.flush()
    except (StagedError, OSError, MemoryError) as error:
        if _is_a_closed_pipe(error):  # As under `head`. Python would complain again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _PIPE_CLOSED
        print(f"error: {printable(_one_line(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _run(options: argparse.Namespace) -> None:
    if options.command == "devices":
        print(describe_devices())
    elif options.command == "cache":
        print(run_cache(options.action))
    elif options.command == "demo":
        run_demo(options.image, options.weights)
    elif options.command == "generate":
        facts = run_generate(options)
        if options.json:
            print(_as_json(facts))
    else:
        outcome = getattr(commands, options.command)(options)
        print(_as_json(outcome.data) if options.json else printable(outcome.text))


def _is_a_closed_pipe(error: Exception) -> bool:
    """Windows calls that an invalid argument, as it does a bad name for a file."""
    is_nameless = isinstance(error, OSError) and (error.errno, error.filename) == (EINVAL, None)
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_nameless)


def _as_json(data: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so they are strings."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=str), indent=1)


def _one_line(error: Exception) -> str:
    text = str(error) or "there is not enough memory"
    if isinstance(error, StagedError):
        # There is no line of the user's here, but there may be a node.
        node = f", at {at}" if (at := details(error).source) and at.node else ""
        text = " ".join([f"{error.args[0].rstrip('.')}{node}.", *details(error).hints])
    return " ".join(text.split())


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    interject(printable(f"warning: {message}"))
