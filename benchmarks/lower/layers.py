"""Single products and convolutions, beside the processor's FMA peak."""

import math

from benchmarks.lower import pieces
from benchmarks.lower.shapes import CONVS, MATMULS, conv_flops, conv_title
from benchmarks.support.contest import Contender, contest
from benchmarks.support.tables import spelled


def layers(options):
    count, rows = options.threads, []
    spin = Contender(pieces.fma_peak, (count,), count, None)
    spun = 2 * count * pieces.FMA_STEPS * pieces.FMA_CHAINS * pieces.fma_lanes()

    def add(title, flops, build, *arguments):
        contenders = {e: Contender(build, (e, *arguments), count) for e in ("numpy", "staged")}
        found = contest({**contenders, "peak": spin}, options.rounds, untimed=["numpy"])
        rows.append(
            {
                "Layers with frozen weights": title,
                "GFLOP/s": flops / found["staged"].seconds / 1e9,
                "Measured FMA peak": spun / found["peak"].seconds / 1e9,
                "Share, %": 100 * flops / spun * found["peak"].over(found["staged"]),
            }
        )

    for sizes in MATMULS:
        add(f"matmul {spelled(sizes)}", 2 * math.prod(sizes), pieces.matmul, *sizes, 1)
    for sizes in CONVS:
        add(conv_title(*sizes), conv_flops(*sizes), pieces.conv, *sizes)
    return [rows]
