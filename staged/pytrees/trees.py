"""Takes pytrees apart.

optree drops the GIL and takes locks of its own as it does so. A thread that is there when Python
exits aborts the process, and one that is there at a fork leaves the child those locks.
"""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from typing import Any

import optree

from staged.locks import delays_fork

_is_exiting = False


@atexit.register
def _close() -> None:
    """Runs just before optree's own handler, which makes it forget what a tuple is."""
    global _is_exiting
    with delays_fork:
        _is_exiting = True


def _end_if_exiting() -> None:
    if _is_exiting and threading.current_thread() is not threading.main_thread():
        raise SystemExit  # A thread ends silently on this.


def flatten(tree: Any, none_is_leaf: bool = False) -> tuple[list[Any], optree.PyTreeSpec]:
    with delays_fork:
        _end_if_exiting()
        return optree.tree_flatten(tree, (lambda node: node is None) if none_is_leaf else None)


def flatten_up_to(structure: optree.PyTreeSpec, tree: Any) -> list[Any]:
    with delays_fork:
        _end_if_exiting()
        return structure.flatten_up_to(tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten([function(leaf) for leaf in leaves])


def leaf_names(structure: optree.PyTreeSpec, root: str) -> list[str]:
    """Each leaf as Python would spell it, such as `params['w']`."""
    with delays_fork:
        _end_if_exiting()
        return [accessor.codify(root) for accessor in structure.accessors()]
