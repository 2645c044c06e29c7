"""Finds the tensors in a folder's safetensors file or shards, without reading them."""

from __future__ import annotations

import os
from pathlib import Path

from staged.errors import ModelError
from staged.models.config import read_object
from staged.models.stored import StoredTensor
from staged.support.extras import optional_import
from staged.support.files import LFS_POINTER
from staged.support.strict_json import parse_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class TensorFiles:
    """Every tensor of a folder, by name. `hint` says where to get a file that cannot be read."""

    def __init__(self, folder: Path, hint: str) -> None:
        index = folder / INDEX
        is_sharded = os.path.lexists(index) and not os.path.lexists(folder / WEIGHTS)
        listed = weight_map(index) if is_sharded else {}
        self.tensors: dict[str, StoredTensor] = {}
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        for path in sorted({folder / name for name in listed.values() or [WEIGHTS]}):
            self._stamps[path] = _stamp(path)
            for tensor in _tensors_in(path, hint):
                if (other := self.tensors.setdefault(tensor.name, tensor)) is not tensor:
                    raise ModelError(f"{tensor.name} is in both {other.path} and {path}")
        if lost := listed.keys() - self.tensors.keys():
            raise ModelError(f"{index} lists {min(lost)}, which {listed[min(lost)]} does not hold")

    def check_unchanged(self) -> None:
        """Refuses a file that was written while it was read, which would mix two checkpoints."""
        for path, before in self._stamps.items():
            if _stamp(path) != before:
                raise ModelError(f"{path} changed while it was being loaded", "Load it again.")


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def weight_map(index: Path) -> dict[str, str]:
    listed = read_object(index).get("weight_map")
    if not isinstance(listed, dict) or {*map(type, listed.values())} != {str}:
        raise ModelError(f"cannot read {index}: it needs a weight_map from tensors to files")
    for name in set(listed.values()):
        # Judged by the name alone: in the hub's cache, every file is a link out of its folder.
        if Path(name).anchor or ".." in Path(name).parts:
            raise ModelError(f"{index} names the shard {name!r}, which is outside its folder")
    return listed


def _tensors_in(path: Path, hint: str) -> list[StoredTensor]:
    safetensors = optional_import("safetensors")
    if not os.path.isfile(path):
        raise ModelError(f"cannot read {path}: there is no such file", hint)
    try:
        # The library checks the header, but does not tell where a tensor lies.
        with safetensors.safe_open(path, "numpy") as checked, open(path, "rb") as file:
            names = checked.keys()
            header = parse_json(file.read(int.from_bytes(file.read(8), "little")))
            entries, start = {name: header[name] for name in names}, file.tell()
        return [
            StoredTensor(name, path, x["dtype"], tuple(x["shape"]), start + x["data_offsets"][0])
            for name, x in entries.items()
        ]
    except (OSError, ValueError, KeyError) as error:
        raise ModelError(f"cannot read {path}: {error}", hint) from error
    except safetensors.SafetensorError as error:
        is_pointer = path.stat().st_size < 1024 and path.read_bytes().startswith(LFS_POINTER)
        cause = "it is a Git LFS pointer, so run `git lfs pull`" if is_pointer else error
        raise ModelError(f"cannot read {path}: {cause}", hint) from error
