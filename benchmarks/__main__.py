"""Measures staged beside its peers. Sections that are not run keep their earlier results."""

import argparse
import contextlib
import json
import os
from importlib import metadata
from pathlib import Path

import staged
from benchmarks.models.contenders import SHAPES
from benchmarks.sections import SECTIONS
from benchmarks.support import output
from benchmarks.targets.vulkan import driver

_PACKAGES = ("llvmlite", "numpy", "onnxruntime", "openvino", "jax", "ncnn", "llama-cpp-python")


def _machine(threads):
    parts = [str(staged.Target.cpu(threads=threads))]
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            parts.append(f"{name} {metadata.version(name)}")
    return ", ".join(parts)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--models", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--shapes", type=int, choices=[1, 2, 3], default=3, help="for each model")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--device", type=int, default=0, help="of `python -m staged devices`")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("docs/results"))
    parser.add_argument("--onnx", type=Path, default=Path("build/onnx"), help="the peers' models")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")

    os.environ["STAGED_CACHE_DIR"] = "off"  # So that a cold start is one.
    stored = options.out / "results.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    for name in options.sections or SECTIONS:
        tables = SECTIONS[name](options)
        print(*map(output.markdown, tables), sep="\n\n", end="\n\n", flush=True)
        # Each Vulkan driver keeps its own results.
        results[f"{name} on {driver(options)}" if name == "vulkan" else name] = {
            "command": f"python -m benchmarks {name} --rounds {options.rounds}",
            "machine": _machine(options.threads),
            "tables": tables,
        }
        order = sorted(results, key=lambda title: (list(SECTIONS).index(title.split()[0]), title))
        output.write(options.out, {title: results[title] for title in order})


if __name__ == "__main__":
    main()
