"""Pretrained models, written on the public interface."""

from staged.models.catalog import Model, load

__all__ = ["Model", "load"]
