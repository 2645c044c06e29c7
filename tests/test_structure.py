"""Rules on the source that no linter here checks."""

import ast
import functools
import graphlib
import importlib
import inspect
import re

from staged.jit.function import CompiledFunction
from staged.jit.platforms import PLATFORMS
from tests.harness import ROOT
from tests.release.interface import MODULES

SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text("utf-8"))
    for path in sorted(ROOT.glob("staged/**/*.py"))
}
#: Documented members of named tuples and of ctypes' structures.
_PUBLIC_DESPITE_THE_UNDERSCORE = {"_asdict", "_fields_", "_replace"}


def _is_private(name):
    return name.startswith("_") and not name.startswith("__")


def _own_names(tree):
    """What a module's classes define, and the attributes that they set or inherit."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()"):
            yield node.attr


def _trespasses(path, tree):
    own = {*_own_names(tree), *_PUBLIC_DESPITE_THE_UNDERSCORE}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _is_private(node.attr) and node.attr not in own:
            yield f"{path}:{node.lineno} {node.attr}"
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                package, is_private, _ = f"{node.module}.{alias.name}".partition("._")
                is_inside = path.startswith(package.replace(".", "/") + "/")
                is_a_name = _is_private(alias.name) and not _is_module(node.module, alias.name)
                if (is_private and not is_inside) or is_a_name:
                    yield f"{path}:{node.lineno} {node.module}.{alias.name}"


def _is_module(package, name):
    stem = f"{package}.{name}".replace(".", "/")
    return f"{stem}.py" in SOURCES or f"{stem}/__init__.py" in SOURCES


def test_no_module_uses_another_s_private_names():
    """Except the one whose job is to hold every use of other projects' internals."""
    others = {path: tree for path, tree in SOURCES.items() if path != "staged/support/internals.py"}
    assert [found for item in others.items() for found in _trespasses(*item)] == []


def _nodes(kind, prefix="staged/"):
    for path, tree in SOURCES.items():
        if path.startswith(prefix):
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_the_top_holds_only_the_doors():
    top = {path.removeprefix("staged/") for path in SOURCES if path.count("/") == 1}
    assert top == {"__init__.py", "__main__.py", "stages.py"}


def test_no_files_import_each_other_in_a_cycle():
    """Imports within functions and for type checkers count too."""
    imports = {path: set() for path in SOURCES}
    for path, node in _nodes(ast.ImportFrom):
        for alias in node.names:
            is_module = _is_module(node.module, alias.name)
            stem = (f"{node.module}.{alias.name}" if is_module else node.module).replace(".", "/")
            imports[path] |= {f"{stem}.py", f"{stem}/__init__.py"} & SOURCES.keys()
    graphlib.TopologicalSorter(imports).prepare()


def test_no_package_imports_a_name_that_one_of_its_modules_has():
    """Importing that module would rebind the name, which mypy does not see."""
    for path, node in _nodes(ast.ImportFrom):
        if path.endswith("/__init__.py"):
            package = path.removesuffix("/__init__.py").replace("/", ".")
            for alias in node.names:
                name = alias.asname or alias.name
                is_its_own = node.module in (package, f"{package}.{name}")
                assert is_its_own or not _is_module(package, name), f"{path}: {name}"


def test_nothing_asks_which_kind_a_target_is():
    """The table in jit/platforms.py says what differs."""
    kinds = "|".join(type(row.make_target()).__name__ for row in PLATFORMS.values())
    names = "|".join(PLATFORMS)
    question = re.compile(
        rf"isinstance\(.*({kinds}|SimdTarget|GpuTarget|Backend)|[=!]= '({names})'"
    )
    tests = _nodes(ast.Call | ast.Compare)
    assert [f"{path}:{n.lineno}" for path, n in tests if question.search(ast.unparse(n))] == []


def test_every_class_has_a_docstring():
    assert [f"{p} {n.name}" for p, n in _nodes(ast.ClassDef) if not ast.get_docstring(n)] == []


@functools.cache
def _public():
    modules = [importlib.import_module(f"staged{suffix}") for suffix in MODULES]
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def test_help_serves_for_every_public_name():
    ours = {n: x for n, x in _public().items() if getattr(x, "__module__", "").startswith("staged")}
    for owner in *filter(inspect.isclass, list(ours.values())), CompiledFunction:
        members = {name: getattr(owner, name) for name in vars(owner) if not name.startswith("_")}
        for name, member in members.items():
            if callable(member) or isinstance(member, property):
                ours[f"{owner.__name__}.{name}"] = member
    assert len(ours) > 250 and [name for name, value in ours.items() if not value.__doc__] == []


def test_the_networks_and_onnx_s_ops_use_only_public_names():
    """An importer may use `staged.frontend` as well. Names are imported where they are defined."""
    networks = [
        f"staged/models/{n}.py"
        for n in ("bert", "detr", "gpt2", "layers", "llama", "resnet", "rotary", "ssd", "t5")
    ]
    for prefix in *networks, "staged/onnx/_ops/":
        own = "staged.models", "staged.onnx", *["staged.frontend"] * ("onnx" in prefix)
        for path, node in _nodes(ast.ImportFrom, prefix):
            if node.module.startswith("staged") and not node.module.startswith(own):
                for alias in node.names:
                    value = getattr(importlib.import_module(node.module), alias.name)
                    assert any(value is x for x in _public().values()), f"{path}: {alias.name}"
