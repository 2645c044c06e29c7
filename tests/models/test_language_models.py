"""BERT, MiniLM and GPT-2 against transformers, and the examples. This downloads 1.1 GB once."""

import runpy

import numpy as np
import pytest

import staged
from tests.harness import ROOT, TARGETS, relative_error, shaders
from tests.text_inputs import PROMPT, SAMPLED_LOGITS, padded_batch

REFERENCES = np.load(ROOT / "tests/data/text.npz")


@pytest.mark.parametrize(("precision", "bound"), [("float32", 5e-5), ("float16", 5e-3)])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "cpu") for name in ("minilm", "bert", "gpt2")),
        ("minilm", "vulkan"),
        *(pytest.param(name, "vulkan", marks=pytest.mark.long) for name in ("bert", "gpt2")),
    ],
)
def test_a_padded_batch(name, precision, bound, target):
    model, inputs = staged.models.load(name), padded_batch()
    f = staged.compile(model.apply, target=target, precision=precision)
    outputs = f(staged.freeze(model.params), *inputs[: len(model.example_inputs())])
    sample = outputs[..., SAMPLED_LOGITS if name == "gpt2" else slice(0, None, 4)]
    assert relative_error(sample, REFERENCES[name]) <= bound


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


@pytest.mark.parametrize("target", ["cpu", pytest.param("vulkan", marks=pytest.mark.long)])
def test_greedy_generation_compiles_once(target):
    decoder = staged.models.GreedyDecoder(staged.models.load("gpt2").params, 40, target=target)
    assert decoder.generate(PROMPT, 32) == REFERENCES["greedy"].tolist()
    assert decoder._step.cache_info().misses == 1


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("similarity", "Closest: A kitten"),
        ("generate", "The capital of France is the"),
        ("train", "accuracy 100%"),
    ],
)
def test_an_example(name, printed, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
