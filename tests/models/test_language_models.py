"""BERT, MiniLM and GPT-2 against transformers, and the examples. This downloads 1.1 GB once."""

import runpy
from itertools import product

import numpy as np
import pytest

import staged
from tests.harness import ROOT, TARGETS, mostly_long, relative_error, shaders
from tests.models.bounds import BOUNDS
from tests.models.text_inputs import PROMPT, SAMPLED_LOGITS, padded_batch

REFERENCES = np.load(ROOT / "tests/data/text.npz")


def _setting(name, target, precision):
    """CI runs the small encoder everywhere, and GPT-2 on the CPU in float16."""
    is_small = name == "minilm" and target != "opencl"
    is_quick = is_small or (name, target, precision) == ("gpt2", "cpu", "float16")
    return pytest.param(name, target, precision, marks=[] if is_quick else pytest.mark.long)


@pytest.mark.parametrize(
    ("name", "target", "precision"),
    [
        _setting(*its)
        for its in product(("minilm", "bert", "gpt2"), ("cpu", "vulkan", "opencl"), BOUNDS)
    ],
)
def test_a_padded_batch(name, target, precision):
    model, inputs = staged.models.load(name), padded_batch()
    f = staged.compile(model.apply, target=target, precision=precision)
    outputs = f(staged.freeze(model.params), *inputs[: len(model.example_inputs())])
    sample = outputs[..., SAMPLED_LOGITS if name == "gpt2" else slice(0, None, 4)]
    assert relative_error(sample, REFERENCES[name]) <= BOUNDS[precision]


@pytest.mark.long
def test_minilm_on_hexagon():
    model, inputs = staged.models.load("minilm"), [x[:1, :6] for x in padded_batch()]
    f = staged.compile(model.apply, target="hexagon", precision="float16")
    expected = staged.compile(model.apply)(model.params, *inputs)
    assert relative_error(f(staged.freeze(model.params), *inputs), expected) <= 5e-3


@pytest.mark.long
def test_gpt2_keeps_to_the_least_that_vulkan_guarantees():
    """Its embedding is 154 MB, where a binding holds 128 MiB, and there is no int64."""
    model, ids = staged.models.load("gpt2"), np.int64(padded_batch()[0])
    f, params = staged.compile(model.apply, target=TARGETS["minimum"]), staged.freeze(model.params)
    assert relative_error(f(params, ids)[..., SAMPLED_LOGITS], REFERENCES["gpt2"]) <= 5e-5
    bindings = [shader.bindings for shader in shaders(f, params, ids)]
    assert max(map(len, bindings)) == 4
    assert max(len(binding.span) for its in bindings for binding in its) == 2**27


@pytest.mark.parametrize("target", mostly_long(["cpu", "vulkan", "opencl"], "cpu"))
def test_greedy_generation(target):
    decoder = staged.models.GreedyDecoder(staged.models.load("gpt2").params, 40, target=target)
    assert decoder.generate(PROMPT, 32) == REFERENCES["greedy"].tolist()


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("similarity", "Closest: A kitten"),
        pytest.param("generate", "The capital of France is the", marks=pytest.mark.long),
    ],
)
def test_an_example(name, printed, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


@pytest.mark.long
def test_the_loss_in_float16_follows_that_in_float32():
    found = runpy.run_path(str(ROOT / "examples/train.py"), run_name="__main__")
    np.testing.assert_allclose(found["narrow"], found["wide"], rtol=1e-2)
    assert found["narrow"][-1] < 1.5 and set(found["policy"].sites.values()) == {"scaled"}
