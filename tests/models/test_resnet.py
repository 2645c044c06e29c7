"""ResNet-50 with its trained weights, against transformers. This downloads 102 MB once."""

from contextlib import nullcontext
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import staged
from staged.errors import ModelError, PrecisionWarning
from staged.lower.winograd import winograd
from tests.harness import ROOT, TARGETS, lowering_of, on, relative_error
from tests.models.bounds import BOUNDS
from tests.models.resnet_inputs import INPUTS

REFERENCES = np.load(ROOT / "tests/data/resnet50.npz")
each_precision = pytest.mark.parametrize(
    ("precision", "bound"), [(name, BOUNDS[name]) for name in ("float32", "float16")]
)


@pytest.fixture(scope="module")
def model():
    return staged.models.load("resnet50")


@pytest.fixture(scope="module")
def params(model):
    return staged.freeze(model.params)


@on("cpu", long=["vulkan", "baseline", "avx512-tiles", "avx2", "desktop", "minimum"])
@each_precision
def test_a_photo(model, params, target, precision, bound):
    x = INPUTS["photo"]()
    lowered = staged.compile(model.apply, target=target, precision=precision).lower(params, x)
    logits = lowered.compile()(params, x)
    assert relative_error(logits, REFERENCES["photo"]) <= bound
    assert model.labels[logits.argmax()] == "Egyptian cat"
    launches = sum("parts of a sum" not in kernel for kernel in lowered.kernels)
    assert launches <= 65 or target is TARGETS["minimum"]  # Which has 4 bindings.
    # Winograd's filters are in float32, with 36 points for each 9 taps.
    main, size = lowering_of(lowered).main, np.dtype(precision).itemsize
    points = sum(node.inputs[1].type.size for node in main.nodes if node.primitive is winograd)
    weight_bytes = sum(type.nbytes for type in lowering_of(lowered).program.weights)
    assert weight_bytes - 4 * points < (26e6 - points / 4) * size


@on(long=["cpu", "vulkan"])
def test_a_photo_in_bfloat16(model, params, target):
    f = staged.compile(model.apply, target=target, precision="bfloat16")
    assert relative_error(f(params, INPUTS["photo"]()), REFERENCES["photo"]) <= BOUNDS["bfloat16"]


@pytest.mark.long
@pytest.mark.parametrize("target", ["cpu", "vulkan"])
@each_precision
def test_an_odd_batch_with_plain_weights(model, target, precision, bound):
    f = staged.compile(model.apply, target=target, precision=precision)
    # Only frozen filters are scaled, so here the near-dead ones are caught.
    with (
        pytest.warns(PrecisionWarning, match="freeze") if precision == "float16" else nullcontext()
    ):
        logits = f(model.params, INPUTS["odd_batch"]())
    assert relative_error(logits, REFERENCES["odd_batch"]) <= bound


@pytest.mark.long
@each_precision
@pytest.mark.parametrize("side", [32, 224])
def test_on_hexagon(model, params, precision, bound, side):
    x = INPUTS["photo"]().reshape(1, 3, side, 224 // side, side, -1).mean((3, 5))
    f = staged.compile(model.apply, target="hexagon", precision=precision)
    error = relative_error(f(params, x), staged.compile(model.apply)(params, x))
    print(f"{side} x {side} in {precision}: {error:.1e}")
    assert error <= bound


@pytest.mark.long
@each_precision
def test_its_hvx_code_compiles(model, params, precision, bound):
    f = staged.compile(model.apply, target="hexagon", precision=precision)
    assert ".qf32 = vmpy" in f.lower(params, INPUTS["photo"]()).as_text("assembly")


def test_outside_a_trace(model):
    logits = model.apply(model.params, INPUTS["odd_batch"]())
    assert relative_error(logits, REFERENCES["odd_batch"]) <= 5e-5


def test_a_local_folder(model):
    folder = Path(
        huggingface_hub.try_to_load_from_cache("microsoft/resnet-50", "config.json")
    ).parent
    local = staged.models.load("resnet50", folder)
    assert local.labels == model.labels
    np.testing.assert_array_equal(local.params["stem"]["filters"], model.params["stem"]["filters"])
    assert [x.shape for x in local.example_inputs()] == [(1, 3, 224, 224)]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_bytes(b"\x10\0\0\0\0\0\0\0{"), "cannot read"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        (lambda path: save_file({"other": np.zeros(1)}, path), "not this model's checkpoint"),
    ],
)
def test_a_bad_folder(tmp_path, write, message):
    write(tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        staged.models.load("resnet50", tmp_path)
