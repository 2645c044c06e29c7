"""Whole models in int8 beside ONNX Runtime's and OpenVINO's int8, each made by its own tools."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import staged
from benchmarks.models import engines
from benchmarks.models.contenders import SHAPES, onnx_file, ours
from benchmarks.support.contest import Contender, contest
from benchmarks.support.tables import spelled
from staged.support import host

_MODELS = "resnet50", "bert", "minilm"
#: The peers' calibrated int8 is far from float32 on BERT's hidden states. Their error is shown.
_ANY_ERROR = 0.5
_SENTENCES = [
    "The compiler rounds each weight once, and keeps only the integers.",
    "A cat sleeps on the windowsill for most of the afternoon.",
    "How do I reset my password?",
    "Prices rose by 3.2% in the second quarter, less than most economists had expected.",
    "yes",
]


def _for_onnxruntime(name, source, path):
    """What its guide recommends: calibrated QDQ for convolutions, and dynamic for transformers."""
    from onnxruntime import quantization

    if name != "resnet50":
        quantization.quantize_dynamic(source, path, per_channel=True)
        return

    class Photos(quantization.CalibrationDataReader):
        feeds = iter([{"pixel_values": engines.model_inputs(name, SHAPES[name][2])[0]}])

        def get_next(self):
            return next(self.feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    quantization.quantize_static(path, path, Photos(), per_channel=True, activation_type=unsigned)


def _for_openvino(name, source, path):
    sys.modules["openvino_telemetry"] = None  # So that it cannot be imported, and sends nothing.
    import nncf
    import openvino

    kind = None if name == "resnet50" else nncf.ModelType.TRANSFORMER
    samples = nncf.Dataset([engines.model_inputs(name, SHAPES[name][0])])
    model = openvino.Core().read_model(source)
    openvino.save_model(nncf.quantize(model, samples, model_type=kind, subset_size=1), path, False)


def _made(options, name, make, suffix):
    if not (path := options.onnx / f"{name}-int8.{suffix}").exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(make, name, onnx_file(options, name), path).result()
    return path


def _with_staged(name, shape, path, features):
    model = staged.onnx.load(path) if path else staged.models.load(name)
    options = {
        "target": staged.Target.cpu(features=features),
        "precision": None if path else "int8",
    }
    return engines.compiling(model, engines.model_inputs(name, shape), **options)


def _with_openvino_on_avx2(*arguments):
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    return engines.with_openvino(*arguments)


def _contest(options, name, shape, features):
    """ONNX Runtime cannot be kept from the instructions that the processor has."""
    threads, file = options.threads, _made(options, name, _for_onnxruntime, "onnx")
    own = name, shape, _made(options, name, _for_openvino, "xml"), threads, "f32"
    builds = {
        "int8": (_with_staged, (name, shape, None, features)),
        "Their file": (_with_staged, (name, shape, file, features)),
        "OpenVINO": (_with_openvino_on_avx2 if features else engines.with_openvino, own),
    }
    if not features:
        builds["ONNX Runtime"] = engines.with_onnxruntime, (name, shape, file, threads)
    contenders = {key: Contender(*build, threads, _ANY_ERROR) for key, build in builds.items()}
    reference = ours(name, shape, "float32", threads, staged.Target.cpu(features=features))
    return contest({"float32": reference, **contenders}, options.rounds)


def _cosines():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    encoded = Tokenizer.from_file(path).encode_batch(_SENTENCES)
    ids, mask = (np.int32([getattr(x, key) for x in encoded]) for key in ("ids", "attention_mask"))
    model = staged.models.load("minilm")
    params = staged.freeze(model.params)

    def embedded(precision):
        hidden = staged.compile(model.apply, precision=precision)(params, ids, mask)
        pooled = (hidden * mask[..., None]).sum(1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    exact = embedded("float32")
    lowest = {key: f"{(embedded(key) * exact).sum(1).min():.4f}" for key in ("int8", "int4")}
    return [{"Lowest cosine with float32": "MiniLM's sentence embeddings", **lowest}]


def quantised(options):
    ratios, times, errors = [], [], []
    is_wide = "avx512bw" in host.processor()[2]
    for features in (None, "avx2")[: 1 + is_wide]:
        for name in (name for name in _MODELS if name in options.models):
            for shape in SHAPES[name][: 1 if features else options.shapes]:
                case = f"{name} {spelled(shape)}{', on AVX2' * bool(features)}"
                found = _contest(options, name, shape, features)
                ms = {engine: result.seconds * 1e3 for engine, result in found.items()}
                peer = found[min(list(found)[3:], key=ms.get)]
                over = {key: found[key].over(peer) for key in ("int8", "Their file")}
                ratios.append({"Our time over the faster peer's": case, **over})
                times.append({"Milliseconds": case, **ms})
                off = {engine: f"{result.error:.1e}" for engine, result in list(found.items())[1:]}
                errors.append({"Error against float32": case, **off})
                print(case, over, ms, file=sys.stderr, flush=True)
    return [ratios, times, errors, _cosines()]
