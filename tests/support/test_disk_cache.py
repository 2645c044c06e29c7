"""The disk cache: what its key tells apart, and what it survives."""

import logging
import os
import re
import signal
import stat
from dataclasses import replace

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Policy, Target, nn
from staged.cli.main import main
from staged.errors import ArgumentError, CacheWarning, PrecisionWarning
from staged.jit import compilation
from staged.runtime.vulkan import pipelines
from staged.support import disk_cache
from staged.support.disk_cache import Key, folder, key
from staged.targets import machine_code
from tests.harness import (
    TARGETS,
    assert_same,
    on,
    on_each_target,
    on_linux,
    on_posix,
    run_python,
    small_integers,
)

W, X = small_integers(8, 8), small_integers(4, 8)


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    staged.compile(lambda x: x + 1)(X)  # The runtime's own code is loaded by now.
    monkeypatch.setenv("STAGED_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def dense(w, x):
    return x @ w + 1


def outcome(function, *args, **options):
    f = staged.compile(function, **options)
    f(*args)
    return {(0, 1, 0): "hit", (0, 0, 1): "miss"}[f.cache_info()]


@on_each_target
def test_a_hit_generates_no_code_and_serves_other_weights(target, root, monkeypatch):
    def f(w, state, x):
        y = nn.conv(x, w["filters"], padding=1)[:, :, ::-1] * snp.asarray([1.0, 2.0] * 4)
        return staged.fori_loop(0, 2, lambda i, s: s + y @ w["dense"], state), y

    def run(seed):
        w = {"filters": small_integers(4, 4, 3, 3, seed=seed), "dense": W * seed}
        x = small_integers(1, 4, 8, 8)
        compiled = staged.compile(f, target=target, precision="float16", donate_argnums=1)
        assert_same(tuple(map(np.asarray, compiled(staged.freeze(w), x, x))), f(w, x, x))
        return compiled.cache_info()

    assert run(1) == (0, 0, 1)
    monkeypatch.setattr(compilation.Compilation, "narrow", None)
    monkeypatch.setattr(machine_code, "_compile", None)
    assert run(2) == (0, 1, 0)
    assert [path.name for path in root.iterdir()] == [str(target).split()[0]]


def test_algorithms_complex_numbers_and_prints_come_back_from_disk(capsys):
    def f(w, z):
        staged.debug.print("{}", snp.sort(z.real[0]))
        return snp.linalg.solve(snp.fft.fft(w) + 99 * snp.eye(8), snp.fft.fft(z, 37)[:, :8].T)

    for seed, counts in enumerate([(0, 0, 1), (0, 1, 0)]):
        w, z = (np.complex64(x + 1j * seed) for x in (W, X + seed))
        compiled = staged.compile(f)
        found = compiled(staged.freeze(w), z)
        assert compiled.cache_info() == counts
        assert capsys.readouterr().out == f"{np.sort(z.real[0])}\n"
        assert_same(found, f(w, z), 1e-5, terms=1)
        capsys.readouterr()


def test_the_driver_is_given_its_pipeline_cache_back(monkeypatch):
    given, real = [], pipelines._PipelineCache
    monkeypatch.setattr(pipelines, "_PipelineCache", lambda d, x: given.append(x) or real(d, x))
    assert [outcome(dense, W, X, target="vulkan") for _ in range(2)] == ["miss", "hit"]
    assert given[0] is None and len(given[1]) >= 32


def test_names_source_lines_and_closed_over_values_are_no_part_of_the_key():
    first, second = W, -W
    assert outcome(lambda x: nn.softmax(x @ first), X) == "miss"
    f = staged.compile(lambda other: nn.softmax(other @ second))
    assert_same(f(X), nn.softmax(X @ second), 1e-6)
    assert f.cache_info().disk_hits == 1


def test_constants_are_keyed_by_their_bits():
    nans = np.uint32([0x7FC00000, 0x7FC00001]).view(np.float32)
    for c in *map(np.float32, (1, 2, 3, 0.0, -0.0, 1 + 2**-23)), *nans:
        f = staged.compile(lambda x, c=c: snp.where(x, c, 7))
        assert f(np.True_).tobytes() == c.tobytes() and f.cache_info().misses == 1


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("graph", {"function": lambda w, x: x @ w - 1}),
        ("graph", {"args": (W, X[1:])}),
        ("arguments", {"args": (staged.freeze(W), X)}),
        ("arguments", {"donate_argnums": 1}),
        ("options", {"precision": "bfloat16"}),
        ("options", {"precision": Policy(ops={"matmul": "never"})}),
        ("options", {"on_overflow": "ignore"}),
        ("target", {"target": Target.cpu(threads=3)}),
        ("target", {"target": replace(TARGETS["cpu"], l2_bytes=4096)}),
        ("features", {"target": replace(TARGETS["cpu"], features=TARGETS["cpu"].features[:-1])}),
        ("llvm", {}),
        ("library", {}),
    ],
)
def test_a_miss_is_explained_by_the_part_that_changed(part, change, monkeypatch, caplog):
    usual = {"function": dense, "args": (W, X), "precision": "float16", "target": TARGETS["cpu"]}

    def run(function, args, **options):
        return outcome(function, *args, **options)

    assert [run(**usual), run(**usual)] == ["miss", "hit"]
    if part == "llvm":
        monkeypatch.setattr(machine_code.llvm(), "llvm_version_info", (99, 0, 0))
    if part == "library":
        monkeypatch.setattr(key, "LIBRARY", "another")
    with caplog.at_level(logging.INFO, "staged"):
        assert run(**usual | change) == "miss"
    assert re.search(
        f"not on disk: (its {part} is new|{part} changed from [^;]*$)", caplog.messages[0]
    )


