"""Runs the installed `staged` command in this process, and describes the JSON that it prints."""

import contextlib
import io
import json
import os
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import staged

_MODEL = """<ir_version: 8, opset_import: ["" : 17]>
m (float[n, 4] features) => (float[n, 4] scores)
<float[4, 4] w = {1, 0, 0, 0, 0, 2, 0, 0, 0, 0, 3, 0, 0, 0, 0, 4}>
{ scores = MatMul(features, w) }"""


def write_inputs(folder):
    """The files that the recorded commands name."""
    onnx.save(onnx.parser.parse_model(_MODEL), Path(folder, "m.onnx"))
    np.save(Path(folder, "x.npy"), np.ones((2, 4), np.float32))
    np.savez(Path(folder, "x.npz"), features=np.ones((2, 4), np.float32))
    staged.Policy("bfloat16").save(Path(folder, "policy.json"))


def run(command):
    """Its exit status, and what it printed."""
    main = metadata.entry_points(group="console_scripts")["staged"].load()
    with (
        mock.patch.object(sys, "argv", ["staged", *command.split()]),
        mock.patch.dict(os.environ, STAGED_CACHE_DIR="cache"),  # One command clears it.
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            status = main()
        except SystemExit as exit:
            status = exit.code
    return status, printed.getvalue()


def keys(value, path=""):
    """Every path into a JSON value, each with the type that is found there."""
    if isinstance(value, dict):
        return {key for name, inner in value.items() for key in keys(inner, f"{path}.{name}")}
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(keys(item, f"{path}[]") for item in value))
    is_number = type(value) in (int, float)
    return {f"{path}: {'number' if is_number else type(value).__name__}"}


def describe(command):
    """Its exit status, and its keys if it prints JSON."""
    status, printed = run(command)
    found = keys(json.loads(printed)) if "--json" in command else ()
    return {"status": status, "keys": sorted(found)}
