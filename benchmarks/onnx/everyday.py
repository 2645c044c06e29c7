"""Voices, detectors, Whisper and an optimised file, on ten inputs each, beside ONNX Runtime."""

import itertools
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import staged
from benchmarks.models.contenders import onnx_file
from benchmarks.support.arrays import normal
from benchmarks.support.contest import Contender, contest

_EXPORTER = Path(__file__).with_name("export_everyday.py")
_PHOTO = Path(staged.__file__).with_name("cli") / "cat.jpg"
_LENGTHS = 40, 12, 90, 23, 150, 61, 33, 120, 75, 200
_SIDES = (
    (400, 300), (333, 250), (500, 375), (300, 410), (640, 480),
    (256, 256), (480, 320), (350, 600), (420, 400), (512, 288),
)  # fmt: skip


def _ids(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)


def _piper(at):
    return _ids(3, 120, 1, _LENGTHS[at]), np.array([_LENGTHS[at]]), np.float32([0, 1, 0])


def _kokoro(at):
    ids = np.pad(_ids(43, 120, 1, _LENGTHS[at] // 4), [(0, 0), (1, 1)])
    return ids, np.zeros((1, 256), "f"), np.float32([1])


def _photo(at):
    from PIL import Image

    pixels = np.asarray(Image.open(_PHOTO).convert("RGB").resize(_SIDES[at]), np.float32)
    return [np.ascontiguousarray(pixels.transpose(2, 0, 1) / 255)]


def _whisper_step(at):
    caches = [normal(1, 6, length, 64) for length in (_LENGTHS[at],) * 2 + (1500,) * 2] * 4
    return _ids(0, 50000, 1, 1), normal(1, 1500, 384), *caches, np.array([True])


def _sentences(at):
    ids = _ids(0, 30000, 1 + at % 3, _LENGTHS[at])
    return ids, np.ones_like(ids), 0 * ids


_WHISPER = "Xenova/whisper-tiny"
#: Where each file is from, its inputs, and the part of its outputs that is compared. Boxes whose
#: scores tie within rounding change places, and Kokoro reads the phase of rounding noise.
MODELS = {
    "Piper": (
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        _piper,
        lambda y: y,
    ),
    "Kokoro": (
        ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        _kokoro,
        lambda y: np.float32(np.isfinite(y[0]).sum()),
    ),
    "Whisper-tiny's encoder": (
        (_WHISPER, "onnx/encoder_model.onnx"),
        lambda at: [normal(1 + at % 2, 80, 3000) / 2],
        lambda y: y[0],
    ),
    "Whisper-tiny's step": (
        (_WHISPER, "onnx/decoder_model_merged.onnx"),
        _whisper_step,
        lambda y: y[0],
    ),
    "SSDLite": ("ssdlite", _photo, lambda y: y[1]),
    "Faster R-CNN": ("faster_rcnn", _photo, lambda y: y[2]),
    "MiniLM, optimised": ("minilm-optimised", _sentences, lambda y: y),
}
#: How many calls make a round, where one is so short that waking the threads would dominate it.
_CALLS = {"Whisper-tiny's step": 30, "MiniLM, optimised": 10}


def _engine(name, path, threads, target="cpu"):
    """Loads the file, and returns a function from its inputs to a list of its outputs."""
    if name == "staged":
        model = staged.onnx.load(path)
        f = staged.compile(model.apply, shapes=model.shapes, target=target)
        params, has_one = staged.freeze(model.params), len(model.output_names) == 1
        return lambda inputs: [f(params, *inputs)] if has_one else f(params, *inputs)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def in_turn(engine, name, path, threads):
    """Its first run takes all ten inputs, and each later one the next of them."""
    _, make, compared = MODELS[name]
    inputs = list(map(make, range(len(_LENGTHS))))

    def start():
        run = _engine(engine, path, threads)
        first = ([compared(run(its)) for its in inputs] for _ in range(1))
        rounds = (
            all(run(its) for _ in range(_CALLS.get(name, 1))) for its in itertools.cycle(inputs)
        )
        return itertools.chain(first, rounds).__next__

    return start


def _same_detections(path, threads, target):
    """The share of ONNX Runtime's boxes that we have too, with their label, within 0.05 pixels."""
    engines, found = [_engine(x, path, threads, target) for x in ("staged", "onnxruntime")], []
    for inputs in map(_photo, range(3)):
        ours, theirs = (
            np.column_stack([y[0], *(x for x in y if x.dtype.kind == "i")])
            for y in (run(inputs) for run in engines)
        )
        found += list((abs(theirs[:, None] - ours).max(-1) < 0.05).any(1))
    return f"{sum(found)} of {len(found)}"


def everyday(options):
    from huggingface_hub import hf_hub_download

    times, paths, count = [], {}, len(_LENGTHS)
    for name, (source, *_) in MODELS.items():
        is_made = isinstance(source, str)
        paths[name] = onnx_file(options, source, _EXPORTER) if is_made else hf_hub_download(*source)
        arguments = name, paths[name], options.threads
        contenders = {
            engine: Contender(in_turn, (engine, *arguments), options.threads, 1e-4, in_step=True)
            for engine in ("onnxruntime", "staged")
        }
        theirs, ours = contest(contenders, count * (options.rounds // 2)).values()
        medians = [
            [statistics.median(x.rounds[at::count]) for at in range(count)] for x in (ours, theirs)
        ]
        times.append(
            {
                "Ten inputs": name,
                "staged, ms": sum(medians[0]) * 1e3 / _CALLS.get(name, 1),
                "ONNX Runtime, ms": sum(medians[1]) * 1e3 / _CALLS.get(name, 1),
                "Ratio": sum(medians[0]) / sum(medians[1]),
                "Worst input": max(a / b for a, b in zip(*medians, strict=True)),
                "Error": ours.error,
                "Load and first ten, s": ours.cold_start,
            }
        )
        print(times[-1], file=sys.stderr, flush=True)
    device = staged.devices()[options.device]
    checks = [(name, "cpu", "the CPU") for name in ("SSDLite", "Faster R-CNN")]
    checks.append(("SSDLite", device.target, device.name))
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        boxes = [
            {
                "Boxes on three photos": f"{name} on {where}",
                "As in ONNX Runtime": pool.submit(
                    _same_detections, paths[name], options.threads, target
                ).result(),
            }
            for name, target, where in checks
        ]
    return [times, boxes]
