"""Pretrained models, written on the public interface."""

from staged.frontend.model import Model
from staged.models.catalog import load
from staged.models.generator import Generator
from staged.models.greedy import GreedyDecoder

__all__ = ["Generator", "GreedyDecoder", "Model", "load"]
