"""Each bundled model on one compilation for all sizes, beside NumPy at the call's own sizes."""

import numpy as np
import pytest

import staged
from staged.errors import ShapeError
from staged.models import load, ssd
from tests.harness import mostly_long, relative_error
from tests.models.bounds import BOUNDS
from tests.models.tiny_checkpoints import write

TEXT = (2, 9), (3, 16), (1, 1), (5, 2)
IMAGES = (2, 2, 37, 45), (3, 2, 64, 33), (1, 2, 1, 1), (1, 2, 16, 70)


def check(model, apply, sizes, option):
    f = staged.compile(apply, shapes=model.shapes if option == "declared" else option)
    params = staged.freeze(model.params)
    for shape in sizes:
        inputs = model.example_inputs({model.input_names[0]: shape})
        found, expected = f(params, *inputs), apply(model.params, *inputs)
        pairs = zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]
        assert all(relative_error(*pair) <= BOUNDS["float32"] for pair in pairs)
    info = f.cache_info()
    assert info.misses + info.disk_hits == (1 if option == "declared" else 2)


@pytest.mark.parametrize("option", mostly_long(["declared", "auto"], "declared"))
@pytest.mark.parametrize(
    "case",
    mostly_long(["minilm", "gpt2", "t5_encoder gated", "resnet50", "detr"], "t5_encoder gated"),
)
def test_one_compilation_serves_every_size(tmp_path, case, option):
    model = load(case.split()[0], write(tmp_path, case))
    check(model, model.apply, IMAGES if "pixel_values" in model.input_names else TEXT, option)


@pytest.mark.long
@pytest.mark.parametrize("option", ["declared", "auto"])
def test_ssd(option):
    model, sizes = load("ssd_mobilenet_v2"), [(n, 3, *rest) for n, _, *rest in IMAGES]
    check(model, ssd.candidates, sizes, option)
    f = staged.compile(model.apply, shapes=model.shapes)
    for shape in sizes:
        (pixels,) = model.example_inputs({"pixel_values": shape})
        scores = f(model.params, pixels)[2]
        np.testing.assert_allclose(scores, model.apply(model.params, pixels)[2], atol=1e-4)
    assert f.cache_info().hits == len(sizes) - 1


@pytest.mark.parametrize("name", ["minilm", "gpt2"])
def test_the_position_table_is_the_bound(tmp_path, name):
    model = load(name, write(tmp_path, name))
    inputs = model.example_inputs({"input_ids": (1, 17)})
    with pytest.raises(ShapeError, match="input_ids has the size 17, past the bound length<=16"):
        staged.compile(model.apply, shapes=model.shapes)(model.params, *inputs)
