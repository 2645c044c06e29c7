"""The Llama family against transformers, and loading by a folder or a repository."""

import json

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import staged
from staged.cli.main import main
from staged.errors import ArgumentError, ModelError, ShapeError
from staged.models import load
from tests.harness import ROOT, assert_same, mostly_long, on, relative_error
from tests.models import tiny_checkpoints
from tests.models.bounds import BOUNDS
from tests.models.text_inputs import SAMPLED_LOGITS, SMOLLM2, smollm2_ids
from tests.models.tiny_llamas import CONFIGS, IDS, RECORDED, config_of, tensors_of, write

pytestmark = pytest.mark.filterwarnings("error:.*not used")
REFERENCES = np.load(RECORDED)
ONE = np.ones(1, np.float32)


def check(name, case):
    model = load(name)
    assert relative_error(model.apply(model.params, IDS), REFERENCES[case]) <= BOUNDS["float32"]
    return model


@pytest.mark.parametrize("case", CONFIGS)
def test_the_config_decides_the_architecture(tmp_path, case):
    check(write(tmp_path, case), case)


@on(long=["cpu", "vulkan", "hexagon"])
@pytest.mark.parametrize("case", CONFIGS)
def test_compiled(tmp_path, case, target):
    model = load(write(tmp_path, case))
    found = staged.compile(model.apply, target=target)(staged.freeze(model.params), IDS)
    assert relative_error(found, REFERENCES[case]) <= BOUNDS["float32"]


@pytest.mark.parametrize("case", mostly_long(CONFIGS, "qwen3 sliding"))
def test_one_compilation_serves_many_shapes(tmp_path, case):
    model = load(str(write(tmp_path, case)))
    f, params = staged.compile(model.apply, shapes=model.shapes), staged.freeze(model.params)
    for part in np.s_[:, :], np.s_[:1, :1], np.s_[:, :3], np.s_[:1, :7]:
        assert relative_error(f(params, IDS[part]), REFERENCES[case][part]) <= BOUNDS["float32"]
    assert f.cache_info().misses == 1


@pytest.mark.parametrize("case", ["llama", "llama 3", "qwen2 sliding"])
def test_the_newer_keys_for_rotary_settings(tmp_path, case):
    config = config_of(case)
    rotary = {"rope_theta": config.pop("rope_theta", 1e4), **(config.pop("rope_scaling") or {})}
    (write(tmp_path, case) / "config.json").write_text(
        json.dumps(config | {"rope_parameters": rotary})
    )
    check(tmp_path, case)


@pytest.mark.parametrize(
    ("case", "key", "value", "named"),
    [
        ("llama", "model_type", "gemma", ""),
        ("llama", "quantization_config", {"bits": 4}, ""),
        ("llama", "hidden_act", "other", ""),
        ("llama", "num_key_value_heads", 3, ""),
        ("llama", "head_dim", 7, ""),
        ("llama", "is_causal", False, ""),
        ("llama", "partial_rotary_factor", 0.5, ""),
        ("llama", "rope_interleaved", True, ""),
        ("llama", "rope_theta", 0, ""),
        ("llama", "rope_scaling", "linear", ""),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2}, "dynamic"),
        ("llama", "rope_scaling", {"rope_type": "longrope", "long_factor": [1]}, "longrope"),
        ("llama", "rope_scaling", {"rope_type": "linear"}, "factor"),
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 2}, "low_freq_factor"),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", "rope_scaling", {"mrope_section": [1, 1, 2]}, "mrope_section"),
        ("mistral", "sliding_window", 0, ""),
        ("qwen2 sliding", "max_window_layers", -1, ""),
        ("qwen3", "layer_types", ["sliding_attention"] * 2, ""),
        ("qwen3 sliding", "layer_types", ["full_attention"], ""),
        ("qwen3 sliding", "layer_types", ["full_attention", "linear_attention"], ""),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_a_setting_that_cannot_be_followed(tmp_path, case, key, value, named):
    with pytest.raises(ModelError, match=rf"config\.json.*{key}.*{named}"):
        load(write(tmp_path, case, **{key: value}))


