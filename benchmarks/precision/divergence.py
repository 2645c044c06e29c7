"""How far quantised weights move a language model's predictions, beside llama.cpp's formats."""

import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import staged
from benchmarks.models import under_llama_cpp
from staged.errors import PrecisionWarning

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: F16 shows how much of llama.cpp's divergence is not due to quantising.
FORMATS = "F16", "Q8_0", "Q4_0", "Q4_K_M"
PRECISIONS = "int8", "int4"
#: Where calibration starts, and the relative L2 error that it allows in the logits.
CALIBRATED, TOLERANCE = "int4", 0.1
#: Sections of Python's language reference. No text is in both sets.
_MEASURED = "execmodel", "objects", "import", "comparisons"
_CALIBRATION = "calls", "try"
_LENGTH = 512
_ROWS_AT_ONCE = 64


def _ids(names):
    """The first tokens of each section, with its lines joined into paragraphs."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    texts = ("\n\n".join(" ".join(x.split()) for x in topics[n].split("\n\n")) for n in names)
    return np.int32([tokenizer.encode(text).ids[:_LENGTH] for text in texts])


def _log_softmax(logits):
    shifted = np.float64(logits) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _compared(logits, reference):
    divergences, agreements = [], []
    for found, expected in zip(logits, np.load(reference, mmap_mode="r"), strict=True):
        for start in range(0, _LENGTH, _ROWS_AT_ONCE):
            p, q = (_log_softmax(x[start : start + _ROWS_AT_ONCE]) for x in (expected, found))
            divergences += list((np.exp(p) * (p - q)).sum(-1))
            agreements += list(p.argmax(-1) == q.argmax(-1))
    return {
        "Mean KL divergence, millinats": 1000 * float(np.mean(divergences)),
        "Same likeliest token, %": 100 * float(np.mean(agreements)),
    }


def _staged(precision, threads, tolerance=None):
    model, target = staged.models.load(REPOSITORY), staged.Target.cpu(threads=threads)
    params = staged.freeze(model.params)
    if tolerance is not None:
        samples = [(params, ids[None]) for ids in _ids(_CALIBRATION)]
        precision = staged.calibrate(model.apply, samples, precision=precision, tolerance=tolerance)
    return staged.compile(model.apply, target=target, precision=precision), params


def _write_reference(reference, rows, threads):
    f, params = _staged("float32", threads)
    np.save(reference, [f(params, ids[None])[0] for ids in rows])


def _with_staged(reference, rows, threads, precision, tolerance=None):
    f, params = _staged(precision, threads, tolerance)
    with warnings.catch_warnings(action="ignore", category=PrecisionWarning):
        found = _compared((f(params, ids[None])[0] for ids in rows), reference)
    weights = set(f.lower(params, rows[:1])._forms.lowering.prepare.outputs)
    return {"Weights, MB": sum(var.type.nbytes for var in weights) / 1e6, **found}


def _with_llama_cpp(reference, rows, threads, folder, kind):
    path = under_llama_cpp.gguf_file(folder, REPOSITORY, kind)
    found = _compared(under_llama_cpp.logits(path, rows, threads), reference)
    return {"Weights, MB": under_llama_cpp.tensor_bytes(path) / 1e6, **found}


def divergence(options):
    engines = {
        **{f"llama.cpp {kind}": (_with_llama_cpp, options.onnx, kind) for kind in FORMATS},
        **{f"staged {precision}": (_with_staged, precision) for precision in PRECISIONS},
        f"staged {CALIBRATED}, calibrated to {TOLERANCE:g}": (_with_staged, CALIBRATED, TOLERANCE),
    }
    title, context = REPOSITORY.rpartition("/")[2], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes,
    ):
        shared = Path(folder, "float32.npy"), _ids(_MEASURED), options.threads
        processes.submit(_write_reference, *shared).result()
        return [
            [
                {title: name, **processes.submit(measure, *shared, *own).result()}
                for name, (measure, *own) in engines.items()
            ]
        ]
