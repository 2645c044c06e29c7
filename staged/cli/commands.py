"""`run`, `bench`, `report`, `calibrate` and `export`. Each gives its result as data and as text."""

from __future__ import annotations

import argparse
import io
import json
import time
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import staged
from staged.cli.comparing import compare
from staged.cli.job import Job, described
from staged.errors import ArgumentError
from staged.jit.platforms import platform_of
from staged.precision.report import to_paste
from staged.support.files import write_atomically
from staged.support.tables import aligned
from staged.tools.exporting.paths import check_replaceable, companions, paths_at
from staged.tools.profiling import what_runs

_SHOWN_VALUES, _SHOWN_LABELS = 6, 5
_FEWEST_RUNS, _SECONDS_OF_RUNS = 5, 2.0


class Outcome(NamedTuple):
    """A command's result: what `--json` prints, and the same for people."""

    data: dict[str, Any]
    text: str


def _outcome(facts: dict[str, Any], data: dict[str, Any], *paragraphs: str) -> Outcome:
    rows = [[key, value] for key, value in facts.items() if isinstance(value, str)]
    rows += [["tolerance", f"{facts['tolerance']:g}"]] if "tolerance" in facts else []
    rows += [["input", f"{x['name']}: {_type(x)} ({x['from']})"] for x in facts["inputs"]]
    rows += [["varying", f"{name}: {axes}"] for name, axes in facts.get("varying", {}).items()]
    return Outcome(facts | data, "\n\n".join([aligned(rows), *filter(None, paragraphs)]))


def _type(tensor: dict[str, Any]) -> str:
    return f"{tensor['dtype']}[{','.join(map(str, tensor['shape']))}]"


def _destination(text: str | None, *suffixes: str) -> Path | None:
    """The path for `--output`, checked before any work whose result a bad one would lose."""
    if text is None:
        return None
    if (path := Path(text)).suffix not in suffixes:
        raise ArgumentError(f"--output {text} does not end in {' or '.join(suffixes)}")
    if not path.parent.is_dir():
        raise ArgumentError(f"cannot write {text}: there is no folder {path.parent}")
    if path.is_dir():
        raise ArgumentError(f"cannot write {text}: it is a folder")
    return path


