"""Holds every release: additions pass, and breaks fail. Mend the code, never a recorded folder."""

import inspect
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import staged
from tests import cpu_only
from tests.release import command_line, interface, programs
from tests.release.programs import WEIGHTS, X

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def _read(path):
    return json.loads(path.read_text())


@for_each_release
def test_every_public_name_and_signature(release):
    assert list(interface.breaks(_read(release / "interface.json"), interface.describe())) == []


@for_each_release
def test_every_flag_and_json_key(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command_line.write_inputs(tmp_path)
    for command, released in _read(release / "commands.json").items():
        found = command_line.describe(command)
        assert found["status"] == released["status"], command
        assert set(released["keys"]) <= set(found["keys"]), command


@for_each_release
def test_a_saved_policy_opens_whole_and_means_the_same(release, tmp_path):
    policy, stored = staged.Policy.load(release / "policy.json"), _read(release / "policy.json")
    for field in "dtype", "ops", "scopes", "sites", "site_count":
        assert stored[field] and getattr(policy, field) == stored[field]
    assert programs.site_dtypes(policy) == _read(release / "sites.json")
    f = staged.compile(programs.network, precision=policy, on_overflow="raise")
    np.testing.assert_allclose(f(WEIGHTS, X), programs.network(WEIGHTS, X), atol=1, rtol=2e-3)
    f.policy.save(tmp_path / "again.json")
    assert staged.Policy.load(tmp_path / "again.json") == policy


@for_each_release
@pytest.mark.parametrize("standard", ["c99", "c17"])
def test_a_c_program_written_against_the_header(release, standard, tmp_path):
    cpu_only.needs("gcc")
    exported = programs.export(tmp_path)
    options = f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{tmp_path}"
    build = ["gcc", *options, release / "caller.c", exported.library, "-o", tmp_path / "caller"]
    subprocess.run(build, check=True)
    done = subprocess.run(
        tmp_path / "caller", input=X.tobytes(), cwd=tmp_path, capture_output=True, check=True
    )
    y = X @ WEIGHTS["a"]
    assert done.stdout == b"".join(map(bytes, [y, np.int32(y.argmax(1)), 2 * y.sum(0)]))


@for_each_release
def test_the_manifest_keeps_its_keys(release, tmp_path):
    released, now = _read(release / "manifest.json"), _read(programs.export(tmp_path).manifest)
    assert command_line.keys(released) <= command_line.keys(now)
    assert [now[key] for key in ("format", "entry")] == [released["format"], released["entry"]]
    for old, new in zip(released["tensors"], now["tensors"], strict=True):
        assert old.items() <= new.items()


@pytest.mark.parametrize(
    ("target", "forms"),
    [("cpu", ["llvm", "assembly"]), ("hexagon", ["llvm", "assembly"]), ("vulkan", ["spirv"])],
)
def test_the_names_that_are_passed_as_strings(target, forms):
    for precision, on_overflow in ("float16", "widen"), ("bfloat16", "raise"), (None, "ignore"):
        f = staged.compile(np.matmul, target=target, precision=precision, on_overflow=on_overflow)
        lowered = f.lower(X, WEIGHTS["a"])
    stages = "trace inline precision guard simplify fold prepare main kernels loops"
    assert all(lowered.as_text(stage) for stage in [*stages.split(), *forms])
    hits, disk_hits, misses = f.cache_info()
    assert hits == disk_hits == misses == 0


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        (lambda a, /, b, c=1, *, d=2: 0, False),
        (lambda x, b, c=1, d=2, e=3, *, f=4, **more: 0, False),
        (lambda a, /, b=0, c=1, *, d=2: 0, False),
        (lambda a, /, c=1, b=0, *, d=2: 0, True),
        (lambda a, b, /, c=1, *, d=2: 0, True),
        (lambda a, /, b, *, c=1, d=2: 0, True),
        (lambda a, /, b, c=3, *, d=2: 0, True),
        (lambda a, /, b, c, *, d=2: 0, True),
        (lambda a, /, b, c=1, *, e=2: 0, True),
        (lambda a, /, b, c=1, *, d=2, e: 0, True),
    ],
    ids=lambda value: str(inspect.signature(value)) if callable(value) else "",
)
def test_the_comparison_tells_an_addition_from_a_break(new, is_break):
    old, new = (
        {"f": {"parameters": interface.parameters(f)}}
        for f in (lambda a, /, b, c=1, *, d=2: 0, new)
    )
    assert bool(list(interface.breaks(old, new))) == is_break
    assert list(interface.breaks(old, {})) == ["f is gone"]
