"""Random numbers from explicit keys, with JAX's signatures. The same seed gives JAX's bits.

A key is a uint32[2]. Each element is a function of the key and its own position, so it fuses like
any elementwise op. Use a key once, and `split` it for more. Outside a trace these run on NumPy.
"""

from typing import NoReturn

from staged.ops.refusal import refuse
from staged.random._continuous import exponential, gumbel, normal, truncated_normal, uniform
from staged.random._discrete import bernoulli, categorical, choice, permutation, randint
from staged.random._keys import bits, fold_in, key, split

PRNGKey = key

__all__ = [
    "PRNGKey", "bernoulli", "bits", "categorical", "choice", "exponential", "fold_in", "gumbel",
    "key", "normal", "permutation", "randint", "split", "truncated_normal", "uniform",
]  # fmt: skip


def __getattr__(name: str) -> NoReturn:
    refuse(__name__, name, __all__)
