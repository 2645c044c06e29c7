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

from staged.support.internals import keys_and_metadata, node_classes, pytree_registry
from staged.support.locks import delays_fork

#: optree flattens in one namespace at a time, so the classes of all others are entered in this one.
_NAMESPACE = "staged.pytrees"
_mirrored: dict[type, Any] = {}
#: optree's registry, as it was when that was last done.
_mirrored_registry: dict[Any, Any] = {}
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


def _mirror_registry() -> None:
    """A class that is in several namespaces is taken apart as the first of them says."""
    global _mirrored_registry
    registry, wanted = pytree_registry.copy(), dict[type, Any]()
    for entry in registry.values():
        # Another library's namespace must not change what an array or a named tuple is.
        is_known = hasattr(entry.type, "__array__") or optree.register_pytree_node.get(entry.type)
        if entry.namespace not in ("", _NAMESPACE) and not is_known:
            wanted.setdefault(entry.type, entry)
    for kind in [kind for kind, entry in _mirrored.items() if wanted.get(kind) is not entry]:
        optree.unregister_pytree_node(kind, namespace=_NAMESPACE)
        del _mirrored[kind], registry[_NAMESPACE, kind]
    for kind, entry in wanted.items():
        if kind not in _mirrored:
            functions, paths = (entry.flatten_func, entry.unflatten_func), entry.path_entry_type
            optree.register_pytree_node(
                kind, *functions, path_entry_type=paths, namespace=_NAMESPACE
            )
            _mirrored[kind], registry[_NAMESPACE, kind] = entry, pytree_registry[_NAMESPACE, kind]
    _mirrored_registry = registry


def flatten(tree: Any, none_is_leaf: bool = False) -> tuple[list[Any], optree.PyTreeSpec]:
    with delays_fork:
        _end_if_exiting()
        if pytree_registry != _mirrored_registry:
            _mirror_registry()
        is_leaf = (lambda node: node is None) if none_is_leaf else None
        return optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)


def is_named_tuple(kind: type) -> bool:
    """Whether it is one as Python makes it. A subclass may check or change what it is given."""
    is_plain = kind.__bases__ == (tuple,) and kind not in pytree_registry
    return is_plain and optree.is_namedtuple_class(kind)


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


def held_by(structure: optree.PyTreeSpec) -> list[Any]:
    """The users' classes in a tree, whose methods a function may call, and their metadata."""
    return [*node_classes(structure), *keys_and_metadata(structure)[1]]
