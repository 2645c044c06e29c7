"""Models from ONNX files: their time beside the bundled versions, and their error."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import staged
from benchmarks.models import engines
from benchmarks.models.contenders import SHAPES, onnx_file, ours
from benchmarks.support.contest import TOLERANCES, Contender, contest

_TIMED = "resnet50", "resnet50-dynamo", "bert", "bert-dynamo"
_CHECKED = (
    *_TIMED, "gpt2", "gpt2-dynamo", "detr", "convnext-dynamo", "dinov2", "segformer",
    "smollm2-dynamo", "swin", "wav2vec2",
)  # fmt: skip
_PUBLISHED = "Xenova/all-MiniLM-L6-v2"
_PRECISIONS = "float32", "float16"


def _inputs(model):
    first = model.input_names[0]
    if first == "pixel_values":
        return engines.model_inputs("", (1, 3, 224, 224))
    inputs = model.example_inputs({first: (2, 45) if first == "input_ids" else (1, 16000)})
    if "attention_mask" in model.input_names:
        inputs[1][1, 30:] = 0
    return inputs


def _errors(path, device):
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    model, row = staged.onnx.load(path), {}
    params, inputs = staged.freeze(model.params), _inputs(model)
    feed = dict(zip(model.input_names, inputs, strict=True))
    expected = onnxruntime.InferenceSession(path).run(None, feed)
    for name, target in ("CPU", "cpu"), ("Vulkan", staged.Target.vulkan(device)):
        for precision in _PRECISIONS:
            found = staged.compile(model.apply, target=target, precision=precision)(params, *inputs)
            pairs = zip(found if len(expected) > 1 else [found], expected, strict=True)
            error = max(np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in pairs)
            is_miss = not error <= TOLERANCES[precision]
            row[f"{name}, {precision}"] = f"{error:.1e}{' (a miss)' * is_miss}"
    return row


def _times(options, export):
    name, row = export.removesuffix("-dynamo"), {"Imported over bundled": export}
    shape, path = SHAPES[name][0], onnx_file(options, export)
    for precision in _PRECISIONS:
        arguments, tolerance = (name, shape, path, precision), TOLERANCES[precision]
        contenders = {
            "bundled": ours(name, shape, precision, options.threads),
            "imported": Contender(
                engines.with_staged_from_onnx, arguments, options.threads, tolerance
            ),
        }
        found = contest(contenders, 3 * options.rounds)
        row[precision] = found["imported"].over(found["bundled"])
    return row


def imported(options):
    from huggingface_hub import hf_hub_download

    times, errors = [_times(options, export) for export in _TIMED], []
    paths = {name: onnx_file(options, name) for name in _CHECKED}
    paths[_PUBLISHED] = hf_hub_download(_PUBLISHED, "onnx/model.onnx")
    device = staged.devices()[options.device].name
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, path in paths.items():
            row = pool.submit(_errors, path, options.device).result()
            errors.append({f"Error against ONNX Runtime, with {device}": name, **row})
            print(name, row, file=sys.stderr, flush=True)
    return [times, errors]