def test_a_device_s_identity_and_limits_are_in_the_key(device):
    profile, usual = device.physical.profile, Target.vulkan()
    others = [replace(profile, driver="newer"), replace(profile, name="another")]
    targets = [usual, Target.vulkan(bindings=8), *(replace(usual, profile=p) for p in others)]
    assert {outcome(lambda x: x + 1, X, target=target) for target in targets} == {"miss"}


def test_the_library_s_digest_covers_every_source(tmp_path, monkeypatch):
    monkeypatch.setattr(key.resources, "files", lambda _: tmp_path)
    (tmp_path / "inner").mkdir()
    digests = [key._library()]
    for name, text in ("a.py", "1"), ("a.py", "2"), ("inner/b.ll", ""):
        (tmp_path / name).write_text(text)
        digests.append(key._library())
    assert digests[0] is None and len(set(digests)) == 4


@on("cpu", long=["vulkan"])
@pytest.mark.parametrize("place", ["weights", "input"])
def test_the_guard_still_acts_on_code_from_disk(target, place):
    w, x = (1e5 * W, X) if place == "weights" else (W, 1e5 * X)
    outcome(dense, staged.freeze(W), X, target=target, precision="float16")
    for _ in range(2):
        f = staged.compile(dense, target=target, precision="float16")
        with pytest.warns(PrecisionWarning, match=r"overflows float16(?s:.*)return x @ w \+ 1"):
            assert_same(f(staged.freeze(w), x), dense(w, x))
        assert f.cache_info().disk_hits == 1


def _flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        *(lambda p, at=at: p.write_bytes(_flipped(p.read_bytes(), at)) for at in (3, 90, -20)),
        pytest.param(lambda path: path.chmod(0o666), marks=on_posix),
        pytest.param(lambda path: (path.unlink(), os.mkfifo(path)), marks=on_posix),
    ],
)
def test_damage_is_a_warning_and_is_repaired(root, damage):
    outcome(lambda x: x * 3, X)
    (path,) = (root / "cpu").iterdir()
    damage(path)
    with pytest.warns(CacheWarning, match=path.name):
        assert_same(staged.compile(lambda x: x * 3)(X), X * 3)
    assert outcome(lambda x: x * 3, X) == "hit"


