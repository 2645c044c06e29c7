"""Pretrained models, written on the public interface."""

from staged.models.catalog import Model, load
from staged.models.gpt2 import GreedyDecoder

__all__ = ["GreedyDecoder", "Model", "load"]
