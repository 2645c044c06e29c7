"""Small checkpoints with unusual settings and seeded weights.

`python -m tests.models.tiny_checkpoints` records transformers' outputs for them, and needs torch.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save_file

from staged.models.bert import Bert
from staged.models.checkpoints import seeded_tensors
from staged.models.config import Config
from staged.models.detr import Detr
from staged.models.gpt2 import Gpt2
from staged.models.resnet import ResNet
from staged.models.t5 import T5Encoder

RECORDED = Path(__file__).with_name("tiny_checkpoints.npz")
_RANDOM = np.random.default_rng(0)
IDS, _MASK = _RANDOM.integers(0, 50, (2, 9)), np.int64(np.arange(9) < np.array([[9], [5]]))
_PIXELS = _RANDOM.standard_normal((1, 2, 37, 45), np.float32)
#: For each bundled name, its network, its class in transformers, and inputs.
FAMILIES = {
    "minilm": (Bert(), "BertModel", (IDS, _MASK)),
    "gpt2": (Gpt2(), "GPT2LMHeadModel", (IDS,)),
    "t5_encoder": (T5Encoder(), "T5EncoderModel", (IDS, _MASK)),
    "resnet50": (ResNet(), "ResNetForImageClassification", (_PIXELS,)),
    "detr": (Detr(), "DetrForObjectDetection", (_PIXELS,)),
}
_GPT2 = {"vocab_size": 50, "n_positions": 16, "n_embd": 12, "n_layer": 2, "n_head": 3}
_T5 = {"vocab_size": 50, "d_model": 12, "d_kv": 5, "d_ff": 20, "num_layers": 2, "num_heads": 3}
_RESNET = {"num_channels": 2, "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}
#: Each is a bundled name, and perhaps a variant after a space.
CONFIGS = {
    "minilm": {
        "vocab_size": 50, "type_vocab_size": 3, "max_position_embeddings": 16, "hidden_size": 12,
        "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20,
        "hidden_act": "relu", "layer_norm_eps": 0.01,
    },
    "gpt2": {**_GPT2, "scale_attn_weights": False},
    "gpt2 untied": {
        **_GPT2, "n_inner": 7, "activation_function": "silu", "layer_norm_epsilon": 0.01,
        "tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True,
        "num_attention_heads": 2,
    },
    "t5_encoder": {**_T5, "feed_forward_proj": "relu"},
    "t5_encoder gated": {
        **_T5, "feed_forward_proj": "gated-silu", "layer_norm_epsilon": 0.01,
        "relative_attention_num_buckets": 10, "relative_attention_max_distance": 7,
    },
    "resnet50": {
        **_RESNET, "hidden_act": "gelu", "id2label": {"0": "thé", "1": "café", "2": "eau"},
        "downsample_in_first_stage": True, "downsample_in_bottleneck": True,
    },
    "detr": {
        "use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None,
        "backbone_config": {**_RESNET, "model_type": "resnet", "out_indices": [2]},
        "dilation": None, "d_model": 24, "encoder_layers": 1, "decoder_layers": 2,
        "encoder_attention_heads": 2, "decoder_attention_heads": 3, "encoder_ffn_dim": 10,
        "decoder_ffn_dim": 14, "num_queries": 5, "activation_function": "gelu", "num_labels": 2,
    },
}  # fmt: skip
_HEADS = "lm_head", "classifier", "class_labels_classifier", "bbox_predictor"


def network_of(name, settings):
    checkpoint = SimpleNamespace(config=Config(Path(), settings), rows=lambda name: 0)
    return FAMILIES[name][0].configured(checkpoint)


def tensors_of(case):
    """Its weights, by their names in a model without a prefix."""
    tensors, seeded = {}, seeded_tensors(0)
    network = network_of(case.split()[0], CONFIGS[case])
    network.read_params(lambda name, shape: tensors.setdefault(name, seeded(name, shape)))
    return tensors


def with_usual_prefix(case, tensors):
    base = FAMILIES[case.split()[0]][0].LAYOUT.base
    return {name if name.startswith(_HEADS) else base + name: x for name, x in tensors.items()}


def write(folder, case, tensors=None, **settings):
    save_file(tensors_of(case) if tensors is None else tensors, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(CONFIGS[case] | settings))
    return folder


def record():
    import torch
    import transformers

    outputs = {}
    for case in CONFIGS:
        _, kind, inputs = FAMILIES[case.split()[0]]
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            write(folder, case, with_usual_prefix(case, tensors_of(case)))
            # Its other attentions ignore GPT-2's settings for the scale.
            model = getattr(transformers, kind).from_pretrained(folder, attn_implementation="eager")
            found = model(*map(torch.tensor, inputs))
            parts = found[: 2 if case == "detr" else 1]
            outputs[case] = torch.cat(parts, -1).numpy()
            if case.startswith("gpt2"):
                ids = model.generate(torch.tensor(IDS[:1, :3]), max_new_tokens=12)
                outputs[f"{case} greedy"] = ids[0, 3:].numpy()
    np.savez_compressed(RECORDED, **outputs)


if __name__ == "__main__":
    record()
