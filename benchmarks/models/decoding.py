"""GPT-2's tokens per second, beside the rate at which memory can deliver its weights."""

import staged
from benchmarks.lower import pieces
from benchmarks.models import engines
from benchmarks.support.contest import Contender, contest


def decoding(options):
    tokens, rows = 32, []
    params = staged.models.load("gpt2").params
    matrices = [
        layer[n]["weight"] for layer in params["layers"] for n in ("qkv", "attended", "up", "down")
    ]
    weights = sum(x.size for x in [*matrices, params["words"]])
    contenders = {
        precision: Contender(engines.decoding, (precision, tokens), options.threads)
        for precision in ("float32", "float16")
    }
    contenders["memory"] = Contender(pieces.read_bandwidth, (), options.threads, None)
    found = contest(contenders, options.rounds)
    bandwidth = pieces.STREAMED_BYTES / found["memory"].seconds
    for precision, size in ("float32", 4), ("float16", 2):
        rate = tokens / found[precision].seconds
        rows.append(
            {
                "GPT-2 decoding": precision,
                "Tokens/s": rate,
                "Over float32": found["float32"].over(found[precision]),
                "Weights, GB/s": rate * weights * size / 1e9,
                "Measured bandwidth, GB/s": bandwidth / 1e9,
                "Share, %": 100 * rate * weights * size / bandwidth,
            }
        )
    return [rows]
