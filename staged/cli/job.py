"""What `run`, `bench`, `report` and `export` share: a model, its inputs and how to compile it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import staged
from staged.cli.inputs import read_inputs
from staged.cli.progress import step
from staged.errors import ArgumentError
from staged.models import Model, catalog

PRECISIONS = ("float32", "float16", "bfloat16")


class Job:
    def __init__(self, options: argparse.Namespace) -> None:
        self.target, precision = _target(options), _precision(options.precision)
        with step(f"Loading {options.model}"):
            self.model = _model(options.model, options.weights)
            self.inputs = read_inputs(self.model, options.input, options.shape)
            self.arguments = staged.freeze(self.model.params), *(x.array for x in self.inputs)
        self.function = staged.compile(self.model.apply, target=self.target, precision=precision)
        self._precision = options.precision

    def first_call(self) -> tuple[Any, ...]:
        with step(f"Compiling {self.model.name} and running it"):
            results = self.function(*self.arguments)
        return results if isinstance(results, tuple) else (results,)

    def facts(self, has_target: bool = True) -> dict[str, Any]:
        """How every command's result starts."""
        return {
            "model": self.model.name,
            "weights": self.model.weights,
            **({"target": self._device()} if has_target else {}),
            "precision": self._precision or "as written",
            "inputs": [{**described(x.name, x.array), "from": x.origin} for x in self.inputs],
        }

    def _device(self) -> str:
        return str(self.function.trace(*self.arguments)._recipe().target)


def described(name: str, array: Any) -> dict[str, Any]:
    return {"name": name, "dtype": str(array.dtype), "shape": list(array.shape)}


def _model(name: str, weights: str | None) -> Model:
    if name in catalog.NAMES:
        return staged.models.load(name, weights)
    if not (Path(name).exists() or Path(name).suffix):
        raise ArgumentError(
            f"{name!r} is neither a file nor a bundled model",
            f"Give an .onnx file, or one of {', '.join(catalog.NAMES)}.",
        )
    if weights is not None:
        raise ArgumentError("--weights is for a bundled model, and an .onnx file has its own")
    return staged.onnx.load(name)


def _target(options: argparse.Namespace) -> staged.Target:
    for flag, platform in ("threads", "cpu"), ("device", "vulkan"):
        if getattr(options, flag) is not None and options.target != platform:
            raise ArgumentError(f"--{flag} is for --target {platform}")
    if options.target == "vulkan":
        device = options.device
        return staged.Target.vulkan(int(device) if device and device.isdecimal() else device)
    if options.target == "hexagon":
        return staged.Target.hexagon()
    return staged.Target.cpu(threads=options.threads)


def _precision(text: str | None) -> str | staged.Policy | None:
    if text is None or text in PRECISIONS:
        return text
    if not (Path(text).exists() or Path(text).suffix):
        raise ArgumentError(
            f"unknown precision {text!r}", f"Give {', '.join(PRECISIONS)}, or a saved policy."
        )
    return staged.Policy.load(text)
