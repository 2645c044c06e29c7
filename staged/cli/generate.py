"""`staged generate`."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

import staged
from staged.cli.chat import Chat
from staged.cli.job import chosen_policy, chosen_target
from staged.cli.progress import Progress
from staged.cli.terminal import printable
from staged.errors import ArgumentError
from staged.models.language import LanguageModel

USUAL_NEW_TOKENS = 256
_WARM_UP = 16  # Tokens of the prompt.


def run_generate(options: argparse.Namespace) -> dict[str, Any]:
    """Streams the text and then the speeds, unless the result is to be JSON."""
    target, policy, progress = chosen_target(options), chosen_policy(options.precision), Progress(2)
    with progress.step(f"Loading {options.model}"):
        model = staged.models.load(options.model, options.weights)
        generator = staged.models.Generator(model, target, policy, options.capacity)
        assert isinstance(model, LanguageModel)
        chat = Chat(model, options.raw)
    if not (prompt := chat.encode(options.prompt, options.system)):
        raise ArgumentError("the prompt is empty")
    room = max(generator.capacity - len(prompt), 1)
    sampling = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "seed")}
    count = options.max_new_tokens or min(USUAL_NEW_TOKENS, room)
    stream = generator.stream(prompt, count, **sampling, reuse=False)
    with progress.step(f"Compiling {model.name}"):  # So that the prompt's speed is its own.
        generator.generate(prompt[:_WARM_UP], 1)
    ids, pieces, seconds = list[int](), list[str](), list[float]()
    for piece in chat.decode(prompt, _timed(stream, ids, seconds)):
        pieces.append(piece)
        if not options.json:
            print(printable(piece), end="", flush=True)
    # The second token's time includes compiling the step for one token.
    speeds = len(prompt) / seconds[0], len(seconds[2:]) / sum(seconds[2:]) if seconds[2:] else None
    if not options.json:
        print(flush=True)
        rate = f" at {speeds[1]:,.1f} tokens/s" if speeds[1] else ""
        print(
            f"Read {len(prompt):,} tokens at {speeds[0]:,.1f} tokens/s, "
            f"and generated {len(ids):,}{rate}, on {target}.",
            file=sys.stderr,
        )
    return {
        "model": model.name,
        "target": str(target),
        "precision": options.precision or "as written",
        "text": "".join(pieces),
        "prompt_ids": prompt,
        "ids": ids,
        "prompt_tokens_per_second": speeds[0],
        "tokens_per_second": speeds[1],
    }


def _timed(stream: Iterator[int], ids: list[int], seconds: list[float]) -> Iterator[int]:
    """Records each token, and how long it took without what is then done with it."""
    start = time.perf_counter()
    for token in stream:
        seconds.append(time.perf_counter() - start)
        ids.append(token)
        yield token
        start = time.perf_counter()
