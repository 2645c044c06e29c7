"""A checkpoint is read as the model that it describes, or is refused by name."""

import json
import pickle

import ml_dtypes
import numpy as np
import optree
import pytest
from safetensors.numpy import save_file

import staged
from staged.errors import ArgumentError, ModelError
from staged.models import GreedyDecoder, load
from tests.harness import assert_same, mostly_long, on, relative_error
from tests.models.bounds import BOUNDS
from tests.models.tiny_checkpoints import (
    CONFIGS,
    FAMILIES,
    IDS,
    RECORDED,
    network_of,
    tensors_of,
    with_usual_prefix,
    write,
)

pytestmark = pytest.mark.filterwarnings("error:.*not used")
REFERENCES = np.load(RECORDED)
K = "encoder.layer.0.intermediate.dense.weight"
ONE = np.ones(1, np.float32)


def check(folder, case, run=lambda apply: apply):
    """Loads the folder, and compares its outputs with those that transformers gave."""
    model = load(name := case.split()[0], folder)
    found = run(model.apply)(model.params, *FAMILIES[name][2])
    found = np.concatenate(found, -1) if isinstance(found, tuple) else found
    assert relative_error(found, REFERENCES[case]) <= BOUNDS["float32"]
    return model


@pytest.mark.parametrize("case", CONFIGS)
def test_the_config_decides_the_architecture(tmp_path, case):
    check(write(tmp_path, case), case)


@pytest.mark.parametrize("case", mostly_long(CONFIGS, "minilm", "gpt2"))
def test_the_example_inputs_fit(tmp_path, case):
    model = pickle.loads(pickle.dumps(load(case.split()[0], write(tmp_path, case))))
    outputs = optree.tree_leaves(model.apply(model.params, *model.example_inputs()))
    assert all(np.isfinite(x).all() for x in outputs)


@on(long=["cpu", "vulkan", "hexagon"])
@pytest.mark.parametrize("case", CONFIGS)
def test_compiled(tmp_path, case, target):
    check(write(tmp_path, case), case, lambda apply: staged.compile(apply, target=target))


@pytest.mark.parametrize("case", [pytest.param("gpt2", marks=pytest.mark.long), "gpt2 untied"])
def test_the_decoder_follows_the_config(tmp_path, case):
    params = staged.freeze(optree.tree_map(np.copy, load("gpt2", write(tmp_path, case)).params))
    assert GreedyDecoder(params, 16).generate(IDS[0, :3], 12) == [*REFERENCES[f"{case} greedy"]]
    with pytest.raises(ArgumentError, match="from 1 to 16"):
        GreedyDecoder(params, 17)
    with pytest.raises(ArgumentError, match="outside 0 to 49"):
        GreedyDecoder(params, 16).generate([50], 1)
    with pytest.raises(ArgumentError, match="not the params"):
        GreedyDecoder({})


def test_what_transformers_leaves_out_of_a_config(tmp_path):
    for case, key in ("t5_encoder", "feed_forward_proj"), ("detr", "num_labels"):
        config = {name: value for name, value in CONFIGS[case].items() if name != key}
        (write(tmp_path, case) / "config.json").write_text(json.dumps(config))
        model = check(tmp_path, case)
    assert model.labels == ("class 0", "class 1")


def test_labels_may_name_only_some_classes_but_a_count_must_be_right(tmp_path):
    model = check(write(tmp_path, "resnet50", id2label={"0": "tea"}), "resnet50")
    assert model.labels == ("tea", "class 1", "class 2")
    with pytest.raises(ModelError, match=r"classifier\.1\.weight has the shape"):
        load("resnet50", write(tmp_path, "resnet50", num_labels=4))


