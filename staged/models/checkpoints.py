"""Reads a Hugging Face checkpoint, from the hub or from a folder."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from staged.errors import ModelError
from staged.extras import optional_import
from staged.files import LFS_POINTER

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"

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


def _current_name(name: str) -> str:
    """Checkpoints with a head prefix the body's names, and old ones spell a norm's differently."""
    name = name.removeprefix("bert.").removeprefix("transformer.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _read_tensors(path: Path) -> Any:
    load = optional_import("safetensors.numpy").load_file
    try:
        return load(path)
    except TypeError:
        optional_import("ml_dtypes")  # It teaches NumPy bfloat16.
        return load(path)


class Checkpoint:
    def __init__(self, repository: str, folder: str | os.PathLike[str] | None) -> None:
        if folder is None:
            self._config, self._weights = (_download(repository, n) for n in (_CONFIG, _WEIGHTS))
        else:
            self._config, self._weights = (
                Path(folder).expanduser() / n for n in (_CONFIG, _WEIGHTS)
            )
        safetensors = optional_import("safetensors")
        try:
            stored = _read_tensors(self._weights)
        except (OSError, safetensors.SafetensorError) as error:
            cause = _why_unreadable(self._weights) or error
            raise ModelError(
                f"cannot read {self._weights}: {cause}",
                f"The folder needs {_WEIGHTS} and {_CONFIG} from huggingface.co/{repository}.",
            ) from error
        self._tensors = {_current_name(name): array for name, array in stored.items()}

    def tensor(self, name: str, shape: tuple[int, ...]) -> Any:
        found = self._tensors.get(name)
        if found is None or found.shape != shape:
            state = "is missing" if found is None else f"has the shape {found.shape}, not {shape}"
            raise ModelError(f"{self._weights} is not this model's checkpoint: {name} {state}")
        return found.astype(np.float32, copy=False)

    def labels(self) -> tuple[str, ...]:
        """Empty for a folder without a configuration."""
        if not self._config.exists():
            return ()
        try:
            names = json.loads(self._config.read_bytes()).get("id2label", {})
            count = max(map(int, names), default=-1) + 1
            return tuple(names.get(str(number), "N/A") for number in range(count))
        except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
            raise ModelError(f"cannot read the labels in {self._config}: {error!r}") from error


def _why_unreadable(path: Path) -> str | None:
    if not path.is_file():
        return "there is no such file"
    if path.stat().st_size < 1024 and path.read_bytes().startswith(LFS_POINTER):
        return "it is a Git LFS pointer, so run `git lfs pull`"
    return None


def _download(repository: str, name: str) -> Path:
    hub = optional_import("huggingface_hub")
    # A file that is already here is used without asking the network.
    cached = hub.try_to_load_from_cache(repository, name)
    try:
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repository, name))
    except Exception as error:  # The hub passes on the errors of whichever HTTP client it uses.
        raise ModelError(
            f"cannot download {name} from huggingface.co/{repository} ({type(error).__name__})",
            "Check the network, or pass a folder that holds the checkpoint as `path`.",
        ) from error
