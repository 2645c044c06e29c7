"""Exports transformers' own models to ONNX: python export_onnx.py FOLDER NAME...

A name alone uses PyTorch's TorchScript exporter, with eager attention and opset 17. With "-dynamo"
after it, the default exporter is used, with scaled dot-product attention. Shapes stay symbolic
where the model allows it.
"""

import sys
from pathlib import Path

import torch
import transformers

TEXT = {"input_ids": torch.ones((2, 9), dtype=torch.int32)}
MASKED = {**TEXT, "attention_mask": torch.tril(TEXT["input_ids"], 5)}
IMAGE = {"pixel_values": torch.zeros((2, 3, 96, 128))}
SQUARE = {"pixel_values": torch.zeros((2, 3, 224, 224))}
AUDIO = {"input_values": torch.zeros((2, 8000))}
HIDDEN = ["last_hidden_state"]
#: The class, the repository or None for seeded weights, the inputs and the outputs.
MODELS = {
    "resnet50": ("ResNetForImageClassification", "microsoft/resnet-50", IMAGE, ["logits"]),
    "bert": ("AutoModel", "google-bert/bert-base-uncased", MASKED, HIDDEN),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", MASKED, HIDDEN),
    "gpt2": ("AutoModelForCausalLM", "openai-community/gpt2", TEXT, ["logits"]),
    "detr": ("DetrForObjectDetection", "facebook/detr-resnet-50", IMAGE, ["logits", "pred_boxes"]),
    "dinov2": ("AutoModel", "facebook/dinov2-small", SQUARE, HIDDEN),
    "smollm2": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", TEXT, ["logits"]),
    "wav2vec2": ("AutoModelForCTC", "facebook/wav2vec2-base-960h", AUDIO, ["logits"]),
    "convnext": ("ConvNextModel", None, IMAGE, HIDDEN),
    "segformer": ("SegformerForSemanticSegmentation", None, IMAGE, ["logits"]),
    "swin": ("SwinModel", None, SQUARE, HIDDEN),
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


def _network(kind, repository, attention):
    kind = getattr(transformers, kind)
    if repository is None:
        torch.manual_seed(0)
        return kind(kind.config_class())
    return kind.from_pretrained(repository, attn_implementation=attention, dtype=torch.float32)


def _symbolic_axes(inputs):
    if inputs is SQUARE:
        return {0: "batch"}
    return {0: "batch", 2: "height", 3: "width"} if inputs is IMAGE else {0: "batch", 1: "length"}


def export(name, folder):
    dynamo = name.endswith("-dynamo")
    kind, repository, inputs, outputs = MODELS[name.removesuffix("-dynamo")]
    model = _network(kind, repository, "sdpa" if dynamo and inputs is not IMAGE else "eager")
    model.config.use_cache = False
    axes = _symbolic_axes(inputs)
    options = {"dynamic_axes": dict.fromkeys(inputs, axes), "opset_version": 17}
    if dynamo:
        free = dict.fromkeys(axes, torch.export.Dim.AUTO)
        options = {"dynamic_shapes": ((free,) * len(inputs),), "verbose": False}
    partial = folder / f"{name}.partial"
    torch.onnx.export(
        Flat(model, list(inputs), outputs).eval(),
        tuple(inputs.values()),
        partial,
        input_names=list(inputs),
        output_names=outputs,
        dynamo=dynamo,
        **options,
    )
    partial.rename(folder / f"{name}.onnx")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        export(name, Path(sys.argv[1]))
