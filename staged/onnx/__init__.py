"""ONNX files as staged functions."""

from __future__ import annotations

import os

from staged.frontend.model import Model
from staged.support.extras import optional_import

__all__ = ["load"]


def load(path: str | os.PathLike[str], *, seed: int | None = None) -> Model:
    """The model in an .onnx file, with any external data from that file's folder.

    `apply(params, *inputs)` is an ordinary traceable function, which takes its inputs by position
    or by name. An input that also has an initializer is optional, and comes after the others.
    It returns one array, or a tuple in the file's order. Whatever in the file cannot be compiled
    is listed here, in one `UnsupportedError`.

    With a `seed`, random ops give the same numbers at every call, as do those that have a seed in
    the file. Others differ from call to call.
    """
    optional_import("onnx", "onnx")
    from staged.onnx._model import load_model  # Importing onnx is slow, so staged does not.

    return load_model(path, seed)
