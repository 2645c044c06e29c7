"""Finds a checkpoint's files in Hugging Face's cache, and downloads those that it lacks."""

from __future__ import annotations

import re
from pathlib import Path

from staged.errors import ModelError
from staged.models.tensor_files import INDEX, WEIGHTS, weight_map
from staged.support.extras import optional_import

_NOT_FOUND = 404


def is_repository(name: str) -> bool:
    """Whether it has the form `owner/model`."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) is not None


def _cached(repository: str, name: str) -> Path | None:
    found = optional_import("huggingface_hub").try_to_load_from_cache(repository, name)
    return Path(found) if isinstance(found, str) else None


def download(repository: str, name: str) -> Path:
    """A file that is already here is used without asking the network."""
    hub = optional_import("huggingface_hub")
    try:
        return _cached(repository, name) or Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # The hub passes on the errors of whichever HTTP client it uses.
        raise ModelError(
            f"cannot download {name} from huggingface.co/{repository} ({type(error).__name__})",
            "Check the network, or pass a folder that holds the checkpoint as `path`.",
        ) from error


def download_if_there(repository: str, name: str) -> Path | None:
    """None if the repository has no such file, which the cache remembers."""
    hub = optional_import("huggingface_hub")
    if hub.try_to_load_from_cache(repository, name) is not None:
        return _cached(repository, name)
    try:
        return download(repository, name)
    except ModelError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == _NOT_FOUND:
            return None
        raise


def download_weights(repository: str) -> Path:
    """The folder that holds the repository's one file of weights, or else its index and shards."""
    index = None if _cached(repository, WEIGHTS) else _cached(repository, INDEX)
    if index is None:
        try:
            return download(repository, WEIGHTS).parent
        except ModelError as error:
            try:
                index = download(repository, INDEX)
            except ModelError:
                raise error from error.__cause__
    for shard in sorted(set(weight_map(index).values())):
        download(repository, shard)
    return index.parent
