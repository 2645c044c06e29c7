"""DETR and T5 against transformers, and SSD against itself under JAX. This downloads 0.5 GB."""

import warnings

import jax
import numpy as np
import pytest

import staged
from benchmarks.models.under_jax import models_under_jax
from staged.errors import ArgumentError, PrecisionWarning
from staged.models import ssd
from tests.harness import ROOT, assert_same, on_each_target, relative_error
from tests.models.bounds import BOUNDS
from tests.models.resnet_inputs import INPUTS
from tests.models.text_inputs import t5_batch

REFERENCES = np.load(ROOT / "tests/data/t5_detr.npz")
each_setting = pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("cpu", "float16"),
        *(pytest.param("cpu", p, marks=pytest.mark.long) for p in ("float32", "bfloat16")),
        *(pytest.param("vulkan", precision, marks=pytest.mark.long) for precision in BOUNDS),
        pytest.param("opencl", "float16", marks=pytest.mark.long),
    ],
)


def run(name, target, precision, *inputs, **options):
    model = staged.models.load(name)
    f = staged.compile(model.apply, target=target, precision=precision, **options)
    return model, f(staged.freeze(model.params), *inputs)


@each_setting
def test_t5(target, precision):
    _, hidden = run("t5_encoder", target, precision, *t5_batch())
    assert relative_error(hidden[..., ::4], REFERENCES["t5"]) <= BOUNDS[precision]
    assert relative_error(hidden[0, :3, ::4], REFERENCES["t5"][0, :3]) <= BOUNDS[precision]


@each_setting
@pytest.mark.parametrize("name", ["photo", pytest.param("odd_batch", marks=pytest.mark.long)])
def test_detr(name, target, precision):
    # In bfloat16 the box of a query that finds nothing can jump, unless more is widened.
    tolerance = BOUNDS[precision] if precision == "bfloat16" else None
    with warnings.catch_warnings(
        action="ignore" if tolerance else "error", category=PrecisionWarning
    ):
        model, (logits, boxes) = run("detr", target, precision, INPUTS[name](), tolerance=tolerance)
    assert relative_error(logits[..., ::4], REFERENCES[f"{name} logits"]) <= BOUNDS[precision]
    assert relative_error(boxes, REFERENCES[f"{name} boxes"]) <= BOUNDS[precision]
    if name == "photo":
        assert model.labels[staged.nn.softmax(logits[0])[:, :-1].max(0).argmax()] == "cat"


def under_jax(function, *args):
    with models_under_jax():
        return tuple(map(np.asarray, jax.jit(function)(*args)))


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        pytest.param("cpu", "float32", marks=pytest.mark.long),
        ("cpu", "float16"),
        pytest.param("vulkan", "float32", marks=pytest.mark.long),
        pytest.param("vulkan", "float16", marks=pytest.mark.long),
        pytest.param("opencl", "float16", marks=pytest.mark.long),
    ],
)
def test_ssd(target, precision):
    model = staged.models.load("ssd_mobilenet_v2")
    x = np.clip(INPUTS["odd_batch"]()[:2], -1, 1)

    def f(params, x):
        return ssd.candidates(params, x), model.apply(params, x)

    raw, found = staged.compile(f, target=target, precision=precision)(
        staged.freeze(model.params), x
    )
    for actual, expected in zip(raw, under_jax(ssd.candidates, model.params, x), strict=True):
        assert relative_error(actual, expected) <= BOUNDS[precision]
    assert relative_error(raw[1][0], raw[1][1]) > 0.05  # The image matters.
    assert_same(found, under_jax(ssd.suppress, *raw))
    assert found[3].min() > 0


@pytest.mark.long
def test_ssd_agrees_between_vulkan_and_opencl():
    model, x = staged.models.load("ssd_mobilenet_v2"), np.clip(INPUTS["odd_batch"]()[:2], -1, 1)

    def f(params, x):
        return ssd.candidates(params, x), model.apply(params, x)

    (raw, found), (other_raw, other) = (
        staged.compile(f, target=target, precision="float16")(staged.freeze(model.params), x)
        for target in ("vulkan", "opencl")
    )
    assert max(map(relative_error, raw, other_raw)) <= 1e-3
    assert (found[3] == other[3]).all() and found[3].min() > 0
    for image, count in enumerate(found[3]):
        ours, theirs = (
            np.column_stack([x[image, :count] for x in xs[:3]]) for xs in (found, other)
        )
        gaps = abs(ours[:, None] - theirs).max(-1)  # Of the box, the class and the score.
        assert max(gaps.min(0).max(), gaps.min(1).max()) <= 1e-3


@on_each_target
@pytest.mark.parametrize("power", [20, 1000])
def test_suppression_against_a_plain_loop(target, power):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 0.3, (200, 2))
    boxes = np.float32(np.hstack([corners, corners + random.uniform(0.3, 0.5, (200, 2))]))
    scores = np.float32(random.uniform(size=(200, 90)) ** power)

    def overlap(a, b):
        shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    kept = []
    for anchor, label in sorted(np.argwhere(scores >= 0.3).tolist(), key=lambda p: -scores[*p]):
        if all(overlap(boxes[anchor], boxes[a]) <= 0.6 for a, its in kept if its == label):
            kept.append((anchor, label))
    anchors, labels = np.array(kept[:100]).T
    *found, count = (
        x[0] for x in staged.compile(ssd.suppress, target=target)(boxes[None], scores[None])
    )
    assert count == len(anchors) and (count == 100) == (power == 20)
    for actual, expected in zip(
        found, (boxes[anchors], labels, scores[anchors, labels]), strict=True
    ):
        assert (actual[:count] == expected).all() and not actual[count:].any()


def test_ssd_is_labelled_as_seeded(tmp_path):
    assert staged.models.load("ssd_mobilenet_v2").weights.startswith("seeded")
    with pytest.raises(ArgumentError, match="only seeded"):
        staged.models.load("ssd_mobilenet_v2", tmp_path)