@pytest.mark.parametrize("is_nested", [False, True])
def test_detr_s_backbone_by_its_name_in_timm(is_nested):
    def depths(**settings):
        nested = {"backbone_config": {"model_type": "timm_backbone", **settings}}
        flat = {"backbone": settings.pop("backbone"), "backbone_kwargs": settings}
        return network_of("detr", nested if is_nested else flat).resnet.depths

    assert depths(backbone="resnet101", out_indices=[1, 2, 3, 4]) == (3, 4, 23, 3)
    with pytest.raises(ModelError, match="output_stride is 16"):
        depths(backbone="resnet50", output_stride=16)
    with pytest.raises(ModelError, match='backbone is "resnet50d"'):
        depths(backbone="resnet50d")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    text = json.dumps(CONFIGS["resnet50"], ensure_ascii=False, indent=2)
    (write(tmp_path, "resnet50") / "config.json").write_text(text, encoding, newline="\r\n")
    assert check(tmp_path, "resnet50").labels == ("thé", "café", "eau")


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("minilm", "model_type", "roberta"),
        ("minilm", "position_embedding_type", "relative_key"),
        ("minilm", "is_decoder", True),
        ("minilm", "quantization_config", {"bits": 4}),
        ("minilm", "pruned_heads", {"0": [1]}),
        ("minilm", "hidden_act", "other"),
        ("minilm", "hidden_act", ["relu"]),
        ("minilm", "num_attention_heads", 5),
        *(("minilm", "num_hidden_layers", value) for value in ("2", 2.5, True, 0, None)),
        *(("minilm", "layer_norm_eps", value) for value in ("1e-5", -1, np.nan, 10**400)),
        *(("minilm", "id2label", value) for value in (["a"], {"a": 0}, {"9" * 12: "a"})),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "n_inner", "7"),
        ("gpt2", "tie_word_embeddings", "false"),
        ("t5_encoder", "feed_forward_proj", "gated"),
        ("t5_encoder", "relative_attention_max_distance", 8),
        ("resnet50", "layer_type", "basic"),
        ("resnet50", "depths", [1]),
        ("resnet50", "hidden_sizes", []),
        ("resnet50", "num_labels", "3"),
        ("detr", "dilation", True),
        ("detr", "position_embedding_type", "learned"),
        ("detr", "backbone_config", {"model_type": "swin"}),
        ("detr", "backbone_config", {"model_type": "resnet", "out_indices": [3]}),
        ("detr", "decoder_attention_heads", 5),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_a_setting_that_cannot_be_followed(tmp_path, case, key, value):
    with pytest.raises(ModelError, match=rf"config\.json.*{key}"):
        load(case, write(tmp_path, case, **{key: value}))


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not JSON"), ("[]", "not a JSON object"), ('{"a": {"b": 1, "b": 2}}', "'b' twice")],
)
def test_a_damaged_config(tmp_path, text, message):
    (write(tmp_path, "minilm") / "config.json").write_text(text)
    with pytest.raises(ModelError, match=rf"config\.json.*{message}"):
        load("minilm", tmp_path)


@pytest.mark.parametrize("case", ["minilm", "gpt2 untied", "t5_encoder", "resnet50", "detr"])
@pytest.mark.parametrize("prefix", ["", "model.", "_orig_mod.encoder.", "net/"])
def test_any_common_prefix(tmp_path, case, prefix):
    expected = load(name := case.split()[0], write(tmp_path, case)).params
    for tensors in tensors_of(case), with_usual_prefix(case, tensors_of(case)):
        write(tmp_path, case, {prefix + key: x for key, x in tensors.items()})
        assert_same(load(name, tmp_path).params, expected)


@pytest.mark.parametrize(
    ("case", "extras"),
    [
        ("minilm", ["pooler.dense.bias", "cls.predictions.bias", "embeddings.position_ids"]),
        ("gpt2", ["h.1.attn.bias", "h.1.attn.masked_bias", "score.weight"]),
        ("t5_encoder", ["decoder.final_layer_norm.weight", "lm_head.weight"]),
        ("resnet50", ["embedder.embedder.normalization.num_batches_tracked"]),
    ],
)
def test_known_heads_and_buffers_are_not_read(tmp_path, case, extras):
    unreadable = dict.fromkeys(extras, ONE.astype(ml_dtypes.float8_e4m3fn))
    check(write(tmp_path, case, tensors_of(case) | unreadable), case)


