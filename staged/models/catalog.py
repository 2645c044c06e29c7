"""Finds the network for a bundled name, or for a checkpoint's `model_type`."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from staged.errors import ArgumentError, ModelError
from staged.frontend.model import Model
from staged.models import llama, ssd
from staged.models.bert import Bert
from staged.models.checkpoints import Checkpoint, read_config, seeded_tensors
from staged.models.detr import Detr
from staged.models.gpt2 import Gpt2
from staged.models.hub import is_repository
from staged.models.language import Decoder, LanguageModel
from staged.models.resnet import ResNet
from staged.models.t5 import T5Encoder
from staged.pytrees import trees
from staged.support.spilling import spilled

_HIDDEN = ("last_hidden_state",)
_MINILM = Bert(num_hidden_layers=6, hidden_size=384, intermediate_size=1536)
#: Each model's repository, if it has one; its network; and the names of its outputs. A network has
#: `apply`, `shapes`, `read_params` and `example_inputs`. With a repository, it has `LAYOUT` and
#: `configured`.
_MODELS: dict[str, tuple[str | None, Any, tuple[str, ...]]] = {
    "resnet50": ("microsoft/resnet-50", ResNet(), ("logits",)),
    "bert": ("google-bert/bert-base-uncased", Bert(), _HIDDEN),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", _MINILM, _HIDDEN),
    "gpt2": ("openai-community/gpt2", Gpt2(), ("logits",)),
    "detr": ("facebook/detr-resnet-50", Detr(), ("logits", "pred_boxes")),
    "t5_encoder": ("google/flan-t5-small", T5Encoder(), _HIDDEN),
    "ssd_mobilenet_v2": (None, ssd, ("boxes", "classes", "scores", "count")),
}
NAMES = tuple(_MODELS)
#: The bundled model that reads each `model_type` outside the Llama family.
_BUNDLED_TYPES = {
    "bert": "bert",
    "detr": "detr",
    "gpt2": "gpt2",
    "resnet": "resnet50",
    "t5": "t5_encoder",
}


def load(
    name: str | os.PathLike[str],
    path: str | os.PathLike[str] | None = None,
    *,
    seed: int | None = None,
) -> Model:
    """A model with its trained weights, from Hugging Face or from a local folder.

    name: a bundled model's name, a folder, or a repository such as
        "HuggingFaceTB/SmolLM2-135M-Instruct". For the last two, `config.json` chooses the network.
    path: a folder that holds `model.safetensors`, or shards and their index. Its `config.json`
        decides the architecture, and what that leaves out is as in the named model.
    seed: for a bundled name, use random weights from this seed. The outputs then mean nothing.

    The Llama family's matrices are read from the checkpoint when needed, so leave that in place.
    """
    if seed is not None and path is not None:
        raise ArgumentError("load takes a path or a seed, not both")
    repository: str | None
    if _is_location(name):
        if seed is not None:
            raise ArgumentError(f"a seed is for a bundled model's name, and {name} is a checkpoint")
        repository, path = _located(name, path)
        network, outputs = _by_model_type(repository, path)
        name = os.path.basename(repository or os.path.abspath(os.path.expanduser(name)))
    else:
        name = _bundled(name)
        repository, network, outputs = _MODELS[name]
    if repository is None and path is not None:
        raise ArgumentError(f"{name} has only seeded weights, and reads no checkpoint")
    if seed is None and repository is not None:
        origin = repository if path is None else os.fspath(path)
        checkpoint = Checkpoint(repository, path, network.LAYOUT)
        network = network.configured(checkpoint)
        params = network.read_params(checkpoint.tensor)
        checkpoint.account_for_the_rest()
        labels = checkpoint.config.labels()
    else:
        origin = f"seeded at random with {seed or 0}, so the outputs mean nothing"
        params, labels = network.read_params(seeded_tensors(seed or 0)), ()
    params = _spilled(params)
    labels += tuple(f"class {n}" for n in range(len(labels), getattr(network, "num_labels", 0)))
    inputs = tuple(inspect.signature(network.apply).parameters)[1:]
    examples = functools.partial(_examples, network.example_inputs, inputs)
    shapes = None, *network.shapes()
    fields = name, network.apply, params, examples, labels, origin, inputs, outputs, shapes
    if not isinstance(network, Decoder):
        return Model(*fields)
    folder = None if path is None else Path(os.path.expanduser(path)).absolute()
    location = (folder or repository) if seed is None else None
    return LanguageModel(*fields, network=network, checkpoint=location)


def _spilled(params: Any) -> Any:
    leaves, structure = trees.flatten(params)
    return structure.unflatten(spilled(leaves, is_writeable=True))


def _is_location(name: Any) -> bool:
    if not isinstance(name, str):
        return isinstance(name, os.PathLike)
    has_parts = "/" in name or os.sep in name
    return name not in _MODELS and (has_parts or os.path.isdir(os.path.expanduser(name)))


def _bundled(name: Any) -> str:
    if not isinstance(name, str) or name not in _MODELS:
        raise ArgumentError(
            f"unknown model {name!r}",
            f"The choices are {', '.join(map(repr, _MODELS))}, a checkpoint's folder, or a "
            "repository as 'owner/model'.",
        )
    return name


def _located(
    name: str | os.PathLike[str], path: str | os.PathLike[str] | None
) -> tuple[str, str | os.PathLike[str] | None]:
    """The repository, which is empty for a folder, and the folder if there is one."""
    is_folder = os.path.isdir(os.path.expanduser(name))
    if not is_folder and isinstance(name, str) and is_repository(name):
        return name, path
    if not is_folder:
        raise ModelError(f"{name} is not a folder", "Give the folder that holds config.json.")
    if path is not None:
        raise ArgumentError(f"load takes one folder, and got both {name} and {path}")
    return "", name


def _by_model_type(
    repository: str, folder: str | os.PathLike[str] | None
) -> tuple[Any, tuple[str, ...]]:
    """A checkpoint's network, and the names of its outputs."""
    config = read_config(repository, folder)
    if "model_type" not in config.values:
        state = "has no model_type" if config.path.exists() else "is missing"
        raise ModelError(
            f"{config.path} {state}, so the network is unknown",
            "For a bundled model, name it: load('bert', folder).",
        )
    kind = config.choice("model_type", "", [*llama.MODEL_TYPES, *_BUNDLED_TYPES])
    return (
        _MODELS[_BUNDLED_TYPES[kind]][1:]
        if kind in _BUNDLED_TYPES
        else (llama.Llama(), ("logits",))
    )


def _examples(
    usual: Callable[[], tuple[Any, ...]],
    names: tuple[str, ...],
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> tuple[Any, ...]:
    """Seeded inputs in `shapes`. A model's inputs share a shape, so one serves for the rest."""
    if not shapes:
        return usual()
    if unknown := shapes.keys() - names:
        raise ArgumentError(f"the model has no input {min(unknown)!r}")
    random, first = np.random.default_rng(0), next(iter(shapes.values()))
    return tuple(
        random.choice(example.ravel(), tuple(shapes.get(name, first)))
        for name, example in zip(names, usual(), strict=True)
    )
