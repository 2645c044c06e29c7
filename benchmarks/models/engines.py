"""Each engine's way to run a model. Every function here is a `Contender.build`."""

import sys

import numpy as np

import staged
from staged.cli.images import BUNDLED_PHOTO, read_image


def model_inputs(name, shape):
    random = np.random.default_rng(0)
    if len(shape) == 4:  # A photo, since noise is not what a trained network is accurate on.
        photo = read_image(BUNDLED_PHOTO)[0]
        rows, columns = (np.arange(size) * 224 // size for size in shape[2:])
        scaled = photo[:, rows][:, :, columns]
        return (np.stack([np.roll(scaled, 9 * at, -1) for at in range(shape[0])]),)
    ids = random.integers(1000, 9000, shape, np.int32)
    return (ids,) if name == "gpt2" else (ids, np.ones_like(ids))


def with_staged(name, shape, precision, target="cpu", on_overflow="raise"):
    options = {"target": target, "precision": precision, "on_overflow": on_overflow}
    return compiling(staged.models.load(name), model_inputs(name, shape), **options)


def with_staged_from_onnx(name, shape, path, precision):
    return compiling(staged.onnx.load(path), model_inputs(name, shape), precision=precision)


def compiling(model, inputs, **options):
    def start():
        params, f = staged.freeze(model.params), staged.compile(model.apply, **options)
        return lambda: f(params, *inputs)

    return start


def with_jax(name, shape):
    import jax

    from benchmarks.models.under_jax import models_under_jax

    model, inputs = staged.models.load(name), model_inputs(name, shape)

    def start():
        params = jax.device_put(model.params)
        with models_under_jax():
            f = jax.jit(model.apply).lower(params, *inputs).compile()
        return lambda: jax.tree.map(np.asarray, f(params, *inputs))

    return start


def with_onnxruntime(name, shape, path, threads):
    import onnxruntime

    inputs, options = model_inputs(name, shape), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    axes = ("batch", "", "height", "width") if len(shape) == 4 else ("batch", "length")
    for axis, size in zip(axes, shape, strict=True):
        if axis:
            options.add_free_dimension_override_by_name(axis, size)

    def start():
        session = onnxruntime.InferenceSession(path, options)
        feed = {its.name: x for its, x in zip(session.get_inputs(), inputs, strict=True)}
        return lambda: session.run(None, feed)

    return start


def with_openvino(name, shape, path, threads, precision):
    sys.modules["openvino_telemetry"] = None  # So that it cannot be imported, and sends nothing.
    import openvino

    inputs, core = model_inputs(name, shape), openvino.Core()

    def start():
        model = core.read_model(path)
        model.reshape({its.any_name: list(shape) for its in model.inputs})
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return start


def decoding(precision, tokens):
    params = staged.models.load("gpt2").params

    def start():
        decoder = staged.models.GreedyDecoder(params, 2 * tokens, precision=precision)
        return lambda: np.array(decoder.generate([464], tokens))

    return start
