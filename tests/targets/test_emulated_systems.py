"""Windows' Python and programs under Wine, and AArch64's Python under QEMU."""

import os
import re

import numpy as np
import pytest

import staged
from staged import Target, nn
from tests.harness import ROOT, on_linux
from tests.tools.test_export import W, X, command

pytestmark = [pytest.mark.long, on_linux]
WINE = ROOT / "scripts/wine"


@pytest.fixture(autouse=True)
def alone():
    """Wine's processes share one server, which keeps the display of the first."""
    import fcntl

    with WINE.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        needed = "wine wine64 gcc-mingw-w64-x86-64-win32 xvfb xauth"  # No quick test needs these.
        command(
            "bash", "-c", f'source "$0" && install_packages {needed}', ROOT / "scripts/setup.sh"
        )
        yield
        if (prefix := ROOT / "build/wine/prefix").exists():
            command("wineserver", "--wait", env=os.environ | {"WINEPREFIX": str(prefix)})


@pytest.mark.parametrize("option", ["--wine", "--aarch64"])
def test_a_sample_of_the_tests_passes_with(option):
    names = "targets/test_processors", "targets/test_systems", "support/test_processes"
    chosen = "any_name or caches or numpy_finds or fresh_thread or eight_threads or ctrl_c"
    files = [f"tests/{name}.py" for name in names]
    ours = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    printed = command(ROOT / "scripts/test", option, *files, "-k", chosen, env=ours)
    assert b"5 passed" in printed


def _exported(path, target):
    f = staged.compile(lambda w, x: nn.relu(x @ w), target=target, precision="float16")
    staged.export(f, staged.freeze(W), X, path=path)


def _run_the_caller_in(page, folder, linked, *arguments, **options):
    source, *_ = re.findall(r"```c\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    binary = "#include <fcntl.h>\n__attribute__((constructor)) void without_text_mode(void) {"
    binary += "_setmode(0, _O_BINARY), _setmode(1, _O_BINARY); }"
    (folder / "main.c").write_text(source + binary)
    strict = "-static", "-Wall", "-Wextra", "-Werror"
    command("x86_64-w64-mingw32-gcc", *strict, "main.c", *linked, "-o", "main.exe", cwd=folder)
    start = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
    words = "xvfb-run", "-a", WINE, "-c", start, "main.exe", *arguments
    return command(*words, cwd=folder, **options)


@pytest.mark.parametrize("name", ["model.obj", "model.dll"])
def test_an_export_links_and_runs_on_windows(tmp_path, name):
    _exported(tmp_path / name, Target.cpu(system="windows", features="avx2", link_params=True))
    linked = "-fopenmp", name.replace(".dll", ".lib")
    printed = _run_the_caller_in("export.md", tmp_path, linked, input=X.tobytes())
    assert printed == np.maximum(X @ W, 0).tobytes()


def test_an_export_for_vulkan_finds_windows_s_loader(tmp_path):
    _exported(tmp_path / "model.c", "vulkan")
    X.tofile(tmp_path / "in")
    _run_the_caller_in("vulkan-export.md", tmp_path, ["model.c"], "model.weights", "in", "out")
    assert (tmp_path / "out").read_bytes() == np.maximum(X @ W, 0).tobytes()


def test_python_finds_windows_s_vulkan_loader():
    program = """if True:
        import numpy as np, staged
        f = staged.compile(lambda x: x @ x, target="vulkan", precision="float16")
        print(f(np.full((9, 9), 2, np.float32)).sum())
    """
    assert command("xvfb-run", "-a", WINE, "-c", program).split() == [b"2916.0"]
