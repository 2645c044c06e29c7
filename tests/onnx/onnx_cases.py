"""Runs the node cases that the onnx package generates.

`python -m tests.onnx_cases` runs all of them, and prints the coverage table of docs/onnx.md.
"""

import functools
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import staged
from staged.errors import TargetError, UnsupportedError
from staged.onnx._graph import DTYPES


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def is_plain(case):
    ports = *case.model.graph.input, *case.model.graph.output
    return all(port.type.tensor_type.elem_type in DTYPES for port in ports)


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def run_case(case, target, folder):
    """None if it passes, or else why it was refused. A wrong answer raises."""
    onnx.save(case.model, path := Path(folder, f"{case.name}.onnx"))
    try:
        model = staged.onnx.load(path)
        f = staged.compile(model.apply, target=target)
        for inputs, outputs in case.data_sets:
            found = f(model.params, *map(_array, inputs))
            found = found if isinstance(found, tuple) else [found]
            for got, wanted in zip(found, map(_array, outputs), strict=True):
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
    if got.dtype.kind not in "fV":
        np.testing.assert_array_equal(got, wanted)
        return
    rtol = max(case.rtol, 2**-6) if got.dtype.kind == "V" else case.rtol
    np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)


def main(target="cpu", pattern=""):
    counts, causes = Counter(), Counter()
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
            if refusal and is_plain(case):
                causes[refusal.partition(": at ")[0]] += 1
    for (outcome, plain), count in sorted(counts.items()):
        print(f"{outcome}, {'plain tensors' if plain else 'other types'}: {count}")
    print(*(f"{count} {cause}" for cause, count in causes.most_common()), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
