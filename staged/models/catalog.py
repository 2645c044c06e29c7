"""The bundled models, by name."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from staged.errors import ArgumentError
from staged.models import detr, gpt2, resnet, ssd, t5
from staged.models.bert import Bert
from staged.models.checkpoints import Checkpoint, seeded_tensors

#: Each model's repository, if it has one, and its `apply`, `read_params` and `example_inputs`.
_MODELS: dict[str, tuple[str | None, Any]] = {
    "resnet50": ("microsoft/resnet-50", resnet),
    "bert": ("google-bert/bert-base-uncased", Bert(layers=12, width=768)),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", Bert(layers=6, width=384)),
    "gpt2": ("openai-community/gpt2", gpt2),
    "detr": ("facebook/detr-resnet-50", detr),
    "t5_encoder": ("google/flan-t5-small", t5),
    "ssd_mobilenet_v2": (None, ssd),
}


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
    #: Where the weights came from. It starts with "seeded" if they are random.
    weights: str = ""


def load(
    name: str, path: str | os.PathLike[str] | None = None, *, seed: int | None = None
) -> Model:
    """A bundled model with its trained weights, from Hugging Face or from a local folder.

    path: a folder that holds the checkpoint's `model.safetensors` and `config.json`.
    seed: use random weights from this seed instead. The outputs then mean nothing.
    """
    if not isinstance(name, str) or name not in _MODELS:
        choices = ", ".join(map(repr, _MODELS))
        raise ArgumentError(f"unknown model {name!r}", f"The choices are {choices}.")
    if seed is not None and path is not None:
        raise ArgumentError("load takes a path or a seed, not both")
    repository, network = _MODELS[name]
    if repository is None and path is not None:
        raise ArgumentError(f"{name} has only seeded weights, and reads no checkpoint")
    if seed is None and repository is not None:
        origin = repository if path is None else os.fspath(path)
        checkpoint = Checkpoint(repository, path)
        params, labels = network.read_params(checkpoint.tensor), checkpoint.labels()
    else:
        origin = f"seeded at random with {seed or 0}, so the outputs mean nothing"
        params, labels = network.read_params(seeded_tensors(seed or 0)), ()
    labels = labels or tuple(f"class {n}" for n in range(getattr(network, "CLASSES", 0)))
    return Model(name, network.apply, params, network.example_inputs, labels, origin)
