"""Sizes that vary: a stream of requests, programs beside their fixed twins, a growing cache."""

import itertools
import subprocess
import sys

import numpy as np

import staged
from benchmarks.models import engines
from benchmarks.support.contest import Contender, contest
from benchmarks.support.tables import spelled
from staged.jit.function import arguments_for, specialize

_MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
_DECODERS = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_REQUESTS, _IN_A_ROUND = 200, 5
_PROMPT, _NEW_TOKENS = 24, 128
_TEXT, _IMAGE = "batch<=8, length<=512", "_, _, height<=800, width<=1333"
#: A model, a target, its `shapes`, and its inputs at the bound and at a tenth of that.
_TWINS = [
    ("bert", "cpu", (None, _TEXT, _TEXT), [(8, 512), (8, 51), (1, 51)]),
    ("detr", "cpu", (None, _IMAGE), [(1, 3, 800, 1333), (1, 3, 253, 422), (1, 3, 80, 133)]),
    ("minilm", "vulkan", (None, *["batch<=2, length<=512"] * 2), [(2, 512), (2, 51)]),
]


def _session(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options)


def _compilations(f):
    return f.cache_info().misses


# A stream of requests


def _requests(count):
    """Each is the ids, the mask and the segments, of which a model takes the first `count`."""
    random = np.random.default_rng(0)
    shapes = zip(random.integers(1, 17, _REQUESTS), random.integers(3, 257, _REQUESTS), strict=True)
    every = (random.integers(1000, 9000, shape) for shape in shapes)
    return [(ids, np.ones_like(ids), np.zeros_like(ids))[:count] for ids in every]


def _in_rounds(serve, requests):
    """Each call serves the next few requests."""
    stream = itertools.cycle(requests)
    return lambda: [serve(*request)[:, -1] for request in itertools.islice(stream, _IN_A_ROUND)]


def _compiled_for_the_stream(path, is_auto):
    model = staged.onnx.load(path) if path else staged.models.load("minilm")
    count = len(model.input_names)
    shapes = "auto" if is_auto else (None, *["batch<=16, length<=256"] * count)
    f, params = staged.compile(model.apply, shapes=shapes), staged.freeze(model.params)
    for request in (requests := _requests(count)):
        specialize(f, arguments_for(f, (params, *request), {}))
    return f, params, requests


def _stream_with_staged(path, is_auto):
    def start():
        f, params, requests = _compiled_for_the_stream(path, is_auto)
        return _in_rounds(lambda *request: f(params, *request), requests)

    return start


def _stream_with_onnxruntime(path, threads):
    def start():
        session = _session(path, threads)
        names = [its.name for its in session.get_inputs()]

        def serve(*request):
            return session.run(None, dict(zip(names, request, strict=True)))[0]

        return _in_rounds(serve, _requests(len(names)))

    return start


def _stream(options, path):
    ways = {
        f"{origin}, {'auto' if is_auto else 'explicit'}": (file, is_auto)
        for origin, file in (("Bundled", None), ("From ONNX", path))
        for is_auto in (False, True)
    }
    builds = {"ONNX Runtime": (_stream_with_onnxruntime, (path, options.threads))}
    builds.update({name: (_stream_with_staged, way) for name, way in ways.items()})
    found = contest(
        {name: Contender(*build, options.threads, in_step=True) for name, build in builds.items()},
        _REQUESTS // _IN_A_ROUND,
    )
    return [
        {
            f"{_REQUESTS} MiniLM requests": name,
            **(
                {"Compilations": str(_compilations(_compiled_for_the_stream(*ways[name])[0]))}
                if name in ways
                else {}
            ),
            "Start, s": result.cold_start,
            "Stream, s": sum(result.rounds),
            "Over ONNX Runtime": sum(result.rounds) / sum(found["ONNX Runtime"].rounds),
            "Peak MB": result.peak_megabytes,
        }
        for name, result in found.items()
    ]


# A varying program and its twin


def _twin(name, shape, target, shapes):
    return engines.compiling(
        staged.models.load(name), engines.model_inputs(name, shape), target=target, shapes=shapes
    )


def _twins(options):
    rows = []
    for name, target, shapes, sizes in _TWINS:
        for shape in sizes:
            found = contest(
                {
                    kind: Contender(_twin, (name, shape, target, its), options.threads)
                    for kind, its in (("fixed", None), ("varying", shapes))
                },
                2 * options.rounds,
            )
            fixed, varying = found.values()
            rows.append(
                {
                    "Varying over fixed": f"{name} on {target}, {spelled(shape)}",
                    "Bounds": spelled(sizes[0]),
                    "Fixed, ms": 1e3 * fixed.seconds,
                    "Time": varying.over(fixed),
                    "Peak memory": varying.peak_megabytes / fixed.peak_megabytes,
                    "Cold start": varying.cold_start / fixed.cold_start,
                }
            )
            print(rows[-1], file=sys.stderr, flush=True)
    return rows


