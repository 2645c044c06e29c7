"""What the commands on a model share: a model, its inputs and how to compile it."""

from __future__ import annotations

import argparse
import functools
import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import staged
from staged.cli.inputs import Input, read_inputs
from staged.cli.progress import Progress
from staged.cli.samples import read_samples
from staged.cli.varying import read_varying, within_bounds
from staged.errors import ArgumentError, PrecisionWarning
from staged.frontend.model import Declaration, declaration_of
from staged.jit.function import CompiledFunction
from staged.jit.platforms import PLATFORMS
from staged.models import Model, catalog
from staged.models.hub import is_repository

PRECISIONS = ("float32", "float16", "bfloat16", "int8", "int4")
#: The values of `--hvx`, and what `Target.hexagon` takes for each.
HVX = {"qfloat": "qfloat", "ieee": "ieee", "off": False}


class Job:
    """A model that is loaded, its inputs, and its function, as a command's options ask."""

    def __init__(
        self, options: argparse.Namespace, later_steps: int, takes_samples: bool = False
    ) -> None:
        self.target, self.policy = chosen_target(options), chosen_policy(options.precision)
        self.progress, self._options = Progress(1 + later_steps), options
        with self.progress.step(f"Loading {options.model}"):
            self.model = _model(options.model, options.weights)
            self._apply, self._declared = _declared_apply(self.model)
            given = self.model, self._declared, options.input, options.shape
            self._samples = read_samples(*given) if takes_samples else [read_inputs(*given)]
            self.inputs = self._samples[0]
            self.varying = read_varying(self.model, self.inputs, options.varying)
            if not (options.input or options.shape):
                self.inputs = within_bounds(self.inputs, self.varying)
            self._params = staged.freeze(self.model.params)
        self.arguments = self._arguments(self.inputs)
        self.function = self._compiled(self.policy, options.tolerance)

    def _arguments(self, inputs: Sequence[Input]) -> tuple[Any, ...]:
        arrays = {x.name: x.array for x in inputs}
        arguments = [self._params, *map(arrays.get, self._declared.inputs)]
        while arguments[-1] is None:  # Optional inputs, of which an old file has hundreds.
            arguments.pop()
        return tuple(arguments)

    @property
    def samples(self) -> list[tuple[Any, ...]]:
        return list(map(self._arguments, self._samples))

    def _compiled(
        self,
        policy: staged.Policy,
        tolerance: float | None = None,
        target: staged.Target | None = None,
    ) -> CompiledFunction[...]:
        entries = [None, *map(self.varying.get, self._declared.inputs)][: len(self.arguments)]
        shapes = entries if self.varying else None
        target = target or self.target
        return staged.compile(
            self._apply, target=target, precision=policy, shapes=shapes, tolerance=tolerance
        )

    def widened(self, policy: staged.Policy) -> list[str]:
        """The sites to which `policy` gives another mode than the one that was asked for."""
        return [site for site, mode in policy.sites.items() if mode != self.policy.sites.get(site)]

    def warn_if_seeded(self) -> None:
        """For a command whose result is kept, and so has to hold for other inputs."""
        if self._options.tolerance is not None and not self._options.input:
            message = "the tolerance is checked on seeded inputs. Give real ones with --input."
            warnings.warn(message, PrecisionWarning, stacklevel=1)

    def without_checks(self) -> None:
        """Keeps the precision that has been learnt, so that no later call is checked."""
        if self._options.tolerance is not None:
            self.function = self._compiled(self.function.policy)
            self.function(*self.arguments)

    def check_outputs(self, *outputs: Path | None) -> None:
        """Refuses to write to a file that the user gave, by whatever name or link."""
        for output in filter(None, outputs):
            for role, source in self._sources() if output.exists() else ():
                if output.samefile(source):
                    raise ArgumentError(
                        f"writing {output} would overwrite {role} {source}",
                        "Give another --output.",
                    )

    def _sources(self) -> Iterable[tuple[str, str | Path]]:
        options = self._options
        yield from (("the model's file", file) for file in self._declared.files)
        yield from (("the input", x.file) for xs in self._samples for x in xs if x.file)
        if options.precision not in (None, *PRECISIONS):
            yield "the policy", options.precision
        folder = options.model if options.weights is None else options.weights
        for pattern in "config.json", "*.safetensors*":
            files = Path(os.path.expanduser(folder)).glob(pattern)
            yield from (("the checkpoint's file", file) for file in files if file.exists())

    def first_call(self) -> tuple[Any, ...]:
        with self.progress.step(f"Compiling {self.model.name} and running it"):
            return self._results(self.function)

    def call_on(self, target: staged.Target) -> tuple[Any, ...]:
        """On another target, with the sites that have been widened so far."""
        with self.progress.step(f"Compiling it for {target.platform} and running it"):
            return self._results(self._compiled(self.function.policy, target=target))

    def _results(self, function: CompiledFunction[...]) -> tuple[Any, ...]:
        results = function(*self.arguments)
        return results if isinstance(results, tuple) else (results,)

    def widen_for_inputs(self) -> None:
        """Widens the sites that the inputs need. It runs on this CPU, as the target may not."""
        here = staged.compile(self._apply, precision=self.policy, tolerance=self._options.tolerance)
        here(*self.arguments)
        self.function = self._compiled(here.policy)

    def facts(self, target: str | None) -> dict[str, Any]:
        """The keys that every command's result starts with."""
        return {
            "model": self.model.name,
            "weights": self.model.weights,
            **({"target": target} if target else {}),
            "precision": self._options.precision or "as written",
            **({"tolerance": self._options.tolerance} if self._options.tolerance else {}),
            "inputs": [
                {**described(x.name, x.array), "from": x.file or "seeded"} for x in self.inputs
            ],
            **({"varying": self.varying} if self.varying else {}),
        }


