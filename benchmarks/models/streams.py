"""Each engine's greedy tokens. As a program, it shows the first token and then its peak memory.

It imports only the engine that it runs, so that the time and the memory are that engine's own.
"""

import json
import re
import sys
from itertools import islice
from pathlib import Path

CAPACITY = 2048


def of_staged(repository, precision, threads):
    """A function from a prompt to an iterator of the tokens that follow."""
    import staged

    target = staged.Target.cpu(threads=threads)
    generator = staged.models.Generator(staged.models.load(repository), target, precision, CAPACITY)
    return lambda ids: generator.stream(ids, CAPACITY - len(ids), stop_ids=(), reuse=False)


def of_llama_cpp(path, flash_attention, threads):
    from benchmarks.models.under_llama_cpp import Context

    return Context(Path(path), threads, CAPACITY, flash_attention=flash_attention).stream


def _main(engine, arguments, prompts):
    stream = globals()[engine](*arguments)
    for prompt in prompts:
        print(next(tokens := stream(prompt)), flush=True)
        list(islice(tokens, 8))
    print(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)


if __name__ == "__main__":
    _main(*json.load(sys.stdin))
