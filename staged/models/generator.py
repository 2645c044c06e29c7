"""`Generator`: a language model's tokens, from two compilations of one step."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.errors import ArgumentError, PrecisionWarning
from staged.errors.source import user_depth
from staged.frontend.model import Model
from staged.jit.function import compile
from staged.models.decoding import advance, empty_cache
from staged.models.language import LanguageModel
from staged.models.sampling import Sampler, is_integer
from staged.precision.policy import Policy, as_policy
from staged.pytrees.frozen import freeze
from staged.targets.target import Target

#: The most tokens of a prompt in one call. More would repay little, and take more memory.
_BLOCK = 256
_USUAL_CAPACITY, _LARGEST_CAPACITY = 2048, 2**24  # Positions are exact in float32 up to there.
_CACHE_DTYPES = {None: "float32", "float32": "float32", "bfloat16": "bfloat16"}


class Generator:
    """Continues prompts with a model of the Llama family, or with GPT-2.

    model: from `staged.models.load`.
    target, precision: as for `compile`. Under a narrow precision, the cache has 16 bits.
    capacity: the most tokens of a prompt and its continuation together. The default is 2,048, or
        GPT-2's number of positions.

    It compiles twice, for a block of a prompt and for one new token, and never for a length. The
    cache of keys and values stays on the device. Calls from several threads take turns.
    """

    def __init__(
        self,
        model: Model,
        target: str | Target = "cpu",
        precision: str | Policy | None = None,
        capacity: int | None = None,
    ) -> None:
        if not isinstance(model, LanguageModel):
            given = model.name if isinstance(model, Model) else f"a {type(model).__name__}"
            raise ArgumentError(
                f"Generator needs a language model, and got {given}",
                "Pass what staged.models.load returns for the Llama family or for GPT-2.",
            )
        self._vocabulary, longest = model.network.limits
        if capacity is None:
            capacity = min(_USUAL_CAPACITY, longest or _USUAL_CAPACITY)
        if not is_integer(capacity, 1) or capacity > (longest or _LARGEST_CAPACITY):
            raise ArgumentError(
                f"capacity={capacity!r} is not an integer from 1 to {longest or _LARGEST_CAPACITY}"
            )
        self._model, self._params, self._capacity = model, freeze(model.params), int(capacity)
        self._step = compile(
            _step_of(model), target=target, precision=precision, donate_argnums=1,
            shapes={"block": f"length<={min(_BLOCK, capacity)}"},
        )  # fmt: skip
        self._dtype = getattr(snp, _CACHE_DTYPES.get(as_policy(precision).dtype, "float16"))
        self._cache: list[Any] | None = None
        #: The tokens whose keys and values are in the cache.
        self._held: list[int] = []
        self._lock = threading.RLock()

    @property
    def capacity(self) -> int:
        """The most tokens of a prompt and its continuation together."""
        return self._capacity

    def generate(
        self,
        input_ids: Sequence[int],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        reuse: bool = True,
    ) -> list[int]:
        """The ids that follow one prompt. They end after a stop id, or at `max_new_tokens`.

        temperature: 0 always takes the likeliest token. Above that, tokens are drawn at random.
        top_k, top_p: draw only from that many of the likeliest, and of those from the fewest that
            have this share of the probability.
        seed: makes the draws repeatable.
        stop_ids: by default the model's own. `()` never stops early.
        reuse: whether to skip the start of the prompt that the cache already holds.
        """
        with self._lock:
            tokens = self.stream(
                input_ids, max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p,
                seed=seed, stop_ids=stop_ids, reuse=reuse,
            )  # fmt: skip
            return list(tokens)

    def stream(
        self,
        input_ids: Sequence[int],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        reuse: bool = True,
    ) -> Iterator[int]:
        """As `generate`, but yields each id as soon as it is known."""
        tokens, pick = self._prompt(input_ids), Sampler(temperature, top_k, top_p, seed)
        if not is_integer(max_new_tokens, 0):
            raise ArgumentError(f"max_new_tokens={max_new_tokens!r} is not an integer from 0 up")
        length = max(len(tokens), operator.length_hint(input_ids))
        if length + int(max_new_tokens) > self._capacity:
            raise ArgumentError(
                f"{length} tokens and {max_new_tokens} more "
                f"do not fit the capacity {self._capacity}",
                "Raise the capacity, or ask for fewer.",
            )
        stops = (
            self._stop_ids if stop_ids is None else _as_ids(stop_ids, "stop_ids", _LARGEST_CAPACITY)
        )

        def following() -> Iterator[int]:
            for count in range(max_new_tokens):
                with self._lock:
                    if not (count or reuse):
                        self._held = []
                    tokens.append(pick(self._logits_after(tokens, is_prompt=not count)))
                yield tokens[-1]
                if tokens[-1] in stops:
                    return

        return following()

    @functools.cached_property
    def _stop_ids(self) -> list[int]:
        return self._model.stop_ids()

    def _prompt(self, input_ids: Any) -> list[int]:
        tokens = _as_ids(input_ids, "the prompt", self._capacity + 1)
        if not tokens:
            raise ArgumentError("the prompt must be a sequence of one or more token ids")
        if len(tokens) <= self._capacity and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise ArgumentError(f"the prompt has an id outside 0 to {self._vocabulary - 1}")
        return tokens

    def _logits_after(self, tokens: list[int], is_prompt: bool) -> Any:
        """Reads the tokens that the cache lacks, and at least the last."""
        # Both are given up first, so that a call which fails leaves an empty cache.
        held, cache, self._held, self._cache = self._held, self._cache, [], None
        cache = cache or empty_cache(self._model.network, self._capacity, self._dtype)
        known = _shared_length(held, tokens[:-1])
        kind = "block" if is_prompt or known + 1 < len(tokens) else "token"
        for start in range(known, len(tokens), _BLOCK):
            ids = {kind: np.array(tokens[start : start + _BLOCK], np.int32)}
            logits, fits, cache = self._step(self._params, cache, np.array(start, np.int32), **ids)
            if not fits:
                message = "a key or a value is out of float16's range, so the cache is now float32"
                self._dtype = snp.float32
                warnings.warn(message, PrecisionWarning, stacklevel=user_depth())
                return self._logits_after(tokens, is_prompt)
        self._held, self._cache = tokens.copy(), cache
        return logits


def _step_of(model: LanguageModel) -> Callable[..., Any]:
    """One function, so that both of its compilations learn of an overflow and share one check."""

    def step(
        params: Any, cache: list[Any], start: Any, block: Any = None, token: Any = None
    ) -> Any:
        return advance(model.network, params, cache, token if block is None else block, start)

    step.__name__ = model.name
    return step


def _as_ids(given: Any, name: str, most: int) -> list[int]:
    """No more than `most` are read, so that a prompt of any length is refused quickly."""
    try:
        is_ids = not isinstance(given, str | bytes)
        items = given.tolist() if hasattr(given, "tolist") else given
        ids = list(itertools.islice(items, most))
    except TypeError:
        is_ids = False
    if not (is_ids and all(is_integer(x, -(2**63)) for x in ids)):
        raise ArgumentError(
            f"{name} must be a sequence of token ids, and is {given!r:.60}",
            "Pass a flat list of integers, such as tokenizer.encode(text).ids.",
        )
    return list(map(int, ids))


def _shared_length(a: list[int], b: list[int]) -> int:
    if a == b:  # As for each new token.
        return len(a)
    differing = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
