"""Published files, unedited, against ONNX Runtime: voices, Whisper and an optimised encoder."""

import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.io
from huggingface_hub import hf_hub_download
from PIL import Image

import staged
from staged.cli.main import main
from tests.harness import ROOT, on
from tests.onnx.onnx_models import with_onnxruntime

pytestmark = pytest.mark.long
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"


def error(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def compiled(path, **options):
    model = staged.onnx.load(path)
    return staged.compile(model.apply, shapes=model.shapes, **options), staged.freeze(model.params)


def phonemes(count, noise=0):
    ids = np.random.default_rng(count).integers(3, 120, (1, count))
    return ids, np.array([count]), np.float32([noise, 1, noise])


@on("cpu", "vulkan")
def test_a_piper_voice(target):
    f, params = compiled(path := hf_hub_download(*PIPER), target=target)
    for inputs in map(phonemes, (20, 9, 41)):
        assert error(f(params, *inputs), with_onnxruntime(path, *inputs)) < 1e-4
    first, second = (f(params, *phonemes(20, 0.6)).ravel() for _ in range(2))
    assert (first[:1000] != second[:1000]).any() and f.cache_info().misses == 1


def test_a_piper_voice_from_the_command_line(tmp_path):
    path, inputs = hf_hub_download(*PIPER), phonemes(12)
    np.savez(tmp_path / "in.npz", input=inputs[0], input_lengths=inputs[1], scales=inputs[2])
    main(["run", path, "--input", str(tmp_path / "in.npz"), "--output", str(tmp_path / "out.npz")])
    assert error(np.load(tmp_path / "out.npz")["output"], with_onnxruntime(path, *inputs)) < 1e-4


def kokoro_inputs(count):
    ids = np.pad(np.random.default_rng(count).integers(43, 120, (1, count)), [(0, 0), (1, 1)])
    return ids, np.zeros((1, 256), "f"), np.float32([1])


def test_kokoro_speaks_as_long_as_in_onnx_runtime():
    f, params = compiled(path := hf_hub_download(*KOKORO))
    for inputs in map(kokoro_inputs, (9, 4)):
        found = f(params, *inputs)
        assert found.shape == with_onnxruntime(path, *inputs).shape and np.isfinite(found).all()
    assert f.cache_info().misses == 1


def test_kokoro_s_samples_given_one_spectrum(tmp_path):
    """It reads the phase of bins that hold only rounding noise, so no two runtimes agree."""
    model, inputs = onnx.load(hf_hub_download(*KOKORO)), kokoro_inputs(6)
    (transform,) = (node for node in model.graph.node if node.op_type == "STFT")
    model.graph.output.append(onnx.ValueInfoProto(name=transform.output[0]))
    onnx.save(model, path := tmp_path / "kokoro.onnx")
    samples, spectrum = with_onnxruntime(path, *inputs)
    port = onnx.helper.make_tensor_value_info(transform.output[0], 1, spectrum.shape)
    model.graph.input.append(port)
    transform.output[0] = model.graph.output[-1].name = "own"
    onnx.save(model, path)
    cut = staged.onnx.load(path)
    found, own = staged.compile(cut.apply)(staged.freeze(cut.params), *inputs, spectrum)
    # The source is the sine of a running sum that reaches 1e5, in float32.
    assert error(found, samples) < 5e-5 and error(own, spectrum) < 2e-2


@on("cpu", "vulkan")
def test_whisper_with_its_cache(target):
    paths = [
        hf_hub_download("Xenova/whisper-tiny", f"onnx/{name}.onnx")
        for name in ("encoder_model", "decoder_model_merged")
    ]
    (encode, encoder), (decode, decoder) = (compiled(path, target=target) for path in paths)
    sound = np.random.default_rng(0).standard_normal((1, 80, 3000), "f") / 2
    states = with_onnxruntime(paths[0], sound)[0]
    assert error(encode(encoder, sound)[0], states) < 5e-5
    ids, past = np.array([[50258, 50259, 50359, 50363]]), [np.zeros((1, 6, 0, 64), "f")] * 16
    for step in range(5):
        inputs = ids, states, *past, np.array([step > 0])
        logits, *present = decode(decoder, *inputs)
        assert error(logits, with_onnxruntime(paths[1], *inputs)[0]) < 5e-5
        # With a cache, the encoder's keys and values come back empty, and stay as they are.
        past = [new if new.size else old for new, old in zip(present[:16], past, strict=True)]
        ids = logits[:, -1:].argmax(-1)
    assert decode.cache_info().misses == 2


@on("cpu", "vulkan")
def test_minilm_as_onnx_runtime_saves_it(tmp_path, target):
    original = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(original, options)
    assert "com.microsoft" in {node.domain for node in onnx.load(path).graph.node}
    f, params = compiled(path, target=target)
    for length in 9, 40:
        ids = np.random.default_rng(0).integers(0, 30000, (2, length))
        inputs = ids, np.int64(np.arange(length) < [[length], [5]]), 0 * ids
        assert error(f(params, *inputs), with_onnxruntime(original, *inputs)) < 5e-5


def test_the_example_speaks(tmp_path):
    runpy.run_path(str(ROOT / "examples/speak.py"))["speak"](path := tmp_path / "fox.wav")
    rate, samples = scipy.io.wavfile.read(path)
    assert rate == 22050 and 2 < samples.size / rate < 5 and samples.std() > 500


def test_the_example_finds_the_cat(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/detect.py"))["draw"](path := tmp_path / "boxes.png")
    assert "cat " in capsys.readouterr().out
    assert (np.asarray(Image.open(path)) == (255, 0, 0)).all(-1).sum() > 1000