def test_every_tensor_is_accounted_for(tmp_path):
    tensors = tensors_of("llama")
    words, attention = tensors["model.embed_tokens.weight"], "model.layers.1.self_attn"
    known = {f"{attention}.rotary_emb.inv_freq": ONE, "lm_head.weight": words}
    check(write(tmp_path, "llama", tensors | known), "llama")
    for extras, settings, message in [
        ({"lm_head.weight": words + 1}, {}, "lm_head.weight differs"),
        ({f"{attention}.q_proj.bias": ONE}, {}, "would ignore: .*q_proj.bias"),
        ({"model.embed_tokens.weight": np.int8(words)}, {}, "stored as I8"),
        ({}, {"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({}, {"num_hidden_layers": 10**9}, r"layers\.2\..* is missing"),
    ]:
        with pytest.raises(ModelError, match=message):
            load(write(tmp_path, "llama", tensors | extras, **settings))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_weights_are_float32_however_they_are_stored(tmp_path, dtype):
    tensors = {k: x.astype(dtype) for k, x in tensors_of("llama", vocab_size=2100).items()}
    words = load(write(tmp_path, "llama", tensors, vocab_size=2100)).params["words"]
    assert_same(np.asarray(words), tensors["model.embed_tokens.weight"].astype(np.float32))


def test_a_repository_with_shards(tmp_path, monkeypatch):
    (write(tmp_path, "qwen2") / "model.safetensors").unlink()
    items, files = sorted(tensors_of("qwen2").items()), {}
    for file, part in {"1.safetensors": items[:9], "2.safetensors": items[9:]}.items():
        save_file(dict(part), tmp_path / file)
        files |= dict.fromkeys(dict(part), file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (cache := tmp_path / "cache").mkdir()

    def download(repository, name):
        (cache / name).write_bytes((tmp_path / name).read_bytes())
        return str(cache / name)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    model = check("owner/tiny-0.1", "qwen2")
    assert (model.name, model.weights) == ("tiny-0.1", "owner/tiny-0.1")
    (tmp_path / "2.safetensors").unlink()
    with pytest.raises(ModelError, match=r"cannot download 2\.safetensors"):
        load("owner/tiny-0.1")


@pytest.mark.parametrize(
    ("case", "kind"),
    {
        "minilm": "bert",
        "gpt2": "gpt2",
        "t5_encoder": "t5",
        "resnet50": "resnet",
        "detr": "detr",
    }.items(),
)
def test_a_folder_of_a_bundled_network(tmp_path, case, kind):
    tiny_checkpoints.write(tmp_path, case, model_type=kind)
    assert_same(load(tmp_path).params, load(case, tmp_path).params)


def test_mistakes_in_a_call(tmp_path):
    with pytest.raises(ModelError, match=r"config\.json is missing"):
        load(tmp_path)
    with pytest.raises(ModelError, match="has no model_type"):
        load(tiny_checkpoints.write(tmp_path, "gpt2"))
    with pytest.raises(ModelError, match="is not a folder"):
        load(str(tmp_path / "config.json"))
    with pytest.raises(ArgumentError, match="a seed is for"):
        load(write(tmp_path, "llama"), seed=1)
    with pytest.raises(ArgumentError, match="one folder"):
        load(tmp_path, tmp_path)
    with pytest.raises(ShapeError, match=r"\[batch, length\]"):
        (model := load(tmp_path)).apply(model.params, IDS[0])


def test_the_command_line_takes_a_folder(tmp_path, capsys):
    assert not main(["run", str(write(tmp_path, "llama")), "--shape", "1,3", "--json"])
    assert json.loads(capsys.readouterr().out)["outputs"][0]["shape"] == [1, 3, 20]


@pytest.mark.long
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_smollm2(precision):
    model, expected = load(SMOLLM2), np.load(ROOT / "tests/data/smollm2.npz")["logits"]
    f = staged.compile(model.apply, precision=precision, shapes=model.shapes)
    found = f(staged.freeze(model.params), smollm2_ids())[:, ::8, SAMPLED_LOGITS]
    assert relative_error(found, expected) <= BOUNDS[precision]
