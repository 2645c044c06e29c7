"""The bundled models, by name."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.models import detr, gpt2, resnet, ssd, t5
from staged.models.bert import Bert
from staged.models.checkpoints import Checkpoint, seeded_tensors

_HIDDEN = ("last_hidden_state",)
#: Each model's repository, if it has one; its `apply`, `read_params` and `example_inputs`; and the
#: names of its outputs.
_MODELS: dict[str, tuple[str | None, Any, tuple[str, ...]]] = {
    "resnet50": ("microsoft/resnet-50", resnet, ("logits",)),
    "bert": ("google-bert/bert-base-uncased", Bert(layers=12, width=768), _HIDDEN),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", Bert(layers=6, width=384), _HIDDEN),
    "gpt2": ("openai-community/gpt2", gpt2, ("logits",)),
    "detr": ("facebook/detr-resnet-50", detr, ("logits", "pred_boxes")),
    "t5_encoder": ("google/flan-t5-small", t5, _HIDDEN),
    "ssd_mobilenet_v2": (None, ssd, ("boxes", "classes", "scores", "count")),
}
NAMES = tuple(_MODELS)


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    #: `apply(params, *inputs)`: an ordinary traceable function.
    apply: Callable[..., Any] = field(repr=False)
    #: A pytree of NumPy arrays. Pass it through `staged.freeze` for speed.
    params: Any = field(repr=False)
    #: `example_inputs(shapes=None)`: a tuple of seeded inputs. `shapes` is by an input's name.
    example_inputs: Callable[..., tuple[Any, ...]] = field(repr=False)
    #: The name of each class, for a classifier.
    labels: tuple[str, ...] = field(default=(), repr=False)
    #: Where the weights came from. It starts with "seeded" if they are random.
    weights: str = ""
    #: Of what `apply` takes after `params`, and of what it returns.
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()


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
    repository, network, outputs = _MODELS[name]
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
    inputs = tuple(inspect.signature(network.apply).parameters)[1:]
    examples = functools.partial(_examples, network.example_inputs, inputs)
    return Model(name, network.apply, params, examples, labels, origin, inputs, outputs)


def _examples(
    usual: Callable[[], tuple[Any, ...]],
    names: tuple[str, ...],
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> tuple[Any, ...]:
    """A bundled model's inputs all have one shape, so one that is given serves for the rest."""
    if not shapes:
        return usual()
    if unknown := shapes.keys() - names:
        raise ArgumentError(f"the model has no input {min(unknown)!r}")
    random, first = np.random.default_rng(0), next(iter(shapes.values()))
    return tuple(
        random.choice(example.ravel(), tuple(shapes.get(name, first)))
        for name, example in zip(names, usual(), strict=True)
    )
