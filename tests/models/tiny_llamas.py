"""Small checkpoints of the Llama family, with seeded weights.

`python -m tests.models.tiny_llamas` records transformers' outputs for them, and needs torch.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save_file

from staged.models.checkpoints import seeded_tensors
from staged.models.config import Config
from staged.models.llama import Llama

RECORDED = Path(__file__).with_name("tiny_llamas.npz")
IDS = np.random.default_rng(0).integers(0, 20, (2, 11))
_SIZES = {
    "vocab_size": 20, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
}  # fmt: skip
_WINDOW = {"use_sliding_window": True, "sliding_window": 4}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
#: Each is a `model_type`, and perhaps a variant after a space.
CONFIGS = {
    "llama": {"tie_word_embeddings": True, "rope_theta": 100, "rope_scaling": None},
    "llama biased": {
        "attention_bias": True, "mlp_bias": True, "head_dim": 6, "num_key_value_heads": None,
        "hidden_act": "gelu", "rms_norm_eps": 0.01, "sliding_window": 2,
    },
    "llama linear": {"rope_scaling": {"type": "linear", "factor": 2.5}, "num_key_value_heads": 1},
    "llama 3": {
        "rope_theta": 50.0,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "llama yarn": {
        "rope_theta": 20.0,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 3.0, "beta_fast": 6, "beta_slow": 2, "truncate": False,
            "mscale": 2.0, "mscale_all_dim": 0.5,
        },
    },
    "mistral": {"sliding_window": 3, "head_dim": 4},
    "mistral unlimited": {"sliding_window": None, "head_dim": None},
    "qwen2": {**_WINDOW, "use_sliding_window": False, "max_window_layers": 0},
    "qwen2 sliding": {**_WINDOW, "max_window_layers": 1, "rope_scaling": _YARN},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3 sliding": {
        **_WINDOW, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 12,
        "attention_bias": True, "rope_scaling": {**_YARN, "attention_factor": 1.5},
    },
}  # fmt: skip


def config_of(case, **settings):
    return {"model_type": case.split()[0], **_SIZES, **CONFIGS[case], **settings}


def tensors_of(case, seed=0, **settings):
    """Its weights, by the names that transformers saves."""
    tensors, seeded = {}, seeded_tensors(seed)
    config = Config(Path(), config_of(case, **settings))
    network = Llama().configured(SimpleNamespace(config=config))
    network.read_params(lambda name, shape: tensors.setdefault(name, seeded(name, shape)))
    return {name if "lm_head" in name else f"model.{name}": x for name, x in tensors.items()}


def write(folder, case, tensors=None, **settings):
    save_file(tensors_of(case) if tensors is None else tensors, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config_of(case, **settings)))
    return folder


def record():
    import torch
    import transformers

    outputs = {}
    for case in CONFIGS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                write(folder, case), attn_implementation="eager", output_loading_info=True
            )
            assert not any(found.values()), found
            outputs[case] = model(torch.tensor(IDS), use_cache=False).logits.numpy()
    np.savez_compressed(RECORDED, **outputs)


if __name__ == "__main__":
    record()
