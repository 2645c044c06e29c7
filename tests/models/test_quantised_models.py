"""Trained models in int8 and int4, against float32."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import staged
from tests.harness import ROOT, lowering_of, on, relative_error
from tests.models.resnet_inputs import INPUTS
from tests.models.text_inputs import SMOLLM2
from tests.onnx.onnx_models import with_onnxruntime

SENTENCES = ["A cat sleeps on the windowsill for most of the afternoon.", "How do I sign in?"]
PROSE = (
    "The river had risen in the night, and by morning the lower road was under water. Those who "
    "lived along it carried what they could to the school on the hill, where the teacher had lit "
    "the stove. Nobody was hurt, but the bridge would have to be built again, and the council "
    "had no money for that. So for two years the children crossed by boat."
)


def encoded(repository, texts):
    found = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).encode_batch(texts)
    return [np.int64([getattr(x, key) for x in found]) for key in ("ids", "attention_mask")]


def lowest_cosine(hidden, expected, mask):
    a, b = ((x * mask[..., None]).sum(1) for x in (hidden, expected))
    return ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()


@on("cpu", long=["avx2", "vulkan", "hexagon"])
def test_resnet_classifies_the_photo_in_int8(target):
    model, x = staged.models.load("resnet50"), INPUTS["photo"]()
    f = staged.compile(model.apply, target=target, precision="int8")
    logits = f(staged.freeze(model.params), x)
    assert relative_error(logits, np.load(ROOT / "tests/data/resnet50.npz")["photo"]) <= 3e-2
    assert model.labels[logits.argmax()] == "Egyptian cat"


@on("cpu", long=["vulkan"])
def test_minilm_s_embeddings_in_int8(target):
    model = staged.models.load("minilm")
    ids, mask = encoded("sentence-transformers/all-MiniLM-L6-v2", SENTENCES)
    f = staged.compile(model.apply, target=target, precision="int8", shapes=model.shapes)
    found = f(staged.freeze(model.params), ids, mask)
    assert lowest_cosine(found, model.apply(model.params, ids, mask), mask) >= 0.995


@pytest.mark.long
def test_a_published_int8_file():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    model = staged.onnx.load(path)
    ids, mask = encoded("sentence-transformers/all-MiniLM-L6-v2", SENTENCES)
    args = staged.freeze(model.params), ids, mask, 0 * ids
    lowered = staged.compile(model.apply, shapes=model.shapes).lower(*args)
    assert lowest_cosine(lowered.compile()(*args), with_onnxruntime(path, *args[1:]), mask) >= 0.99
    assert sum(type.nbytes for type in lowering_of(lowered).program.weights) < 24e6


@pytest.mark.long
@pytest.mark.parametrize(
    ("precision", "divergence", "megabytes"), [("int8", 0.0042, 143), ("int4", 0.227, 89.9)]
)
def test_smollm2_is_within_llama_cpp_s_divergence_and_size(precision, divergence, megabytes):
    model, (ids, _) = staged.models.load(SMOLLM2), encoded(SMOLLM2, [PROSE])
    params = staged.freeze(model.params)
    lowered = staged.compile(model.apply, precision=precision).lower(params, ids)
    logits = model.apply(params, ids), lowered.compile()(params, ids)
    p, q = (staged.nn.log_softmax(np.float64(x)) for x in logits)
    assert (np.exp(p) * (p - q)).sum(-1).mean() <= divergence
    assert sum(type.nbytes for type in lowering_of(lowered).program.weights) <= megabytes * 1e6
