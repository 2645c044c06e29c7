"""A model's inputs, from `--input` and `--shape`."""

from __future__ import annotations

import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from staged.errors import ArgumentError
from staged.host import check_memory
from staged.models import Model

SEEDED = "seeded"
_Value = TypeVar("_Value")


class Input(NamedTuple):
    name: str
    array: Any
    #: A file, or `SEEDED`.
    origin: str


def read_inputs(model: Model, files: Sequence[str], shapes: Sequence[str]) -> list[Input]:
    """Without any file, all are seeded. With one, only those whose shape is given."""
    read = _by_name(model, (item for text in files for item in _arrays_in(text)))
    sizes = _by_name(model, map(_shape_in, shapes), taken=read)
    if read and (lacking := [n for n in model.input_names if n not in read and n not in sizes]):
        raise ArgumentError(
            f"no file gives the input {lacking[0]!r}",
            f"Add --input {lacking[0]}=FILE.npy, or seed it with --shape {lacking[0]}=SIZES.",
        )
    sizes |= {name: array.shape for name, (array, _) in read.items()}
    examples = zip(model.input_names, model.example_inputs(sizes), strict=True)
    return [
        Input(name, _converted(name, *read[name], example.dtype), read[name][1])
        if name in read
        else Input(name, example, SEEDED)
        for name, example in examples
    ]


def _by_name(
    model: Model, given: Iterable[tuple[str, _Value]], taken: Iterable[str] = ()
) -> dict[str, _Value]:
    """What has no name goes to the first input that has nothing yet."""
    found: dict[str, _Value] = {}
    choices = f"Its inputs are {', '.join(model.input_names) or 'none'}."
    for name, value in sorted(given, key=lambda pair: not pair[0]):
        free = [n for n in model.input_names if n not in found and n not in taken]
        if not (name or free):
            raise ArgumentError(f"{model.name} was given too many inputs", choices)
        if name and name not in free:
            fault = "was given twice the" if name in model.input_names else "has no"
            raise ArgumentError(f"{model.name} {fault} input {name!r}", choices)
        found[name or free[0]] = value
    return found


def _shape_in(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"(\d{1,12}([,x]\d{1,12}){0,31})?", sizes):
        raise ArgumentError(f"{text!r} is not a shape", "Write [NAME=]SIZES, such as 1,3,224,224.")
    shape = tuple(map(int, re.findall(r"\d+", sizes)))
    check_memory(8 * math.prod(filter(None, shape)), f"an input of the shape {sizes}")
    return name, shape


def _arrays_in(text: str) -> Iterator[tuple[str, tuple[Any, str]]]:
    name, _, path = (
        ("", "", text) if "=" not in text or Path(text).exists() else text.partition("=")
    )
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {name: loaded}
        else:
            with loaded:
                arrays = {key: loaded[key] for key in loaded if not name or key == name}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is not a whole .npy or .npz file of numbers"
        raise ArgumentError(f"cannot read {path}: {cause}") from None
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ArgumentError(f"{path} holds no array{f' named {name!r}' * bool(name)}")
    for key, array in arrays.items():
        yield "" if re.fullmatch(r"arr_\d+", key) else key, (array, path)  # savez's own names.


def _converted(name: str, array: Any, path: str, dtype: np.dtype[Any]) -> Any:
    """NumPy saves 64 bits unless told otherwise. Floats may round, and nothing else may change."""
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind in "fV":
            is_kept = np.array_equal(np.isfinite(converted), np.isfinite(array))
        else:
            is_kept = np.array_equal(converted, array)
        if is_kept:
            return converted
    raise ArgumentError(f"{path} holds {array.dtype} values that do not fit {name!r}, of {dtype}")
