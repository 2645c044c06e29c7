"""Writes the files that are not published as such: python export_everyday.py FOLDER NAME..."""

import sys
from pathlib import Path

DETECTORS = {"ssdlite": "ssdlite320_mobilenet_v3_large", "faster_rcnn": "fasterrcnn_resnet50_fpn"}


def _detector(name, path):
    """With its post-processing, and seeded weights."""
    import torch
    from torchvision.models import detection

    torch.manual_seed(0)
    model = getattr(detection, DETECTORS[name])(weights=None, weights_backbone=None)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():  # Without real statistics, every box would have the same score.
        model.backbone.train()(torch.rand(2, 3, 320, 320) * 4 - 2)
    axes = {"image": {1: "height", 2: "width"}}
    options = {"input_names": ["image"], "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(model.eval(), ([torch.rand(3, 300, 400)],), path, dynamo=False, **options)


def _optimised_minilm(path):
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    original = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    optimize_model(original, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        partial = Path(sys.argv[1], f"{name}.partial")
        _detector(name, partial) if name in DETECTORS else _optimised_minilm(partial)
        partial.rename(partial.with_suffix(".onnx"))
