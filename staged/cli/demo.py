"""`staged demo`: ResNet-50 on a photo, for each target and precision."""

from __future__ import annotations

import itertools
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

import staged
from staged.cli.images import BUNDLED_PHOTO, PHOTO_CREDIT, read_image
from staged.cli.progress import Progress
from staged.errors import DeviceError, ModelError, TargetError
from staged.models import Model, resnet

_ROW = "{:<8}{:<11}{:>7}{:>10}{:>12}{:>12}{:>10}  {}"
_MOST_TIMED_CALLS, _SECONDS_OF_TIMING = 20, 2.0
_SETTINGS = list(itertools.product(("cpu", "vulkan"), ("float32", "float16")))


@dataclass(frozen=True)
class _Run:
    """What was measured for one target and precision."""

    logits: Any
    device: str
    kernels: int
    compile_seconds: float
    first_call_seconds: float
    latency_seconds: float


def run_demo(image: str | None, weights: str | None) -> None:
    pixels = _load_photo(image)
    progress = Progress(1 + 2 * len(_SETTINGS))
    model = _load_model(weights, progress)
    params = staged.freeze(model.params)

    print()
    print(
        _ROW.format(
            "target", "precision", "kernels", "compile", "first call", "latency", "error", "label"
        )
    )
    runs: list[_Run] = []
    notes = []
    for target, precision in _SETTINGS:
        try:
            runs.append(run := _measure(model, params, pixels, target, precision, progress))
        except (DeviceError, TargetError) as error:
            if not runs:
                raise
            notes.append(f"Vulkan was not run in {precision}: {error}")
            break
        exact = runs[0].logits
        row = _ROW.format(
            target,
            precision,
            run.kernels,
            f"{run.compile_seconds:.1f} s",
            f"{run.first_call_seconds:.1f} s",
            f"{run.latency_seconds * 1e3:.1f} ms",
            f"{np.linalg.norm(run.logits - exact) / np.linalg.norm(exact):.1e}",
            model.labels[int(np.argmax(run.logits))],
        )
        print(row, flush=True)

    print("\nThe error is relative L2 against cpu in float32. The first call prepares the weights.")
    for device in dict.fromkeys(run.device for run in runs):
        software = ": a software driver, not a GPU" if "llvmpipe" in device else ""
        print(f"Ran on {device}{software}.")
    print(*notes, "\nMost likely:", sep="\n")
    probabilities = staged.nn.softmax(runs[0].logits[0])
    for label in np.argsort(-probabilities)[:5]:
        print(f"  {probabilities[label]:6.1%}  {model.labels[label]}")


def _load_photo(image: str | None) -> Any:
    try:
        pixels = read_image(BUNDLED_PHOTO if image is None else image)
    except ModelError as error:  # Pillow is missing.
        if image is not None:
            raise
        print(f"Photo:   SEEDED noise, since {error}")
        return resnet.example_inputs()[0]
    print(f"Photo:   {image or PHOTO_CREDIT}")
    return pixels


def _load_model(folder: str | None, progress: Progress) -> Model:
    try:
        with progress.step(
            "Loading the weights" + ("" if folder else " (a 102 MB download, the first time)")
        ):
            model = staged.models.load("resnet50", folder)
    except ModelError as error:
        if folder is not None:
            raise
        print(f"No network, or no trained weights: {error.args[0]}.")
        print("Weights: SEEDED at random. The times are real, but the labels mean nothing.")
        return staged.models.load("resnet50", seed=0)
    print(f"Weights: {folder or 'huggingface.co/microsoft/resnet-50'}")
    return model


def _measure(
    model: Model, params: Any, pixels: Any, target: str, precision: str, progress: Progress
) -> _Run:
    start = time.perf_counter()
    with progress.step(f"Compiling for {target} in {precision}"):
        lowered = staged.compile(model.apply, target=target, precision=precision).lower(
            params, pixels
        )
        compiled = lowered.compile()
    compiled_at = time.perf_counter()
    times: list[float] = []
    with progress.step(f"Running on {target} in {precision}", times):
        logits = compiled(params, pixels)
        first_call = time.perf_counter() - compiled_at
        while len(times) < _MOST_TIMED_CALLS and sum(times) < _SECONDS_OF_TIMING:
            before = time.perf_counter()
            compiled(params, pixels)
            times.append(time.perf_counter() - before)
    kernels, latency = len(lowered.kernels), statistics.median(times)
    return _Run(logits, str(lowered.target), kernels, compiled_at - start, first_call, latency)
