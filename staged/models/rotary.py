"""Rotary position embeddings, and the ways in which a checkpoint stretches them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import staged.numpy as snp
from staged.errors import ModelError
from staged.models.config import Config

_KEYS = frozenset(
    ["rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "low_freq_factor",
     "high_freq_factor", "original_max_position_embeddings", "attention_factor", "beta_fast",
     "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"]
)  # fmt: skip


@dataclass(frozen=True)
class Rotary:
    """Turns element `i` of each half of a head by its position times `frequencies[i]`."""

    frequencies: tuple[float, ...] = ()
    #: What the turned values are multiplied by.
    gain: float = 1.0

    @staticmethod
    def configured(config: Config, width: int, longest: int) -> Rotary:
        """For heads of this `width`, in a network whose `max_position_embeddings` is `longest`."""
        name = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
        section = config.section(name)
        section = replace(
            section, values={k: x for k, x in section.values.items() if x is not None}
        )
        kind = section.choice(
            "type" if "type" in section.values else "rope_type", "default", _KINDS
        )
        if unknown := section.values.keys() - _KEYS:
            raise ModelError(f"{config.path} has a {name}.{min(unknown)}, which is not supported")
        config.require(rope_interleaved=False)
        for its in config, section:
            if its.values.get("partial_rotary_factor") is not None:
                its.require(partial_rotary_factor=1)
        sources = section, config.section("rope_parameters"), config
        source = next((its for its in sources if "rope_theta" in its.values), config)
        theta = _above(1, source, "rope_theta", 10000.0)
        # Rounded where transformers rounds: a far position multiplies any difference.
        exponents = np.arange(0, width, 2, dtype=np.float32) / width
        plain = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies, gain = _KINDS[kind](section, plain, theta, longest)
        return Rotary(tuple(frequencies.tolist()), gain)

    def at(self, positions: Any) -> Callable[[Any], Any]:
        """A function that turns [N, T, heads, width], for `positions` that broadcast to [N, T]."""
        frequencies = np.array(self.frequencies, np.float32)
        angles = snp.astype(positions, snp.float32)[..., None, None, None] * frequencies
        signs = np.array([[-self.gain], [self.gain]], np.float32)
        cos, sin = snp.cos(angles) * self.gain, snp.sin(angles) * signs

        def turned(x: Any) -> Any:
            # Swapping the halves is a view, where joining them would compute both for each element.
            halves = x.reshape(*x.shape[:-1], 2, len(frequencies))
            return snp.astype(halves * cos + snp.flip(halves, -2) * sin, x.dtype).reshape(x.shape)

        return turned


def _above(least: float, config: Config, key: str, default: float | None = None) -> float:
    """A setting that is required unless it has a default."""
    value: float | None = config.get(key, 0.0) if key in config.values else default
    if value is None or value <= least:
        raise config.refusal(key, config.values.get(key), f"a number above {least:g}")
    return value


def _linear(config: Config, plain: Any, theta: float, longest: int) -> tuple[Any, float]:
    return plain / _above(0, config, "factor"), 1.0


def _llama3(config: Config, plain: Any, theta: float, longest: int) -> tuple[Any, float]:
    """Slows the pairs that turned only a few times within the length of training."""
    factor, low = _above(0, config, "factor"), _above(0, config, "low_freq_factor")
    high = _above(low, config, "high_freq_factor")
    turns = config.get("original_max_position_embeddings", longest) / (2 * math.pi / plain)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 - kept) * plain / factor + kept * plain, 1.0


def _yarn(config: Config, plain: Any, theta: float, longest: int) -> tuple[Any, float]:
    """As `_llama3`, but the blend is linear in a pair's number, and attention is sharpened."""
    factor, width = _above(0, config, "factor"), 2 * len(plain)
    trained = config.get("original_max_position_embeddings", longest)

    def pair_that_turns(key: str, default: float) -> float:
        turns = config.get(key, default) or default
        return width * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta))

    def gain(slope: float) -> float:
        return 0.1 * slope * math.log(max(factor, 1)) + 1

    first, last = pair_that_turns("beta_fast", 32.0), pair_that_turns("beta_slow", 1.0)
    if config.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    pairs = np.arange(len(plain), dtype=np.float32)
    slowed = np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    above, below = config.get("mscale", 0.0), config.get("mscale_all_dim", 0.0)
    usual = gain(above) / gain(below) if above and below else gain(1)
    return slowed * plain / factor + (1 - slowed) * plain, config.get("attention_factor", usual)


#: By `rope_type`, what gives the frequencies and the gain.
_KINDS: dict[str, Callable[[Config, Any, float, int], tuple[Any, float]]] = {
    "default": lambda config, plain, theta, longest: (plain, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
