"""The report: one Markdown file, with what went wrong at the top."""

import contextlib
import os
import platform
import subprocess
from collections import Counter

import numpy as np

import staged
from benchmarks.support.output import markdown
from benchmarks.targets.gpu.privacy import anonymous
from benchmarks.targets.gpu.records import Status
from benchmarks.targets.gpu.supervisor import ROOT

_WARNINGS = {
    "software": "**This is not a GPU.** The driver runs shaders on the CPU, so these results and "
    "times say nothing about a graphics card.",
}
_TIMINGS = (
    "The first call includes compiling and uploading the weights. The median is of whole calls, "
    "with their copies to and from the device. Kernels is the profile's total, by the device's "
    "clock. Errors are relative, in the L2 norm. Sites widened counts the products that the range "
    "guard moved to float32."
)


def versions():
    commit = ""
    if (ROOT / ".git").exists():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=5)
            commit = done.stdout.strip()
    return {
        "staged": f"{staged.__version__}, commit {commit or 'unknown'}",
        "System": f"{platform.system()} {platform.machine()}, {os.cpu_count()} processors",
        "Python": f"{platform.python_version()}, with NumPy {np.__version__}",
    }


def tally(outcomes):
    counts = Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{counts[status]} {status.value}" for status in Status if counts[status])


def _in_cell(text):
    return text.replace("|", "\\|").replace("\n", " ")


def _block(text):
    return f"```text\n{text}\n```"


def _folded(title, text):
    return f"<details><summary>{title}</summary>\n\n{_block(text)}\n\n</details>"


def _findings(outcome):
    """Everything about a case that failed or differs."""
    lines = [f"- {anonymous(outcome.reason)}"] if outcome.reason else []
    lines += [
        f"- {comparison.label}: **{comparison.status.value}**, {anonymous(comparison.detail)}"
        for comparison in outcome.comparisons
        if comparison.status is not Status.RIGHT
    ]
    yield f"### {outcome.case.name}: {outcome.status.value}"
    yield "\n".join(lines)
    if outcome.log:
        yield _block(anonymous(outcome.log))


def _row(outcome):
    status, right = outcome.status, [c for c in outcome.comparisons if c.status is Status.RIGHT]
    if outcome.figures:
        details = [c.detail for c in right if c.label.startswith("first")]
    else:
        details = [f"{len(right)} of {len(outcome.comparisons)} right"] if right else []
        details += [f"{c.label} {c.detail}" for c in right if c.detail not in ("", "0.0 ulp")]
    return {
        "Case": outcome.case.name,
        "Outcome": f"**{status.value}**" if status.is_failure else status.value,
        "Took, s": outcome.seconds,
        "Errors": _in_cell(", ".join(details)),
        **outcome.figures,
    }


def _has_findings(outcome):
    return outcome.status.is_failure or outcome.status is Status.DIFFERS


def _parts(facts, device, outcomes, state):
    yield f"# staged on {device['name']}"
    if device["kind"] in _WARNINGS:
        yield _WARNINGS[device["kind"]]
    yield f"**{tally(outcomes)}.** {state}"
    facts = {
        "Device": device["name"],
        "Kind": device["kind"],
        "Driver": device["driver"],
        "Limits": ", ".join(f"{name}={x}" for name, x in device.get("limits", {}).items()),
        "Other devices": ", ".join(device.get("others", ())),
        **facts,
    }
    yield "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact)

    if notable := list(filter(_has_findings, outcomes)):
        yield "## Findings"
        yield "A result that *differs* does so in a way that docs/numerics.md allows a device."
        for outcome in sorted(notable, key=lambda outcome: not outcome.status.is_failure):
            yield from _findings(outcome)

    ran = [o for o in outcomes if o.status not in (Status.SKIPPED, Status.NOT_RUN)]
    if checks := [_row(o) for o in ran if not o.case.name.startswith("time")]:
        yield from ("## Checks", markdown(checks))
    if timings := [_row(o) for o in ran if o.case.name.startswith("time")]:
        yield from ("## Timings", _TIMINGS, markdown(timings))

    missing = Status.UNFINISHED, Status.SKIPPED, Status.NOT_RUN
    if left_out := [outcome for outcome in outcomes if outcome.ending in missing]:
        yield "## Not run to the end"
        yield "\n".join(
            f"- {o.case.name}: {o.ending.value}{o.reason and f' ({o.reason})'}" for o in left_out
        )
    if talkative := [o for o in outcomes if o.log and not _has_findings(o)]:
        yield "## Messages"
        yield from (_folded(o.case.name, anonymous(o.log)) for o in talkative)
    if profiled := [outcome for outcome in outcomes if outcome.profile]:
        yield "## Profiles"
        yield from (_folded(outcome.case.name, outcome.profile) for outcome in profiled)


def write(path, facts, device, outcomes, state):
    """Replaces the file in one step, so a run that is killed leaves a whole report."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_text("\n\n".join(_parts(facts, device, outcomes, state)) + "\n", encoding="utf-8")
    draft.replace(path)
