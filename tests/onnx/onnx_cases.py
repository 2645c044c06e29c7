"""Runs the node cases that the onnx package generates.

`python -m tests.onnx.onnx_cases` runs all of them, prints the coverage table of docs/onnx.md, and
adds those that newly pass to passing_cases.txt.
"""

import copy
import functools
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import staged
from staged.errors import TargetError, UnsupportedError
from staged.onnx._graph import DTYPES

PASSING = Path(__file__).with_name("passing_cases.txt")


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def is_plain(case):
    ports = *case.model.graph.input, *case.model.graph.output
    return all(port.type.tensor_type.elem_type in DTYPES for port in ports)


def is_random(case):
    """Its expected values came from NumPy's generator, so only their type can be compared."""
    return any(re.match("Bernoulli|Random", node.op_type) for node in case.model.graph.node)


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _expected(case, inputs, outputs):
    """The inverse DFT's is recomputed in float64: it has 2e-7 for 0, at a tolerance of 1e-7."""
    if not case.name.startswith("test_dft_inverse"):
        return map(_array, outputs)
    wide = [x.astype(float) if x.dtype.kind == "f" else x for x in map(_array, inputs)]
    feed = {port.name: x for port, x in zip(case.model.graph.input, wide, strict=True)}
    return map(np.float32, ReferenceEvaluator(case.model).run(None, feed))


def _with_varying_inputs(model):
    model = copy.deepcopy(model)
    for port in model.graph.input:
        for size in port.type.tensor_type.shape.dim:
            if size.dim_value > 1:
                size.dim_param = f"n{size.dim_value}"
    return model


def _bounded(shapes):
    """Each size may double. Its name holds its value."""
    return [x and re.sub(r"n(\d+)\w*", lambda n: f"{n[0]}<={2 * int(n[1])}", x) for x in shapes]


def run_case(case, target, folder, varying=False):
    """None if it passes, or else why it was refused. A wrong answer raises."""
    proto = _with_varying_inputs(case.model) if varying else case.model
    onnx.save(proto, path := Path(folder, f"{case.name}.onnx"))
    try:
        model = staged.onnx.load(path)
        f = staged.compile(
            model.apply, target=target, shapes=_bounded(model.shapes) if varying else None
        )
        for inputs, outputs in case.data_sets:
            found = f(model.params, *map(_array, inputs))
            found = found if isinstance(found, tuple) else [found]
            for got, wanted in zip(found, _expected(case, inputs, outputs), strict=True):
                _compare(got, wanted, case)
    except (UnsupportedError, TargetError) as error:
        return error.args[0].partition("cannot be compiled. ")[2] or error.args[0]
    except Exception as error:
        error.add_note(case.name)
        raise
    return None


def _compare(got, wanted, case):
    """By the rule of onnx's own runner, which allows bfloat16 two units in the last place."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if is_random(case):
        raise UnsupportedError("runs, and its random numbers cannot be compared")
    if got.dtype.kind not in "fV":
        np.testing.assert_array_equal(got, wanted)
        return
    rtol = max(case.rtol, 2**-6) if got.dtype.kind == "V" else case.rtol
    np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)


def main(target="cpu", pattern=""):
    counts, causes, passed = Counter(), Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, case in cases().items():
            if not re.search(pattern, name):
                continue
            try:
                refusal = run_case(case, target, folder)
            except Exception as error:
                print(f"WRONG {name}: {type(error).__name__} {' '.join(str(error).split())[:330]}")
                counts["wrong", is_plain(case)] += 1
                continue
            counts["refused" if refusal else "passed", is_plain(case)] += 1
            passed += [] if refusal else [name]
            if refusal and is_plain(case):
                causes[refusal.partition(": at ")[0]] += 1
    if not pattern:  # Cases are only ever added, so that one which stops passing fails a test.
        PASSING.write_text("\n".join(sorted({*PASSING.read_text().split(), *passed})) + "\n")
    for (outcome, plain), count in sorted(counts.items()):
        print(f"{outcome}, {'plain tensors' if plain else 'other types'}: {count}")
    print(*(f"{count} {cause}" for cause, count in causes.most_common()), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
