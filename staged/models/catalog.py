"""The bundled models, by name."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.models import resnet
from staged.models.checkpoints import Checkpoint

_REPOSITORIES = {"resnet50": "microsoft/resnet-50"}


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    #: `apply(params, *inputs)`: an ordinary traceable function.
    apply: Callable[..., Any] = field(repr=False)
    #: A pytree of NumPy arrays. Pass it through `staged.freeze` for speed.
    params: Any = field(repr=False)
    #: Returns a tuple of seeded inputs of the usual shapes.
    example_inputs: Callable[[], tuple[Any, ...]] = field(repr=False)
    #: The name of each class, for a classifier.
    labels: tuple[str, ...] = field(default=(), repr=False)


def load(
    name: str, path: str | os.PathLike[str] | None = None, *, seed: int | None = None
) -> Model:
    """A bundled model with its trained weights, from Hugging Face or from a local folder.

    path: a folder that holds the checkpoint's `model.safetensors` and `config.json`.
    seed: use random weights from this seed instead. The outputs then mean nothing.
    """
    if not isinstance(name, str) or name not in _REPOSITORIES:
        choices = ", ".join(map(repr, _REPOSITORIES))
        raise ArgumentError(f"unknown model {name!r}", f"The choices are {choices}.")
    if seed is None:
        checkpoint = Checkpoint(_REPOSITORIES[name], path)
        params, labels = resnet.read_params(checkpoint.tensor), checkpoint.labels()
    elif path is None:
        params, labels = resnet.seeded_params(np.random.default_rng(seed)), ()
    else:
        raise ArgumentError("load takes a path or a seed, not both")
    labels = labels or tuple(f"class {number}" for number in range(resnet.CLASSES))
    return Model(name, resnet.apply, params, resnet.example_inputs, labels)
