"""ONNX files as staged functions."""

from __future__ import annotations

import os

from staged.frontend.model import Model
from staged.support.extras import optional_import

__all__ = ["load"]


def load(path: str | os.PathLike[str]) -> Model:
    """The model in an .onnx file, with any external data from that file's folder.

    `apply(params, *inputs)` is an ordinary traceable function, which takes its inputs by position
    or by name. An input that also has an initializer is optional, and comes after the others.
    It returns one array, or a tuple in the file's order. Whatever in the file cannot be compiled
    is listed here, in one `UnsupportedError`.
    """
    optional_import("onnx", "onnx")
    from staged.onnx._model import load_model  # Importing onnx is slow, so staged does not.

    return load_model(path)
