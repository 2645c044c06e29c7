"""`Model`: what every loader returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from staged.ir.dtypes import DType


@dataclass(frozen=True, eq=False)
class Model:
    """A network with its weights, from `staged.models.load` or `staged.onnx.load`.

    apply: `apply(params, *inputs)`, an ordinary traceable function.
    params: a pytree of NumPy arrays, or of read-only arrays that stay in the checkpoint's file.
        Pass it through `staged.freeze` for speed.
    example_inputs: `example_inputs(shapes=None)` gives a tuple of seeded inputs. `shapes` is a
        dict by input name.
    labels: the name of each class, for a classifier.
    weights: where the weights came from. It starts with "seeded" if they are random.
    input_names, output_names: of what `apply` takes after `params`, and of what it returns.
    shapes: the axes of `apply`'s arguments that may vary, to pass to `compile` as `shapes`.
    """

    name: str
    apply: Callable[..., Any] = field(repr=False)
    params: Any = field(repr=False)
    example_inputs: Callable[..., tuple[Any, ...]] = field(repr=False)
    labels: tuple[str, ...] = field(default=(), repr=False)
    weights: str = ""
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    shapes: tuple[str | None, ...] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Declaration:
    """What a model says of its `apply` that a Python signature cannot, for the tools to read.

    An `apply` has it as `__staged_declaration__`. Its names may be any text.
    """

    #: The inputs after `params` that a call must give.
    required: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The inputs that may follow those, with their dtypes. None, as a value, takes the default.
    optional: Mapping[str, DType | None] = field(default_factory=dict)
    #: The files that the model was read from.
    files: tuple[Path, ...] = ()

    @property
    def inputs(self) -> tuple[str, ...]:
        return *self.required, *self.optional


def declaration_of(apply: Callable[..., Any]) -> Declaration | None:
    found = getattr(apply, "__staged_declaration__", None)
    return found if isinstance(found, Declaration) else None
