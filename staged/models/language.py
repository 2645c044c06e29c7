"""`LanguageModel`: a `Model` that predicts the next token, and what `Generator` needs of it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from staged.errors import ModelError
from staged.frontend.model import Model
from staged.models import hub
from staged.models.config import Config, read_object


@runtime_checkable
class Decoder(Protocol):
    """A network that leaves its attention to the caller, who may keep a cache."""

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """Its layers, the heads of keys and of values in each, and the width of a head."""

    @property
    def limits(self) -> tuple[int, int | None]:
        """The size of its vocabulary, and the most positions if it has a table of them."""

    def window(self, number: int) -> int | None:
        """How many keys a query sees in this layer, with its own. None if it sees all before it."""

    def hidden(self, params: Any, ids: Any, positions: Any, attend: Callable[..., Any]) -> Any:
        """What the last layer gives for ids [N, T], at `positions` that broadcast to that shape.

        `attend(layer number, q, k, v, scale=None)` takes and returns [N, T, heads, width].
        """

    def logits(self, params: Any, hidden: Any) -> Any:
        """Logits [..., vocabulary] for any rows of what `hidden` returns."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LanguageModel(Model):
    """A `Model` that knows its network, and where the rest of its checkpoint lies."""

    network: Decoder = field(repr=False)
    #: A folder, or else the name of a repository. None for seeded weights.
    checkpoint: Path | str | None = field(default=None, repr=False)

    def file(self, name: str) -> Path | None:
        """One of the checkpoint's files, if it has it. A repository's is downloaded."""
        if isinstance(self.checkpoint, str):
            return hub.download_if_there(self.checkpoint, name)
        path = self.checkpoint and self.checkpoint / name
        return path if path and os.path.lexists(path) else None

    def stop_ids(self) -> list[int]:
        """As in transformers, `config.json` serves where `generation_config.json` cannot be had."""
        try:
            own = self.file("generation_config.json")
        except ModelError:
            own = None
        for path in filter(None, (own, self.file("config.json"))):
            config = Config(path, read_object(path))
            if (found := config.values.get("eos_token_id")) is not None:
                ids = found if type(found) is list else [found]
                if {*map(type, ids)} - {int}:
                    raise config.refusal("eos_token_id", found, "an id or a list of ids")
                return ids
        return []
