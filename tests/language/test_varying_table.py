"""Each expression of the table, its gradient and its batch, on one compilation for all sizes."""

import numpy as np
import optree
import pytest

import staged
import staged.numpy as snp
from tests.harness import mostly_long, on
from tests.language.function_table import OURS, TABLE, evaluate
from tests.language.test_function_table import draw_arrays
from tests.varying import check_varying, compilations

SHAPES = dict.fromkeys("xyi", "r<=9, c<=35") | {
    "z": "_, r, c",
    "w": None,
    "s": None,
    "image": "n<=2, _, h<=12, w<=6",
}
SIZES = [(9, 35), (2, 2), (3, 17), (5, 16)]
#: These take only integers, or have NumPy make an array of a size.
LEFT_OUT = "bitwise", "invert", "_shift", "np.arange(len", "np.ones(x.shape"
#: An axis of 1 gives these another rank, or an error.
NEED_TWO = "squeeze", "[:2, :2]", "[:1, :2]", "top_k"
MOST_TELLING = "shapes", "padding", "writing", "convolution"


def _value(f, arrays):
    return f(arrays)


def _gradient(f, arrays):
    def total(floats):
        leaves = [x for x in optree.tree_leaves(f(arrays | floats)) if x.dtype == np.float32]
        waves = (snp.cos(snp.arange(x.size)).reshape(x.shape) for x in leaves)
        return sum(
            (snp.sum(x * wave) for x, wave in zip(leaves, waves, strict=True)), snp.zeros(())
        )

    return staged.grad(total)({name: x for name, x in arrays.items() if name != "i"})


def _batch(f, arrays):
    return staged.vmap(f)({name: snp.stack([x, x[::-1]]) for name, x in arrays.items()})


def check_group(group, transform, target):
    spaces = OURS | {"len": lambda x: x.shape[0]}
    texts = [text for text in TABLE[group] if not any(part in text for part in LEFT_OUT)]
    needing_two = [text for text in texts if any(part in text for part in NEED_TWO)]
    others = [text for text in texts if text not in needing_two]
    for chosen, sizes in (others, [*SIZES, (1, 1)]), (needing_two, SIZES):

        def f(arrays, chosen=chosen):
            return [
                transform(lambda x, text=text: evaluate(text, spaces, x), arrays) for text in chosen
            ]

        calls = [(draw_arrays(size, np.float32, 0),) for size in sizes]
        with np.errstate(all="ignore"):
            f = check_varying(f, (SHAPES,), calls, target=target, tolerance=1e-4, terms=8)
        assert compilations(f) == 1


@on("cpu", long=["vulkan", "minimum", "desktop", "hvx-scalarised", "baseline"])
@pytest.mark.parametrize("group", mostly_long(TABLE, *MOST_TELLING))
def test_values(target, group):
    check_group(group, _value, target)


@pytest.mark.long
@pytest.mark.parametrize("group", TABLE)
@pytest.mark.parametrize("transform", [_gradient, _batch])
def test_transforms(transform, group):
    check_group(group, transform, "cpu")