# A decoder whose cache grows


def _generate(step, names, empty_past):
    """Greedy decoding. `step` takes the inputs in `names`, and gives logits and the cache."""
    ids, past, chosen = np.arange(1000, 1000 + _PROMPT)[None], empty_past, []
    for total in range(_PROMPT, _PROMPT + _NEW_TOKENS):
        feed = {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(total - ids.shape[1], total)[None],
        }
        cache = iter(past)
        logits, *past = step(*(feed[name] if name in feed else next(cache) for name in names))
        ids = logits[:, -1:].argmax(-1)
        chosen.append(logits[0, -1, :: logits.shape[-1] // 64].copy())
    return np.stack(chosen)


def _ports(path):
    """The inputs' names, and an empty array for each part of the cache."""
    import onnx

    ports = onnx.load(path, load_external_data=False).graph.input
    dims = (port.type.tensor_type.shape.dim for port in ports if port.name.startswith("past"))
    past = [np.zeros((1, d[1].dim_value, 0, d[3].dim_value), np.float32) for d in dims]
    return [port.name for port in ports], past


def _compiled_decoder(path, is_auto):
    model, ports = staged.onnx.load(path), _ports(path)
    f = staged.compile(model.apply, shapes="auto" if is_auto else model.shapes)
    params = staged.freeze(model.params)
    return f, lambda: _generate(lambda *inputs: f(params, *inputs), *ports)


def _decoder_with_staged(path, is_auto):
    return lambda: _compiled_decoder(path, is_auto)[1]


def _decoder_with_onnxruntime(path, threads):
    def start():
        session, (names, past) = _session(path, threads), _ports(path)
        return lambda: _generate(
            lambda *x: session.run(None, dict(zip(names, x, strict=True))), names, past
        )

    return start


def _decoder_file(options, name):
    """As Optimum exports it, with a cache. Optimum is best kept in an environment of its own."""
    if not (path := options.onnx / name / "model.onnx").exists():
        task = "--task", "text-generation-with-past", "--no-post-process"
        command = ["optimum-cli", "export", "onnx", "-m", _DECODERS[name], *task, path.parent]
        subprocess.run(command, check=True)
    return path


def _decoder(options, title):
    path = _decoder_file(options, title)
    ways = {"`model.shapes`": (path, False), "auto": (path, True)}
    builds = {"ONNX Runtime": (_decoder_with_onnxruntime, (path, options.threads))}
    builds.update({name: (_decoder_with_staged, way) for name, way in ways.items()})
    contenders = {name: Contender(*build, options.threads) for name, build in builds.items()}
    found, rows = contest(contenders, options.rounds), []
    for name, result in found.items():
        rows.append({f"{_NEW_TOKENS} tokens after {_PROMPT}": f"{title}, {name}"})
        if name in ways:
            f, generate = _compiled_decoder(*ways[name])
            generate()
            rows[-1]["Compilations"] = str(_compilations(f))
        rows[-1]["Tokens a second"] = _NEW_TOKENS / result.seconds
        rows[-1]["Time over ONNX Runtime"] = result.over(found["ONNX Runtime"])
    return rows


# Attention


def _attention(rows, capacity, length, options):
    random = np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((1, n, 12, 64), np.float32) for n in (rows, capacity, capacity)
    )
    lengths = np.int32([length]) if length else None

    def start():
        f = staged.compile(
            lambda *x: staged.nn.dot_product_attention(
                *x[:3], key_value_seq_lengths=x[3], **options
            )
        )
        return lambda: f(q, k, v, lengths)

    return start


def _skipping(options):
    cases = {
        "1 query, 8,192 keys": [
            (1, 8192, 0, {}),
            (1, 8192, 8192, {}),
            (1, 8192, 819, {}),
            (1, 8192, 82, {}),
        ],
        "2,048 queries and keys": [
            (2048, 2048, 0, {}),
            (2048, 2048, 0, {"is_causal": True}),
            (2048, 2048, 0, {"local_window_size": (128, 0)}),
        ],
    }
    rows = []
    for title, group in cases.items():
        names = [
            f"{case[2]:,} in use" if case[2] else ", ".join(case[3]) or "plain" for case in group
        ]
        contenders = (Contender(_attention, case, options.threads, None) for case in group)
        found = contest(dict(zip(names, contenders, strict=True)), options.rounds)
        rows += [
            {
                "Attention, 12 heads of 64": f"{title}: {name}",
                "ms": 1e3 * result.seconds,
                "Over plain": result.over(found["plain"]),
            }
            for name, result in found.items()
        ]
    return rows


def varying(options):
    from huggingface_hub import hf_hub_download

    decoders = [row for name in _DECODERS for row in _decoder(options, name)]
    return [
        _stream(options, hf_hub_download(*_MINILM)),
        _twins(options),
        decoders,
        _skipping(options),
    ]
