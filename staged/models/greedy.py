"""`GreedyDecoder`: a `Generator` for GPT-2's params alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staged.models.generator import Generator
from staged.models.gpt2 import Gpt2
from staged.models.language import LanguageModel
from staged.precision.policy import Policy
from staged.targets.target import Target


class GreedyDecoder:
    """Generates with GPT-2, always taking the likeliest token. `params` are those of "gpt2".

    `Generator` does the same for more models, and can sample, stream and stop early.
    """

    def __init__(
        self,
        params: Any,
        capacity: int = 128,
        *,
        target: str | Target = "cpu",
        precision: str | Policy | None = None,
    ) -> None:
        network = Gpt2.of(params)
        model = LanguageModel(
            "gpt2", network.apply, params, network.example_inputs, network=network
        )
        self._generator = Generator(model, target, precision, capacity)

    def generate(self, input_ids: Sequence[int], max_new_tokens: int) -> list[int]:
        """The `max_new_tokens` ids that follow one prompt."""
        return self._generator.generate(input_ids, max_new_tokens, reuse=False)
