"""Reads a Hugging Face checkpoint, from the hub or from a folder."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from staged.errors import ModelError
from staged.errors.source import user_depth
from staged.models import hub
from staged.models.config import Config
from staged.models.stored import FileArray, StoredTensor
from staged.models.tensor_files import WEIGHTS, TensorFiles
from staged.support.tables import first_few

_CONFIG = "config.json"

#: Supplies each weight, by its name in transformers and its shape.
Tensors = Callable[[str, tuple[int, ...]], Any]


def seeded_tensors(seed: int) -> Tensors:
    """Random weights, scaled so that activations stay near 1."""
    random = np.random.default_rng(seed)

    def tensor(name: str, shape: tuple[int, ...]) -> Any:
        if len(shape) == 1 and name.endswith(("running_var", "weight")):
            return random.uniform(0.8, 1.2, shape).astype(np.float32)
        scale = math.prod(shape[1:]) ** -0.5 if shape[1:] else 0.1
        return random.standard_normal(shape, np.float32) * np.float32(scale)

    return tensor


@dataclass(frozen=True)
class Layout:
    """How a network's tensors are named in its checkpoints."""

    #: A tensor that the network always has. What precedes this name is the checkpoint's prefix.
    landmark: str
    #: The prefix that transformers gives the network, but not its heads, in a model with heads.
    base: str
    #: Matches the start of the names of buffers and heads that do not affect the outputs.
    unneeded: str
    #: For a weight that may be tied to another, the name of that other.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: If true, each matrix is a `FileArray`, which takes no memory.
    leaves_matrices_in_file: bool = False


def _expanded(folder: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(folder))


def read_config(repository: str, folder: str | os.PathLike[str] | None) -> Config:
    """The settings in `folder`, or else those of `repository`."""
    return Config.read(
        hub.download(repository, _CONFIG) if folder is None else _expanded(folder) / _CONFIG
    )


class Checkpoint:
    """A model's settings and weights, from `folder`, or else downloaded from `repository`."""

    def __init__(
        self, repository: str, folder: str | os.PathLike[str] | None, layout: Layout | None = None
    ) -> None:
        self.config = read_config(repository, folder)
        self._folder = hub.download_weights(repository) if folder is None else _expanded(folder)
        self._layout = layout or Layout("", "", "")
        example = f", as at huggingface.co/{repository}" if repository else ""
        self._files = TensorFiles(
            self._folder, f"The folder needs {WEIGHTS} and {_CONFIG}{example}."
        )
        stored = self._files.tensors
        prefix = self._prefix(stored) if layout else ""
        self._tensors: dict[str, list[StoredTensor]] = {}
        for name, tensor in stored.items():
            name = name.removeprefix(prefix).removeprefix(self._layout.base)
            name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
            self._tensors.setdefault(name, []).append(tensor)
        self._used: set[str] = set()

    def _prefix(self, stored: Mapping[str, StoredTensor]) -> str:
        """What precedes the names that transformers would have written."""
        landmark = self._layout.landmark
        first, *others = [name for name in stored if name.endswith(landmark)] or [""]
        if others:
            raise ModelError(
                f"{self._folder} holds more than one network: it has {first} and {others[0]}",
                "Save the one that you want by itself.",
            )
        return first.removesuffix(landmark).removesuffix(self._layout.base)

    def _find(self, name: str) -> StoredTensor | None:
        if name not in self._tensors:
            return None
        first, *others = self._tensors[name]
        if others:
            raise ModelError(
                f"{self._folder} has one weight twice: {first.name} and {others[0].name}"
            )
        return first

    def rows(self, name: str) -> int:
        """The length of a tensor's first axis, or 0 if there is none."""
        found = self._find(name)
        return found.shape[0] if found and found.shape else 0

    def tensor(self, name: str, shape: tuple[int, ...]) -> Any:
        """A weight in float32."""
        self._used.add(name)
        # Of two tied weights, a file may keep either.
        found = self._find(name) or self._find(self._layout.ties.get(name, name))
        if found is None or found.shape != shape:
            state = "is missing" if found is None else f"has the shape {found.shape}, not {shape}"
            raise ModelError(
                f"{self._folder} is not this model's checkpoint: {name} {state}",
                f"The sizes are those in {_CONFIG}, and otherwise the named model's.",
            )
        is_left = self._layout.leaves_matrices_in_file and len(shape) == 2
        return FileArray(found) if is_left else found.read()

    def account_for_the_rest(self) -> None:
        """Refuses an unused tensor within the network, and warns of an unknown one outside it."""
        ties = self._layout.ties
        for name, copy in ties.items():
            if copy not in self._used:
                self._check_tied(name, copy)
        self._files.check_unchanged()
        own = {*self._used, *ties.values()}
        modules = {name.partition(".")[0] for name in own}
        inside: list[str] = []
        outside: list[str] = []
        for name, tensors in self._tensors.items():
            if name not in own and not re.match(self._layout.unneeded, name):
                (inside if name.partition(".")[0] in modules else outside).append(tensors[0].name)
        if inside:
            raise ModelError(
                f"{self._folder} has tensors that this network would ignore: {_listed(inside)}",
                f"Check the sizes in {_CONFIG}. Merge adapters and scales into the weights.",
            )
        if outside:
            message = f"{self._folder} has tensors that are not used: {_listed(outside)}"
            warnings.warn(message, RuntimeWarning, stacklevel=user_depth())

    def _check_tied(self, *names: str) -> None:
        first, second = map(self._find, names)
        if first and second and not first.equals(second):
            raise ModelError(
                f"in {self._folder}, {second.name} differs from {first.name}, to which it is tied",
                f"An output layer of its own needs tie_word_embeddings to be false in {_CONFIG}.",
            )


def _listed(names: list[str]) -> str:
    return first_few(sorted(names), 4)
