"""What the tools call a function's inputs and results: a model's own names, where it has them."""

from __future__ import annotations

from typing import Any

from staged.frontend.model import Declaration, declaration_of
from staged.ir.graph import Var
from staged.jit.arguments import Arguments
from staged.jit.capture import Capture
from staged.jit.function import CompiledFunction
from staged.pytrees import trees


def _declaration(function: Any) -> Declaration | None:
    """Any wrapper but `compile` may change the arguments or the results, and so hides it."""
    while isinstance(function, CompiledFunction):
        function = vars(function)["__wrapped__"]
    return declaration_of(function)


def input_names(
    function: CompiledFunction[...], arguments: Arguments, capture: Capture
) -> dict[Var, str]:
    """The new names of the inputs that were passed by position. A keyword is already its name."""
    if (declared := _declaration(function)) is None:
        return {}
    params, *inputs = arguments.structure.children()[0].children()
    parts = zip(inputs, declared.inputs, strict=False)
    names = (name for part, root in parts for name in trees.leaf_names(part, root))
    by_leaf = dict(enumerate(names, params.num_leaves))
    return {var: by_leaf[feed.leaf] for var, feed in capture.feeds.items() if feed.leaf in by_leaf}


def output_names(function: CompiledFunction[...]) -> tuple[str, ...]:
    """Those of the flat results. Empty if the function declares none."""
    return declared.outputs if (declared := _declaration(function)) else ()
