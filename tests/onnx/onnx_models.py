"""Small ONNX models, written in ONNX's own text form."""

import numpy as np
import onnx
import onnxruntime

import staged
from tests.harness import assert_same


def proto(text, opset=18, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>\n{text}'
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
    # A quantised LSTM's results depend on how its batch is shared among threads.
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)
    feed = {port.name: np.asarray(x) for port, x in zip(session.get_inputs(), inputs, strict=True)}
    results = session.run(None, feed)
    return results[0] if len(results) == 1 else tuple(results)


def one_node(folder, op, inputs, outputs=1, opset=18, given=1, **attributes):
    """A file and its first `given` inputs. The others are initializers, or None if left out."""
    names = ["" if x is None else f"in{at}" for at, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    passed = {name: x for name, x in arrays.items() if name in names[:given]}
    ports = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )
        for name, x in passed.items()
    ]
    positions = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"out{at}" if at in positions else "" for at in range(max(positions) + 1)]
    attributes = {name.removesuffix("_attribute"): x for name, x in attributes.items()}
    domain, _, op = op.rpartition(".")
    model = proto("m () => () {}", opset, **{n: x for n, x in arrays.items() if n not in passed})
    model.graph.input.extend(ports)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name)
    model.graph.node.append(onnx.helper.make_node(op, names, results, domain=domain, **attributes))
    onnx.save(model, path := folder / "node.onnx")
    return path, list(passed.values())


def matches(path, *calls, within=1e-5, terms=4, varying=False, **options):
    """Compiles a file, checks each call's inputs against ONNX Runtime, and returns the function."""
    model = staged.onnx.load(path)
    f = staged.compile(model.apply, shapes=model.shapes if varying else None, **options)
    params = staged.freeze(model.params)
    for inputs in calls:
        assert_same(f(params, *inputs), with_onnxruntime(path, *inputs), within, terms)
    return f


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
