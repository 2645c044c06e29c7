"""Reads an .onnx file, and the external data that lies beside it."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from staged.errors import ArgumentError, ModelError
from staged.onnx._graph import Function
from staged.onnx._parsing import Parser, as_text, domain_name, opsets_of
from staged.support.files import LFS_POINTER

_PULL = "it is a Git LFS pointer, so run `git lfs pull`"
#: A local function's domain, name and overload.
Functions = dict[tuple[str, str, str], Function]


def read_model(path: Any) -> tuple[Function, Functions, set[Path]]:
    """The main graph, the model's local functions, and the files that were read."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(
            f"load needs the path of an .onnx file, got a {type(path).__name__}",
            "Write a model that is in memory with onnx.save.",
        )
    try:
        return _read(Path(os.path.expanduser(path)))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error.args[0]
        raise ModelError(f"cannot read {path}: {cause}") from None


def _read(path: Path) -> tuple[Function, Functions, set[Path]]:
    data = path.read_bytes()
    if data.startswith(LFS_POINTER):
        raise ModelError(_PULL)
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = onnx.ModelProto()
    del data
    # The opsets come after the graph, so a file that is cut short between two fields has none.
    if not (proto.graph.output and proto.opset_import):
        raise ModelError("it is not an ONNX model, or it is truncated")
    files = {path}
    parser = Parser(functools.partial(_external_bytes, path, files))
    main = Function(parser.graph(proto.graph), opsets_of(proto), {})
    if main.graph.outer_names:
        raise ModelError(f"nothing in it defines the value {main.graph.outer_names[0]!r}")
    functions = {
        (domain_name(f.domain), as_text(f.name), as_text(f.overload)): parser.function(f)
        for f in proto.functions
    }
    return main, functions, files


def _external_bytes(model: Path, files: set[Path], tensor: Any, nbytes: int) -> bytes:
    """Adds the file that holds them to `files`."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = os.fsdecode(entries.get("location", ""))
    subject = f"the external data {location!r} of the tensor {as_text(tensor.name)!r}"
    # In Hugging Face's cache, the model and its data are both links into one other folder.
    folder, path = model.parent.resolve(), (model.parent / location).resolve()
    is_within = os.path.normpath(folder / location).startswith(os.path.join(folder, ""))
    if not (is_within and any(map(path.is_relative_to, (folder, model.resolve().parent)))):
        raise ModelError(f"{subject} lies outside the model's folder")
    if not path.is_file():
        raise ModelError(f"{subject} is missing from {folder}")
    files.add(path)
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ModelError(f"{subject} is not there: {_PULL}")
        if length != nbytes or not 0 <= offset <= path.stat().st_size - nbytes:
            raise ModelError(f"{subject} is truncated, or is another model's")
        file.seek(offset)
        return file.read(nbytes)