def described(name: str, array: Any) -> dict[str, Any]:
    return {"name": name, "dtype": str(array.dtype), "shape": list(array.shape)}


def _model(name: str, weights: str | None) -> Model:
    is_remote = is_repository(name) and not (os.path.exists(name) or name.lower().endswith(".onnx"))
    if name in catalog.NAMES or is_remote or os.path.exists(os.path.join(name, "config.json")):
        return staged.models.load(name, weights)
    if not (os.path.exists(name) or Path(name).suffix):
        raise ArgumentError(
            f"{name!r} is neither a file nor a bundled model",
            "Give an .onnx file, a checkpoint's folder, a repository as owner/model, or one of "
            f"{', '.join(catalog.NAMES)}.",
        )
    if weights is not None:
        raise ArgumentError("--weights is for a bundled model, and an .onnx file has its own")
    return staged.onnx.load(name)


def _declared_apply(model: Model) -> tuple[Callable[..., Any], Declaration]:
    """The model's `apply`, made to declare the model's names if it does not already."""
    if declared := declaration_of(model.apply):
        return model.apply, declared
    apply = functools.partial(model.apply)
    declared = Declaration(model.input_names, model.output_names)
    vars(apply).update(__name__=model.name, __staged_declaration__=declared)
    return apply, declared


def platforms_taking(option: str) -> list[str]:
    """Those whose `Target` constructor has this parameter."""
    makers = {name: inspect.signature(row.make_target) for name, row in PLATFORMS.items()}
    return [name for name, signature in makers.items() if option in signature.parameters]


def chosen_target(options: argparse.Namespace) -> staged.Target:
    device = (
        int(options.device) if re.fullmatch(r"\d{1,9}", options.device or "") else options.device
    )
    flags = {
        "threads": options.threads,
        "features": options.features,
        "system": options.target_system,
        "device": device,
        "arch": options.arch,
        "hvx": HVX.get(options.hvx),
    }
    given = {flag: value for flag, value in flags.items() if value is not None}
    for flag in given:
        if options.target not in (names := platforms_taking(flag)):
            raise ArgumentError(f"--{flag} is for --target {' or '.join(names)}")
    target: staged.Target = PLATFORMS[options.target].make_target(**given)
    return target


def chosen_policy(text: str | None) -> staged.Policy:
    if text is None or text in PRECISIONS:
        return staged.Policy(text)
    if not (os.path.exists(text) or Path(text).suffix):
        raise ArgumentError(
            f"unknown precision {text!r}", f"Give {', '.join(PRECISIONS)}, or a saved policy."
        )
    return staged.Policy.load(text)
