"""A model's inputs, from `--input` and `--shape`."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from staged.errors import ArgumentError
from staged.frontend.model import Declaration
from staged.models import Model
from staged.support.host import check_memory
from staged.support.tables import first_few

_MOST_LISTED = 20
_Value = TypeVar("_Value")
#: An input's name, which may be empty, with its array and that array's file.
Given = tuple[str, tuple[Any, str]]


class Input(NamedTuple):
    """One of a model's inputs, and where its values came from."""

    name: str
    array: Any
    #: None if it is seeded.
    file: str | None


def read_inputs(
    model: Model, declared: Declaration, files: Sequence[str], shapes: Sequence[str]
) -> list[Input]:
    """Without files, every required input is seeded. With any, only those that `shapes` names are.

    An optional input is left out unless a file gives it.
    """
    given = (item for text in files for item in arrays_in(text, declared.inputs))
    return as_inputs(model, declared, given, shapes)


def as_inputs(
    model: Model, declared: Declaration, given: Iterable[Given], shapes: Sequence[str]
) -> list[Input]:
    read = by_name(model.name, declared.inputs, given)
    sizes = by_name(model.name, declared.inputs, map(_shape_in, shapes), taken=read)
    if unseeded := [name for name in sizes if name in declared.optional]:
        raise ArgumentError(
            f"the input {unseeded[0]!r} has a default, so it is not seeded",
            f"Replace the default with --input {unseeded[0]}=FILE.npy.",
        )
    if read and (lacking := [n for n in declared.required if n not in read and n not in sizes]):
        raise ArgumentError(
            f"no file gives the input {lacking[0]!r}",
            f"Add --input {lacking[0]}=FILE.npy, or seed it with --shape {lacking[0]}=SIZES.",
        )
    sizes |= {name: read[name][0].shape for name in declared.required if name in read}
    seeded = dict(zip(declared.required, model.example_inputs(sizes), strict=True))
    dtypes = {name: array.dtype for name, array in seeded.items()} | dict(declared.optional)
    return [
        Input(name, _converted(name, *read[name], dtypes[name]), read[name][1])
        if name in read
        else Input(name, seeded[name], None)
        for name in declared.inputs
        if name in read or name in seeded
    ]


def by_name(
    model: str, names: Sequence[str], given: Iterable[tuple[str, _Value]], taken: Iterable[str] = ()
) -> dict[str, _Value]:
    """The values by input name. One without a name goes to the first input that has none yet."""
    found: dict[str, _Value] = {}
    choices = f"Its inputs are {first_few(names, _MOST_LISTED) or 'none'}."
    free = dict.fromkeys(name for name in names if name not in taken)
    for name, value in sorted(given, key=lambda pair: not pair[0]):
        if not (name or free):
            raise ArgumentError(f"{model} was given too many inputs", choices)
        if name and name not in free:
            fault = "was given twice the" if name in names else "has no"
            raise ArgumentError(f"{model} {fault} input {name!r}", choices)
        name = name or next(iter(free))
        found[name] = value
        del free[name]
    return found


def _shape_in(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"(\d{1,12}([,x]\d{1,12}){0,31})?", sizes):
        raise ArgumentError(f"{text!r} is not a shape", "Write [NAME=]SIZES, such as 1,3,224,224.")
    shape = tuple(map(int, re.findall(r"\d+", sizes)))
    check_memory(8 * math.prod(filter(None, shape)), f"an input of the shape {sizes}")
    return name, shape


def _name_and_path(text: str, names: Sequence[str]) -> tuple[str, str]:
    """Splits `[NAME=]FILE`, in which both the name and the file may have a "="."""
    if "=" not in text or os.path.exists(text):
        return "", text
    splits = [(name, text[len(name) + 1 :]) for name in names if text.startswith(f"{name}=")]
    name, _, path = text.partition("=")
    return max(splits, key=lambda split: os.path.exists(split[1]), default=(name, path))


def arrays_in(text: str, names: Sequence[str]) -> Iterator[Given]:
    name, path = _name_and_path(text, names)
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {name: loaded}
        else:
            with loaded:
                arrays = {key: loaded[key] for key in loaded if not name or key == name}
    except MemoryError as error:
        raise ArgumentError(f"cannot read {path}: {error}") from None
    except Exception as error:  # NumPy passes on those of zipfile, of zlib and of Python's parser.
        cause = getattr(error, "strerror", None) or "it is not a whole .npy or .npz file of numbers"
        raise ArgumentError(f"cannot read {path}: {cause}") from None
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ArgumentError(f"{path} holds no array{f' named {name!r}' * bool(name)}")
    for key, array in arrays.items():
        is_unnamed = not name and key not in names and re.fullmatch(r"arr_\d+", key)  # By savez.
        yield "" if is_unnamed else key, (array, path)


def _converted(name: str, array: Any, path: str, dtype: np.dtype[Any] | None) -> Any:
    """NumPy saves 64 bits unless told otherwise. Floats may round, and nothing else may change."""
    dtype = array.dtype if dtype is None else dtype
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
