"""Describes the public Python interface as data, and finds what a later one has broken.

Everything is reached as a user would reach it, so no move of an internal module shows here.
"""

import importlib
import inspect
import re
import tempfile

import numpy as np

import staged

MODULES = ("", ".errors", ".models", ".nn", ".numpy", ".numpy.linalg", ".onnx", ".stages")
#: Users are handed these, and never construct them.
_NOT_CONSTRUCTED = ("Compiled", "DeviceArray", "Lowered", "Traced", "Target")
#: Private members, hooks that only Python calls, and what it adds to a class by itself.
_INCIDENTAL = re.compile(
    r"_(?!_).*|__(annotations|class_getitem|copy|dataclass_.*|deepcopy|dict|firstlineno|get|"
    r"getattr|match_args|module|orig_.*|parameters|post_init|replace|slots|static_attributes|"
    r"type_params|weakref)__"
)
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_NAMED = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def parameters(function):
    """Each as its name, its kind and then any default."""
    return [
        [p.name, p.kind.name, *[re.sub(r" at 0x\w+", "", repr(p.default))] * _has_default(p)]
        for p in inspect.signature(function).parameters.values()
    ]


def _has_default(parameter):
    return parameter.default is not parameter.empty


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("staged")


def _entry(value):
    is_described = callable(value) and _is_ours(value)
    if not is_described or getattr(value, "__name__", "") in _NOT_CONSTRUCTED:
        return {}
    if isinstance(value, type) and issubclass(value, BaseException):
        bases = [base.__name__ for base in value.__mro__[1:] if not base.__name__.startswith("_")]
        return {"bases": bases}
    return {"parameters": parameters(value)}


def _members(label, instance):
    found = {label: {"fields": list(instance._fields)} if isinstance(instance, tuple) else {}}
    inherited = dir(tuple if isinstance(instance, tuple) else object)
    for name in dir(instance):
        if not _INCIDENTAL.fullmatch(name) and name not in inherited:
            is_special = name.startswith("__")  # Python passes their arguments itself.
            found[f"{label}.{name}"] = {} if is_special else _entry(getattr(instance, name))
    return found


def _handed_out():
    """The members of one of each kind of object that the interface returns."""
    x, found = np.ones((2, 4), np.float32), {}

    def square(x):
        found.update(_members("a traced array", x) | _members("x.at[i]", x.at[0]))
        return x @ x.T

    f = staged.compile(square, precision="float16")
    report, profile = staged.precision_report(f, x), staged.profile(f, x)
    with tempfile.TemporaryDirectory() as folder:
        exported = staged.export(f, x, path=folder)
    instances = {
        "compile()": f,
        "mixed_precision()": staged.mixed_precision(square),
        "cache_info()": f.cache_info(),
        "trace()": f.trace(x),
        "lower()": f.lower(x),
        "lower().compile()": f.lower(x).compile(),
        "a donated result": staged.compile(lambda x: x + 1, donate_argnums=0)(x),
        "freeze()": staged.freeze([x]),
        "named_scope()": staged.named_scope("layer"),
        "full_precision": staged.full_precision,
        "Policy()": staged.Policy(),
        "precision_report()": report,
        "precision_report().sites[i]": report.sites[0],
        "precision_report().outputs[i]": report.outputs[0],
        "profile()": profile,
        "profile().kernels[i]": profile.kernels[0],
        "export()": exported,
        "devices()[i]": staged.devices()[0],
        "Model()": staged.models.load("ssd_mobilenet_v2"),
    }
    for label, instance in instances.items():
        found.update(_members(label, instance))
    return found


def describe():
    """By each public name: its parameters, its bases if it is an error, or its fields."""
    found = {f"Target.{n}": _entry(getattr(staged.Target, n)) for n in ("cpu", "vulkan", "hexagon")}
    found["GreedyDecoder.generate"] = _entry(staged.models.GreedyDecoder.generate)
    for suffix in MODULES:
        module = importlib.import_module(f"staged{suffix}")
        found.update({f"staged{suffix}.{n}": _entry(getattr(module, n)) for n in module.__all__})
    return found | _handed_out()


def breaks(released, current):
    """Each way in which a program written against `released` could fail on `current`."""
    for name, old in released.items():
        if (new := current.get(name)) is None:
            yield f"{name} is gone"
            continue
        for base in old.get("bases", ()):
            if base not in new.get("bases", ()):
                yield f"{name} is no longer a {base}"
        if "fields" in old and new.get("fields", [])[: len(old["fields"])] != old["fields"]:
            yield f"{name} has other fields, or has them in another order"
        if "parameters" in old:
            faults = _broken_calls(old["parameters"], new.get("parameters", []))
            yield from (f"{name}: {fault}" for fault in faults)


def _broken_calls(old, new):
    successors = []
    for position, (name, kind, *default) in enumerate(old):
        if kind in _POSITIONAL:
            matches = [p for p in new[position : position + 1] if p[1] in _POSITIONAL]
        else:
            matches = [p for p in new if p[1] == kind or (kind in _NAMED and p[1] in _NAMED)]
        if kind in _NAMED:
            matches = [p for p in matches if p[0] == name and p[1] in _NAMED]
        if not matches:
            yield f"{name} can no longer be passed as it was"
        elif default and matches[0][2:] != default:
            yield f"the default of {name} is no longer {default[0]}"
        successors += matches
    takes_any_number = any(kind == "VAR_POSITIONAL" for _, kind, *_ in old)
    for name, kind, *default in (p for p in new if p not in successors):
        if not default and not kind.startswith("VAR_"):
            yield f"the new parameter {name} has no default"
        elif takes_any_number and kind in _POSITIONAL:
            yield f"the new parameter {name} takes one of the variable arguments"
