"""Small ONNX models, written in ONNX's own text form."""

import numpy as np
import onnx
import onnxruntime

import staged


def proto(text, opset=18, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n{text}'
    )
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def saved(folder, text, opset=18, **weights):
    onnx.save(proto(text, opset, **weights), path := folder / "model.onnx")
    return path


def loaded(folder, text, opset=18, **weights):
    return staged.onnx.load(saved(folder, text, opset, **weights))


def with_onnxruntime(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    feed = {port.name: np.asarray(x) for port, x in zip(session.get_inputs(), inputs, strict=True)}
    results = session.run(None, feed)
    return results[0] if len(results) == 1 else tuple(results)


def classifier(folder):
    random = np.random.default_rng(0).standard_normal
    text = """
        classifier (float[batch, 16] x) => (float[batch, 4] scores) {
            ["/hidden/Gemm"] h = Gemm <transB = 1> (x, w1, b1)
            a = Relu(h)
            ["/head/MatMul"] logits = MatMul(a, w2)
            scores = Softmax(logits)
        }"""
    weights = {"w1": random((32, 16), "f"), "b1": random(32, "f"), "w2": random((32, 4), "f") / 9}
    return saved(folder, text, **weights)