def test_an_unknown_head_is_named_in_a_warning(tmp_path):
    write(tmp_path, "minilm", tensors_of("minilm") | {"projector.weight": ONE})
    with pytest.warns(RuntimeWarning, match="not used: projector.weight") as caught:
        check(tmp_path, "minilm")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("case", "name", "copy"),
    [
        ("gpt2", "wte.weight", "lm_head.weight"),
        ("t5_encoder", "shared.weight", "encoder.embed_tokens.weight"),
    ],
)
def test_tied_weights(tmp_path, case, name, copy):
    tensors = tensors_of(case)
    check(write(tmp_path, case, tensors | {copy: tensors[name]}), case)
    with pytest.raises(ModelError, match=f"{copy} differs from {name}"):
        load(case, write(tmp_path, case, tensors | {copy: tensors[name] + 1}))
    tensors[copy] = tensors.pop(name)
    check(write(tmp_path, case, tensors), case)


@pytest.mark.parametrize(
    ("extras", "settings", "message"),
    [
        ({}, {"num_hidden_layers": 1}, r"would ignore: encoder\.layer\.1\..* and 12 more"),
        ({}, {"num_hidden_layers": 10**9}, r"encoder\.layer\.2\..* is missing"),
        ({}, {"intermediate_size": 21}, rf"{K} has the shape \(20, 12\)"),
        ({f"{K}_scale": ONE}, {}, f"would ignore: {K}_scale"),
        ({K.replace("weight", "lora_A.weight"): ONE}, {}, "would ignore: .*lora_A"),
        ({K: np.ones((20, 12), np.int8), f"{K}_scale": ONE}, {}, f"{K} is stored as I8"),
        ({K: np.ones((20, 12), ml_dtypes.float8_e4m3fn)}, {}, f"{K} is stored as F8_E4M3"),
        ({f"bert.{K}": ONE}, {}, f"twice: bert.{K} and {K}"),
        ({"embeddings.LayerNorm.gamma": ONE}, {}, "twice: embeddings.LayerNorm.gamma"),
        ({"teacher.embeddings.word_embeddings.weight": ONE}, {}, "more than one network"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, extras, settings, message):
    with pytest.raises(ModelError, match=message):
        load("minilm", write(tmp_path, "minilm", tensors_of("minilm") | extras, **settings))


@pytest.fixture
def index(tmp_path):
    """The index of two shards."""
    (write(tmp_path, "minilm") / "model.safetensors").unlink()
    items, files = sorted(tensors_of("minilm").items()), {}
    for file, part in {"1.safetensors": items[:20], "2.safetensors": items[20:]}.items():
        save_file(dict(part), tmp_path / file)
        files |= dict.fromkeys(dict(part), file)
    (path := tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": files})
    )
    return path


def test_shards(index):
    check(index.parent, "minilm")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({K: "3.safetensors"}, "3.safetensors: there is no such file"),
        ({K: "config.json"}, "cannot read .*config.json"),
        ({K: "../1.safetensors"}, "outside its folder"),
        ({K: "/1.safetensors"}, "outside its folder"),
        ({K: "1.safetensors", "a": "copy.safetensors"}, f"{K} is in both"),
        ({"lost": "1.safetensors"}, "lists lost, which 1.safetensors does not hold"),
        *((files, "needs a weight_map") for files in ({K: 1}, {}, [], None)),
    ],
)
def test_a_damaged_index(index, files, message):
    save_file({K: ONE}, index.with_name("copy.safetensors"))
    index.write_text(json.dumps({"weight_map": files}))
    with pytest.raises(ModelError, match=message):
        load("minilm", index.parent)
