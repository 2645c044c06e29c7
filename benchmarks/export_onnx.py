"""Exports transformers' own models to ONNX, for the peers: python export_onnx.py FOLDER NAME...

Shapes stay symbolic here. The peers are then given fixed ones, as staged is.
"""

import sys
from pathlib import Path

import torch
import transformers

TEXT = {"input_ids": torch.ones((2, 9), dtype=torch.int32)}
MASKED = {**TEXT, "attention_mask": torch.tril(TEXT["input_ids"], 5)}
IMAGE = {"pixel_values": torch.zeros((2, 3, 96, 128))}
#: The class, the repository, the inputs and the outputs.
MODELS = {
    "resnet50": ("ResNetForImageClassification", "microsoft/resnet-50", IMAGE, ["logits"]),
    "bert": ("AutoModel", "google-bert/bert-base-uncased", MASKED, ["last_hidden_state"]),
    "minilm": (
        "AutoModel",
        "sentence-transformers/all-MiniLM-L6-v2",
        MASKED,
        ["last_hidden_state"],
    ),
    "gpt2": ("AutoModelForCausalLM", "openai-community/gpt2", TEXT, ["logits"]),
    "detr": ("DetrForObjectDetection", "facebook/detr-resnet-50", IMAGE, ["logits", "pred_boxes"]),
}


class Flat(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors):
        given = dict(zip(self.inputs, tensors, strict=True))
        if "input_ids" in given:  # Without a mask, GPT-2 uses an op that cannot be exported.
            given.setdefault("attention_mask", torch.ones_like(given["input_ids"]))
        results = self.model(**given)
        return tuple(results[name] for name in self.outputs)


def export(name, folder):
    kind, repository, inputs, outputs = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager")
    model.config.use_cache = False
    axes = {0: "batch", 2: "height", 3: "width"} if inputs is IMAGE else {0: "batch", 1: "length"}
    partial = folder / f"{name}.partial"
    torch.onnx.export(
        Flat(model, list(inputs), outputs).eval(),
        tuple(inputs.values()),
        partial,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes=dict.fromkeys(inputs, axes),
        opset_version=17,
        dynamo=False,
    )
    partial.rename(folder / f"{name}.onnx")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        export(name, Path(sys.argv[1]))
