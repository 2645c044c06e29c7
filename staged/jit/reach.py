"""Finds the variables that a function may read, however its code reaches them.

It follows values and runs nothing: from a function to the variables that it names, and from a
module, a class or an instance to those attributes whose names some function on the way mentions.
"""

from __future__ import annotations

import inspect
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from staged.pytrees.frozen import Frozen, contents
from staged.pytrees.objects import (
    attributes_of,
    has_attributes,
    items_of,
    keeps_books,
    package_of,
    rules_of,
    wrapped_by,
)
from staged.support.internals import names_used

#: These packages' variables are not expected to change, and watching them would slow every call.
_LIBRARIES = frozenset(["staged", *sys.stdlib_module_names])
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")})
#: The modules of `SimpleNamespace` and `Namespace`, and of classes made by `exec`.
_RECORDS = "types", "argparse", "builtins"
#: Code that uses one of these may read any attribute.
_DYNAMIC = frozenset(
    ["__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "eval", "getattr",
     "globals", "methodcaller", "vars"]
)  # fmt: skip
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which Python's own types have.
_LEAVES = frozenset([type(None), bool, int, float, str, bytes])


class Reach:
    """Each variable is an owner and a name. An owner is a cell, a dict, a class or an instance.

    The attributes of `passed` objects are followed but left out, as a `State` compares them.
    """

    def __init__(self, function: Any, passed: Sequence[Any]) -> None:
        self.variables: dict[tuple[int, str], Any] = {}
        #: The names that the code itself assigns.
        self.assigned: set[str] = set()
        self._homes = {package for root in (function, *passed) for package in _packages(root)}
        self._mentioned, self._reads_any = {"__wrapped__"}, False
        #: By name, the attributes that nothing has mentioned yet.
        self._waiting: dict[str, list[tuple[Any, Any, bool]]] = defaultdict(list)
        #: The owners that are watched, and the names that code asks for though they may be unset.
        self._owners, self._optional = dict[int, Any](), set[str]()
        self._inheritable: dict[type, dict[str, None] | None] = {}
        self._pending = [(function, False), *((value, True) for value in passed)]
        seen = {}
        while self._pending:
            value, is_passed = self._pending.pop()
            if type(value) not in _LEAVES and (id(value), is_passed) not in seen:
                seen[id(value), is_passed] = value
                self._visit(value, is_passed)
        for name in sorted(self._optional):
            self.variables.update(((key, name), owner) for key, owner in self._owners.items())

    def _visit(self, value: Any, is_passed: bool) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, types.ModuleType):
            if self._is_users(space := vars(value)):
                self._offer(space, space)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is Frozen:
            self._pending += [(leaf, is_passed) for leaf in contents(value).leaves]
        elif keeps_books(kind):
            self._pending.append(((wrapped_by(value), rules_of(value)), is_passed))
        else:
            items = items_of(value) or ()
            self._pending += [(item, is_passed) for item in items if type(item) not in _LEAVES]
            self._visit_instance(value, is_passed)

    def _visit_function(self, function: types.FunctionType) -> None:
        space, code = function.__globals__, function.__code__
        is_users = self._is_users(space)
        for cell, name in zip(function.__closure__ or (), code.co_freevars, strict=True):
            # Holding `self`, which nobody rebinds, would keep a compiled method's instance alive.
            self._follow(name, cell if is_users and name != "self" else None, _in_cell(cell))
        self._offer(vars(function) if is_users else None, vars(function))
        if package_of(space.get("__name__")) == "staged":
            return
        names = names_used(code)
        self._mention(names.attributes)  # A library's base class may call the user's `forward`.
        if not is_users:
            return
        self.assigned.update(names.assigned)
        self._pending += [(function.__defaults__, False), (function.__kwdefaults__, False)]
        for name in names.globals:
            self._follow(name, space, space.get(name))
        self._pending += [(module, False) for module in _modules(names.strings, space)]
        used = {*names.globals, *names.attributes}
        if used & {"eval", "globals", "import_module", "modules"}:  # It may find its own module.
            self._offer(space, space)
        if used & {"getattr", "hasattr"}:
            self._optional.update(filter(str.isidentifier, names.strings))
        if used & _DYNAMIC:
            self._reads_any = True
            self._mention(list(self._waiting))

    def _visit_class(self, kind: type) -> None:
        if keeps_books(kind):
            return
        self._pending += [(base, False) for base in (*kind.__bases__, type(kind))]
        if not self._is_users_class(kind):
            self._offer(None, {n: x for n, x in vars(kind).items() if n != "__init__"})
            return
        self._offer(kind, {**(self._inherited(kind) or {}), **vars(kind)})

    def _visit_instance(self, value: Any, is_passed: bool) -> None:
        kind, attributes = type(value), attributes_of(value)
        self._pending.append((kind, False))
        if is_passed or not has_attributes(kind) or (inherited := self._inherited(kind)) is None:
            self._offer(None, attributes, is_passed)
        else:
            self._offer(value, inherited | attributes)

    def _inherited(self, kind: type) -> dict[str, None] | None:
        """A user's class's members, any of which an attribute that is set later would hide."""
        if kind not in self._inheritable:
            names = (n for base in filter(self._is_users_class, kind.__mro__) for n in vars(base))
            self._inheritable[kind] = dict.fromkeys(names) if self._is_users_class(kind) else None
        return self._inheritable[kind]

    def _offer(self, owner: Any, members: Mapping[str, Any], is_passed: bool = False) -> None:
        """Follows each member once its name is mentioned. Without an owner, it is not watched."""
        if owner is not None:
            self._owners[id(owner)] = owner
        for name, value in list(members.items()):
            is_special = str(name).startswith("__") and str(name).endswith("__")
            is_operator = is_special and type(value) is types.FunctionType
            if name in self._mentioned or is_operator or (self._reads_any and not is_special):
                self._follow(name, owner, value, is_passed)
            elif not is_special:
                self._waiting[name].append((owner, value, is_passed))

    def _mention(self, names: Sequence[str]) -> None:
        self._mentioned.update(names)
        for name in names:
            for member in self._waiting.pop(name, ()):
                self._follow(name, *member)

    def _follow(self, name: str, owner: Any, value: Any, is_passed: bool = False) -> None:
        if owner is not None:
            self.variables[id(owner), name] = owner
        self._pending.append((value, is_passed))

    def _is_users(self, space: Mapping[str, Any]) -> bool:
        package, file = package_of(space.get("__name__")), space.get("__file__")
        if package in self._homes:
            return True
        return package not in _LIBRARIES and not str(file).startswith(_INSTALLED)

    def _is_users_class(self, kind: type) -> bool:
        if kind.__module__ in _RECORDS:
            return kind is types.SimpleNamespace or not kind.__flags__ & _IMMUTABLE
        module = sys.modules.get(kind.__module__)
        return self._is_users(getattr(module, "__dict__", {"__name__": kind.__module__}))


def _in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _packages(root: Any) -> Iterator[str]:
    """Those of the code that calling `root` enters first. It is the user's, even if installed."""
    pending = [root]
    for _ in range(100):  # A wrapper may wrap itself.
        if not pending:
            return
        kind = type(value := pending.pop())
        if kind is types.FunctionType:
            if (package := package_of(value.__globals__.get("__name__"))) != "staged":
                yield package
        elif (items := items_of(value)) is not None:
            pending += filter(callable, items)
        elif callable(value) and not issubclass(kind, type):
            call = inspect.getattr_static(kind, "__call__")
            pending += [call] * (type(call) is types.FunctionType)
        if callable(value) and not issubclass(kind, type):
            pending.append(wrapped_by(value))


def _modules(names: Sequence[str], space: Mapping[str, Any]) -> Iterator[Any]:
    """The loaded modules that these names may stand for, as absolute or relative imports."""
    parts = str(space.get("__package__") or "").split(".")
    for name in names:
        relative = [".".join(filter(None, [*parts[:n], name])) for n in range(len(parts) + 1)]
        yield from filter(None, map(sys.modules.get, [package_of(name), *relative]))