def run(options: argparse.Namespace) -> Outcome:
    path = _destination(options.output, ".npz", ".npy")
    job = Job(options, later_steps=1 + bool(options.compare))
    job.check_outputs(path)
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
    compared, differences = compare(job, options.compare, results) if options.compare else ({}, "")
    labels = _likeliest(job.model.labels, results[names[0]])
    return _outcome(
        job.facts(what_runs(job.target)),
        {
            "outputs": outputs,
            "labels": labels,
            "file": options.output,
            "widened": job.widened(job.function.policy),
            **({"compared": compared} if compared else {}),
        },
        aligned([["output", "type", "min", "mean", "max", "first values"], *rows]),
        "\n".join(f"{its['probability']:6.1%}  {its['label']}" for its in labels),
        differences,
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
    """The best classes, if these are a classifier's logits for one image."""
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
    job, start = Job(options, later_steps=2 + options.profile), time.perf_counter()
    job.first_call()
    first_call, cached = time.perf_counter() - start, job.function.cache_info().disk_hits > 0
    widened, times = job.widened(job.function.policy), list[float]()
    job.without_checks()
    with job.progress.step("Timing", times):
        deadline = time.perf_counter() + (0 if options.runs else _SECONDS_OF_RUNS)
        while len(times) < (options.runs or _FEWEST_RUNS) or time.perf_counter() < deadline:
            before = time.perf_counter()
            job.function(*job.arguments)
            times.append(time.perf_counter() - before)
    profile = None
    if options.profile:
        with job.progress.step("Timing each kernel"):
            profile = staged.profile(job.function, *job.arguments)
    least, median, slow = (float(x) * 1e3 for x in np.percentile(times, [0, 50, 90]))
    data = {
        "first_call_seconds": first_call,
        "from_cache": cached,
        "runs": len(times),
        "median_ms": median,
        "min_ms": least,
        "p90_ms": slow,
        "widened": widened,
        **({"kernels": [kernel._asdict() for kernel in profile.kernels]} if profile else {}),
    }
    return _outcome(
        job.facts(what_runs(job.target)),
        data,
        f"The first call took {first_call:.2f} s, "
        f"{'with code from the disk cache' if cached else 'with compiling'}.\n"
        f"The median of {len(times):,} more is {median:.4g} ms. "
        f"The fastest took {least:.4g} ms, and 90% were within {slow:.4g} ms.",
        repr(profile) if profile else "",
    )


def report(options: argparse.Namespace) -> Outcome:
    path, job = _destination(options.output, ".html"), Job(options, later_steps=1)
    job.check_outputs(path)
    with job.progress.step("Measuring each site"):
        found = staged.precision_report(job.function, *job.arguments)
    if path:
        found.save(path)
    data = {
        "verdict": found.verdict,
        "advice": found.advice,
        "policy": json.loads(found.policy.to_json()),
        "sites": [site._asdict() for site in found.sites],
        "outputs": [output._asdict() for output in found.outputs],
        "file": options.output,
    }
    return _outcome(job.facts(target=None), data, repr(found), f"Wrote {path}" if path else "")


def calibrate(options: argparse.Namespace) -> Outcome:
    path, job = _destination(options.output, ".json"), Job(options, 1, takes_samples=True)
    job.check_outputs(path)
    job.warn_if_seeded()
    count = len(samples := job.samples)
    with job.progress.step(f"Searching on {count:,} sample{'s' * (count > 1)}"):
        policy = staged.calibrate(job.function, samples, tolerance=options.tolerance)
    if path:
        policy.save(path)
    widened, stored = job.widened(policy), json.loads(policy.to_json())
    return _outcome(
        job.facts(what_runs(job.target)),
        {"samples": count, "widened": widened, "policy": stored, "file": options.output},
        f"Within the tolerance on {count:,} sample{'s' * (count > 1)}, "
        f"with {len(widened):,} more site{'s' * (len(widened) != 1)} in float32:\n"
        f"{to_paste(policy)}",
        f"Wrote {path}, to pass as --precision" if path else "",
    )


def export(options: argparse.Namespace) -> Outcome:
    # Seeded inputs say little of real data, so only files are worth a run that was not asked for.
    needs_run = bool(options.input or options.tolerance) and options.precision not in (
        None,
        "float32",
    )
    job, rules = Job(options, later_steps=1 + needs_run), platform_of(options.target).export
    usual = f"model{rules.suffixes(job.target)[0]}"
    path = options.output or Path(f"{job.model.name}-{options.target}", usual)
    planned = paths_at(path, job.target, has_weights=not getattr(job.target, "link_params", False))
    job.check_outputs(*planned, *(others := companions(planned.library, job.target)))
    # The model may turn out to have no weights.
    check_replaceable(planned._replace(weights=None), job.target)
    if needs_run:
        job.warn_if_seeded()
        with job.progress.step(f"Running {job.model.name} to check it on its inputs"):
            job.widen_for_inputs()
    with job.progress.step(f"Compiling {job.model.name} and writing it"):
        written = staged.export(job.function, *job.arguments, path=path)
    files = {kind: str(file) for kind, file in written._asdict().items() if file}
    files |= {file.suffix.lstrip("."): str(file) for file in others}
    widened = job.widened(job.function.policy)
    manifest = json.loads(written.manifest.read_text())
    triple = manifest["target"].get("triple")
    served = {key: manifest[key] for key in ("sizes", "conditions") if key in manifest}
    limits = [f"{x['name']} from {x['min']} to {x['max']}" for x in served.get("sizes", ())]
    return _outcome(
        job.facts(f"{job.target}, for {triple}" if triple else str(rules.portable(job.target))),
        {"files": files, "widened": widened, **served},
        f"It serves {', '.join([*limits, *served['conditions']])}." if served else "",
        f"Widened to float32, as the inputs need it: {', '.join(widened)}" if widened else "",
        aligned(list(map(list, files.items()))),
    )
