"""How the CPU runtime scales with threads, beside ONNX Runtime."""

from benchmarks.models.contenders import SHAPES, onnxruntime, ours
from benchmarks.support.contest import contest
from benchmarks.support.tables import with_mean


def threads(options):
    rows = []
    for name in options.models:
        shape, contenders = SHAPES[name][0], {}
        for count in (1, options.threads):
            contenders["peer", count] = onnxruntime(options, name, shape, count)
            contenders["ours", count] = ours(name, shape, "float32", count)
        found = contest(contenders, options.rounds)
        own, peer = (found[e, 1].over(found[e, options.threads]) for e in ("ours", "peer"))
        title = f"Speed-up on {options.threads} threads"
        rows.append({title: name, "staged": own, "ONNX Runtime": peer, "Ratio": own / peer})
    return [with_mean(rows, ["Ratio"])]
