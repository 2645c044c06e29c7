"""The Arm section: instructions for each multiply-add, from the assembly. No time is measured."""

import re

import staged
from benchmarks.support.arrays import normal
from staged import Target

#: The features, the precision, and the instruction with its multiply-adds.
_TILES = [
    ("neon", "float32", "fmla", 4),
    ("neon", "float16", "fmla", 4),
    ("neon-fp16fml", "float16", "fmlal", 4),
    ("neon", "bfloat16", "fmla", 4),
    ("neon-bf16", "bfloat16", "bfdot", 8),
    ("neon-dotprod", "int8", "sdot", 16),
    ("neon-i8mm", "int8", "smmla", 32),
    ("neon-dotprod", "int4", "sdot", 16),
]


def _layers():
    def conv(x, w):
        return staged.nn.conv(x, w, stride=2, padding=1, layout="NHWC")

    product = staged.numpy.matmul, normal(384, 768), normal(768, 768)
    yield "384 x 768 x 768", *product, None
    yield "With varying rows", *product, ("rows<=512, _", None)
    yield "One row", staged.numpy.matmul, normal(1, 768), normal(768, 768), None
    yield "Conv 3 x 3 / 2", conv, normal(1, 56, 56, 64), normal(3, 3, 64, 128), None


def _counted(text, instruction, work):
    """Of the longest run of multiply-adds. Where a first tile widens its weights, of the others."""
    blocks = re.findall(r"(?m)^\.LBB\w+:\n((?:(?!\.LBB).*\n)+)", text)
    loops = [re.findall(r"(?m)^\t[a-z].*", block) for block in blocks]

    def products(loop):
        return sum(bool(re.match(rf"\t{instruction}2?\t", line)) for line in loop)

    loop = max(loops, key=lambda loop: (products(loop), -len(loop)))
    spills = sum(bool(re.search(r"\b[qd]\d+, \[sp", line)) for line in loop)
    return f"{len(loop) / (work * products(loop)):.3f}" + f" ({spills} on the stack)" * bool(spills)


def arm(options):
    def row(features, precision, instruction, work):
        target = Target.cpu(features=features, system="linux")
        cells = {
            "Instructions a multiply-add, inner loop, counted and not timed": features,
            "Precision": precision,
            "Instruction": instruction,
            "Least": f"{1 / work:.3f}",
        }
        for name, function, x, w, shapes in _layers():
            f = staged.compile(function, target=target, precision=precision, shapes=shapes)
            text = f.lower(x, staged.freeze(w)).as_text("assembly")
            cells[name] = _counted(text, instruction, work)
        return cells

    return [[row(*tile) for tile in _TILES]]
