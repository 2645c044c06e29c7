"""`Generator` beside llama.cpp: reading a prompt, generating, the first token, and memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pydoc_data.topics import topics
from unittest import mock

from benchmarks.models import streams, under_llama_cpp
from benchmarks.support.contest import Contender, Result, contest

REPOSITORIES = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
FORMATS = {"float16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
_PROMPT, _SHORT, _LONG = 512, 32, 1500
_TOKENS = 32  # In each round.
_PASSAGE = 61


def _repeated(repository):
    """A passage over and over, so that every engine must continue it with the same tokens."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    passage = tokenizer.encode(" ".join(topics["objects"].split()[20:])).ids[:_PASSAGE]
    return list(islice(cycle(passage), streams.CAPACITY))


def _script(engine, arguments, text, rounds):
    """Each call is the next step: the rounds of each measure, after a prompt where it needs one."""

    def steps(stream):
        yield list(islice(stream(text[:_PROMPT]), _TOKENS))
        for _ in range(rounds):
            yield next(stream(text[:_PROMPT]))
        for length in _SHORT, _LONG:
            yield next(tokens := stream(text[:length]))
            for at in range(length + 1, length + 1 + rounds * _TOKENS, _TOKENS):
                found = list(islice(tokens, _TOKENS))
                if length == _LONG and found != text[at : at + _TOKENS]:
                    raise RuntimeError(f"{arguments} does not continue the passage at {at}")
                yield found

    return lambda: steps(engine(*arguments)).__next__


def _speeds(engines, text, options):
    """For each measure, each engine's `Result`."""
    rounds = options.rounds
    contenders = {
        name: Contender(_script, (*engine, text, rounds), options.threads, 1e-9, in_step=True)
        for name, engine in engines.items()
    }
    found = contest(contenders, 3 * rounds + 2)
    return [
        {name: Result(0, 0, its.rounds[first : first + rounds]) for name, its in found.items()}
        for first in range(0, 3 * (rounds + 1), rounds + 1)
    ]


def _start(engine, arguments, text):
    """The seconds from starting a process to its first token, and that process's peak MB."""
    command, before = [sys.executable, "-m", streams.__name__], time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        prompts = text[:_SHORT], text[:_PROMPT]
        process.stdin.write(json.dumps([engine.__name__, arguments, prompts]).encode())
        process.stdin.close()
        process.stdout.readline()
        return time.perf_counter() - before, float(process.stdout.read().split()[-1])


def _median_start(engine, text):
    return map(statistics.median, zip(*(_start(*engine, text) for _ in range(3)), strict=True))


def _compare(repository, precision, options):
    kind, text = FORMATS[precision], _repeated(repository)
    path = str(under_llama_cpp.gguf_file(options.onnx, repository, kind))
    peers = {
        flash: (streams.of_llama_cpp, (path, flash, options.threads)) for flash in (True, False)
    }
    ours = streams.of_staged, (repository, precision, options.threads)
    cold, cold_peak = _start(*ours, text)
    (warm, peak), (theirs, their_peak) = (_median_start(x, text) for x in (ours, peers[True]))
    case = f"{repository.split('/')[1]}, {precision} beside {kind}"
    ratios, rates = {"Our speed over llama.cpp's": case}, {"Tokens/s, ours and llama.cpp's": case}
    measures = f"A prompt of {_PROMPT}", f"Generating after {_SHORT}", f"After {_LONG:,}"
    found = _speeds({**peers, "ours": ours}, text, options)
    for measure, count, results in zip(measures, (_PROMPT, _TOKENS, _TOKENS), found, strict=True):
        peer = min((results[name] for name in peers), key=lambda result: result.seconds)
        ratios[measure] = peer.over(results["ours"])
        rates[measure] = f"{count / results['ours'].seconds:,.0f} and {count / peer.seconds:,.0f}"
    start = {
        "The first token, and peak memory": case,
        "Cold, s": cold, "Warm, s": warm, "llama.cpp, s": theirs,
        "Cold, MB": cold_peak, "Warm, MB": peak, "llama.cpp, MB": their_peak,
    }  # fmt: skip
    print(*ratios.values(), file=sys.stderr, flush=True)
    return ratios, rates, start


def generating(options):
    rows = []
    for repository in REPOSITORIES:
        for precision in FORMATS:
            with (
                tempfile.TemporaryDirectory() as cache,
                mock.patch.dict(os.environ, STAGED_CACHE_DIR=cache),
            ):
                rows.append(_compare(repository, precision, options))
    return list(map(list, zip(*rows, strict=True)))
