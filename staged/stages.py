"""The stages of compilation, as objects that print. None needs a device until it is called."""

from staged.jit.stages import Compiled, Lowered, Traced

__all__ = ["Compiled", "Lowered", "Traced"]
