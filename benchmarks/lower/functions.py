"""Small functions beside `jax.jit` and NumPy: fused kernels, plain matmuls and a bare call."""

import math

from benchmarks.lower import pieces
from benchmarks.support.contest import Contender, contest
from benchmarks.support.tables import spelled


def _both(options, build, peer, *arguments):
    contenders = {e: Contender(build, (e, *arguments), options.threads) for e in (peer, "staged")}
    found = contest(contenders, options.rounds)
    return found["staged"].seconds, found[peer].seconds


def _bandwidth(options):
    reader = Contender(pieces.read_bandwidth, (), options.threads)
    return pieces.STREAMED_BYTES / contest({"": reader}, options.rounds)[""].seconds


def functions(options):
    shape, bandwidth, fused, plain = (4096, 1024), _bandwidth(options), [], []
    for name in pieces.MEMORY_BOUND:
        own, peer = _both(options, pieces.memory_bound, "jax", name, shape)
        moved = 4 * math.prod(shape) * (1 if name == "column sums" else 2)
        fused.append(
            {
                f"On {spelled(shape)}": name,
                "ms": own * 1e3,
                "Over jax.jit": own / peer,
                "Over memory's read bandwidth, %": 100 * moved / own / bandwidth,
            }
        )
    for side in (16, 64, 128, 256, 512, 1000, 2048):
        own, peer = _both(options, pieces.matmul, "numpy", side, side, side)
        row = {"staged, µs": own * 1e6, "NumPy, µs": peer * 1e6, "Ratio": own / peer}
        plain.append({"A matmul of plain arrays": spelled([side] * 2), **row})
    own, peer = _both(options, pieces.small_call, "jax")
    call = {"staged, µs": own * 1e6, "jax.jit, µs": peer * 1e6, "Ratio": own / peer}
    return [fused, plain, [{"A call": "two small arrays", **call}]]
