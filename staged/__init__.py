"""staged: a tracing compiler for array programs, with mixed precision, for CPUs and Vulkan GPUs.

The public interface is what `__all__` lists here and in the modules that it names. Every other
module is internal.
"""

from staged import errors, models, nn, numpy, stages
from staged.api import compile
from staged.frozen import freeze
from staged.target import Target

__version__ = "0.1.0"

__all__ = ["Target", "compile", "errors", "freeze", "models", "nn", "numpy", "stages"]