def test_an_entry_under_another_s_name_is_not_used(root):
    outcome(lambda x: x * 3, X), outcome(lambda x: x * 4, X)
    first, second = sorted((root / "cpu").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    first.replace(second)
    with pytest.warns(CacheWarning, match="another entry"):
        assert_same(staged.compile(lambda x: x * 4)(X), X * 4)


@on_posix
def test_entries_are_private(root):
    outcome(dense, W, X)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (root, *sorted(root.rglob("*")))]
    assert modes == [0o700, 0o700, 0o600]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "trouble", ["a file", "a long name", pytest.param("a read-only folder", marks=on_linux), "off"]
)
def test_an_unusable_folder_fails_no_call(root, monkeypatch, caplog, trouble):
    root.write_text("mine")
    others = {"a long name": f"{root}{'x' * 5000}", "a read-only folder": "/proc", "off": "off"}
    monkeypatch.setenv("STAGED_CACHE_DIR", others.get(trouble, str(root)))
    assert [outcome(lambda x: x * 3, X) for _ in range(2)] == ["miss", "miss"]
    assert len(caplog.messages) == (trouble != "off") and root.read_text() == "mine"


def _entry(number):
    return Key.of("cpu", source=str(number))


def test_the_least_recently_used_go_first_and_nothing_else_does(root, monkeypatch, capsys):
    monkeypatch.setenv("STAGED_CACHE_MB", "1")
    for number in range(3):
        disk_cache.store(_entry(number), os.urandom(300_000))
    (root / "cpu" / "notes.txt").write_bytes(bytes(10**6))
    disk_cache.load(_entry(0), "")
    disk_cache.store(_entry(3), os.urandom(300_000))
    assert [bool(disk_cache.load(_entry(n), "")) for n in range(4)] == [True, False, True, True]
    assert main(["cache"]) == main(["cache", "clear"]) == 0
    assert re.search(r"cpu +3 +0\.90(?s:.*)Removed 3 entries", capsys.readouterr().out)
    assert [path.name for path in (root / "cpu").iterdir()] == ["notes.txt"]
    monkeypatch.setenv("STAGED_CACHE_MB", "lots")
    with pytest.raises(ArgumentError, match="STAGED_CACHE_MB=lots"):
        outcome(dense, W, X)


def test_an_entry_is_written_again_while_another_process_reads_it(root, caplog):
    """Windows replaces and removes no file that is open."""
    disk_cache.store(_entry(0), b"code")
    with open(root / "cpu" / _entry(0).name, "rb"):
        disk_cache.store(_entry(0), b"code")
        assert disk_cache.load(_entry(0), "") == b"code"
        folder.trim(root, 0)
    assert not caplog.messages and not list((root / "cpu").glob(".*"))


@on_posix
def test_racing_processes_a_full_disk_and_a_killed_writer(root):
    done = run_python("""
        import os, resource, signal, warnings, numpy as np, staged
        warnings.simplefilter("error")
        staged.Target.cpu()

        def start(c, before=lambda: None):
            if not (pid := os.fork()):
                before()
                f = staged.compile(lambda x: x * c)
                os._exit(int(f(np.float32(2))) + 100 * f.cache_info().disk_hits)
            return pid

        def wait(pid):
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        def full(handler):
            signal.signal(signal.SIGXFSZ, handler)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

        print({wait(pid) % 100 for pid in [start(3) for _ in range(8)]}, wait(start(3)))
        print(wait(start(4, lambda: full(signal.SIG_IGN))))
        print(wait(start(4, lambda: full(signal.SIG_DFL))), wait(start(4)), wait(start(4)))
    """)
    assert done.stdout == f"{{6}} 106\n8\n{-signal.SIGXFSZ} 8 108\n", done.stderr
    (partial,) = (root / "cpu").glob(".*")
    os.utime(partial, (0, 0))
    folder.trim(root, folder.most_bytes())
    assert not partial.exists() and len(folder.entries(root, "cpu")) == 3
