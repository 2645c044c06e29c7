"""`run`, `bench`, `report` and `export`. Each gives its result as data and as text."""

from __future__ import annotations

import argparse
import io
import time
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import staged
from staged.cli.job import Job, described
from staged.cli.progress import step
from staged.errors import ArgumentError
from staged.files import write_atomically
from staged.tables import aligned

_SHOWN_VALUES, _SHOWN_LABELS = 6, 5
_FEWEST_RUNS, _SECONDS_OF_RUNS = 5, 2.0


class Outcome(NamedTuple):
    data: dict[str, Any]
    text: str


def _outcome(facts: dict[str, Any], data: dict[str, Any], *paragraphs: str) -> Outcome:
    rows = [[key, value] for key, value in facts.items() if isinstance(value, str)]
    rows += [["input", f"{x['name']}: {_type(x)} ({x['from']})"] for x in facts["inputs"]]
    return Outcome(facts | data, "\n\n".join([aligned(rows), *filter(None, paragraphs)]))


def _type(tensor: dict[str, Any]) -> str:
    return f"{tensor['dtype']}[{','.join(map(str, tensor['shape']))}]"


def _destination(text: str | None, *suffixes: str) -> Path | None:
    """Checked before the work whose result would be lost."""
    if text is None:
        return None
    if (path := Path(text)).suffix not in suffixes:
        raise ArgumentError(f"--output {text} does not end in {' or '.join(suffixes)}")
    if not path.parent.is_dir():
        raise ArgumentError(f"cannot write {text}: there is no folder {path.parent}")
    return path


def run(options: argparse.Namespace) -> Outcome:
    path, job = _destination(options.output, ".npz", ".npy"), Job(options)
    names = job.model.output_names
    if path and path.suffix == ".npy" and len(names) > 1:
        raise ArgumentError(f"{job.model.name} has {len(names)} outputs", "Write an .npz file.")
    results = dict(zip(names, job.first_call(), strict=True))
    if path:
        _save(path, results)
    outputs = [described(name, array) | _statistics(array) for name, array in results.items()]
    rows = [
        [
            x["name"],
            _type(x),
            *("-" if x[key] is None else f"{x[key]:.5g}" for key in ("min", "mean", "max")),
            " ".join(f"{value:.5g}" for value in x["first_values"]),
        ]
        for x in outputs
    ]
    labels = _likeliest(job.model.labels, results[names[0]])
    return _outcome(
        job.facts(),
        {"outputs": outputs, "labels": labels, "file": options.output},
        aligned([["output", "type", "min", "mean", "max", "first values"], *rows]),
        "\n".join(f"{its['probability']:6.1%}  {its['label']}" for its in labels),
        f"Wrote {path}" if path else "",
    )


def _statistics(array: Any) -> dict[str, Any]:
    values = array.astype(np.float64) if array.dtype.kind in "fV" else array
    with np.errstate(all="ignore"):
        found = {
            key: getattr(values, key)().item() if values.size else None
            for key in ("min", "mean", "max")
        }
    return {**found, "first_values": values.flat[:_SHOWN_VALUES].tolist()}


def _likeliest(labels: tuple[str, ...], logits: Any) -> list[dict[str, Any]]:
    """For a classifier of one image."""
    if logits.shape != (1, len(labels)):
        return []
    probabilities = staged.nn.softmax(logits[0])
    best = np.argsort(-probabilities)[:_SHOWN_LABELS]
    return [{"label": labels[at], "probability": float(probabilities[at])} for at in best]


def _save(path: Path, results: dict[str, Any]) -> None:
    # NumPy's files have no bfloat16.
    arrays = {n: x.astype(np.float32) if x.dtype.kind == "V" else x for n, x in results.items()}
    buffer = io.BytesIO()
    if path.suffix == ".npy":
        np.save(buffer, *arrays.values())
    else:
        with zipfile.ZipFile(buffer, "w") as archive:  # savez takes an output "file" for its own.
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    write_atomically(path, buffer.getvalue())


def bench(options: argparse.Namespace) -> Outcome:
    job, start = Job(options), time.perf_counter()
    job.first_call()
    first_call, cached = time.perf_counter() - start, job.function.cache_info().disk_hits > 0
    times: list[float] = []
    with step("Timing"):
        deadline = time.perf_counter() + (0 if options.runs else _SECONDS_OF_RUNS)
        while len(times) < (options.runs or _FEWEST_RUNS) or time.perf_counter() < deadline:
            before = time.perf_counter()
            job.function(*job.arguments)
            times.append(time.perf_counter() - before)
        profile = staged.profile(job.function, *job.arguments) if options.profile else None
    least, median, slow = (float(x) * 1e3 for x in np.percentile(times, [0, 50, 90]))
    data = {
        "first_call_seconds": first_call,
        "from_cache": cached,
        "runs": len(times),
        "median_ms": median,
        "min_ms": least,
        "p90_ms": slow,
        **({"kernels": [kernel._asdict() for kernel in profile.kernels]} if profile else {}),
    }
    return _outcome(
        job.facts(),
        data,
        f"The first call took {first_call:.2f} s, "
        f"{'with code from the disk cache' if cached else 'with compiling'}.\n"
        f"The median of {len(times):,} more is {median:.4g} ms. "
        f"The fastest took {least:.4g} ms, and 90% were within {slow:.4g} ms.",
        repr(profile) if profile else "",
    )


def report(options: argparse.Namespace) -> Outcome:
    path, job = _destination(options.output, ".html"), Job(options)
    with step("Measuring each site"):
        found = staged.precision_report(job.function, *job.arguments)
    if path:
        found.save(path)
    named = zip(job.model.output_names, found.outputs, strict=True)
    data = {
        "sites": [site._asdict() for site in found.sites],
        "outputs": [output._replace(name=name)._asdict() for name, output in named],
        "file": options.output,
    }
    return _outcome(job.facts(has_target=False), data, repr(found), f"Wrote {path}" if path else "")


def export(options: argparse.Namespace) -> Outcome:
    if options.target == "vulkan":
        raise ArgumentError("vulkan cannot be exported", "Export for cpu or hexagon.")
    job = Job(options)
    path = options.output or Path(f"{job.model.name}-{options.target}", "model.o")
    with step(f"Compiling {job.model.name} and writing it"):
        written = staged.export(job.function, *job.arguments, path=path)
    files = {kind: str(file) for kind, file in written._asdict().items() if file}
    return _outcome(job.facts(), {"files": files}, aligned(list(map(list, files.items()))))
