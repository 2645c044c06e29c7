"""Every shader that a test compiles goes through spirv-val, and runs under validation."""

import gc
import itertools
import os
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from staged.errors import TargetError
from staged.lower.spirv.module import Module
from staged.runtime.vulkan import structs, system
from tests import cpu_only
from tests.harness import EXAMPLES, PROFILE, tool
from tests.targets.imitation import imitate

# Tests change the compiler's rules and watch its work. Those of the cache give it a folder.
os.environ["STAGED_CACHE_DIR"] = "off"
# JAX runs each of its programs once, on a few numbers.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile(
    PROFILE,
    max_examples=EXAMPLES,
    derandomize=PROFILE == "quick",
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    print_blob=True,
)
settings.load_profile(PROFILE)
if PROFILE == "quick":  # Lavapipe then compiles a third faster. Mesa's own optimiser still runs.
    os.environ.setdefault("GALLIVM_PERF", "nopt")


def pytest_addoption(parser):
    parser.addoption("--cpu", action="store_true", help="only the tests that need just Python")


def pytest_configure(config):
    if config.getoption("cpu"):
        cpu_only.choose()


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config):
    """OpenCL's long tests load 30,000 kernels, and under PoCL 3.1 a process holds 16,000."""
    is_quick = config.getoption("cpu") or "not long" in config.getoption("markexpr")
    return None if is_quick else 4


def pytest_ignore_collect(collection_path):
    return (cpu_only.is_chosen and cpu_only.names_another_target(collection_path.name)) or None


def pytest_collection_modifyitems(config, items):
    if cpu_only.is_chosen:
        config.hook.pytest_deselected(items=list(filter(cpu_only.is_left_out, items)))
        items[:] = itertools.filterfalse(cpu_only.is_left_out, list(items))


def pytest_collection_finish():
    """With JAX and every test in memory, the collector would take an eighth of the time."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test of float64 cannot apply to a device without it. Mixed tests use `dtypes_on`."""
    try:
        return (yield)
    except TargetError as error:
        if "shaderFloat64" in str(error) and not system.find_device(0).profile.float64:
            pytest.skip("the device has no float64")
        raise


@pytest.fixture(scope="session")
def messages():
    """Without a driver or the validation layers this raises, and the tests fail."""
    if cpu_only.is_chosen:
        return []
    on_gpu = os.environ.get("VALIDATE") == "gpu"
    checks = structs.VALIDATE_ON_GPU if on_gpu else structs.VALIDATE_SYNCHRONIZATION
    return system.start([checks]).instance.messages


@pytest.fixture
def device():
    return system.open_device().device


@pytest.fixture
def spy(device, monkeypatch):
    """Lists the calls of these Vulkan functions from now on, with their arguments."""

    def start(*names):
        calls = []
        for name in names:
            real = getattr(device.api, name)
            monkeypatch.setattr(
                device.api, name, lambda *a, n=name, f=real: (calls.append((n, *a)), f(*a))[1]
            )
        return calls

    return start


@pytest.fixture(autouse=True)
def validated(messages, monkeypatch):
    unchecked = Module.binary

    def binary(module):
        words = unchecked(module)
        command = [tool("spirv-val"), "--target-env", "vulkan1.1", "-"]
        done = subprocess.run(command, input=words, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        return words

    monkeypatch.setattr(Module, "binary", binary)
    if os.environ.get("VULKAN_IMITATE"):
        imitate(monkeypatch)
    yield
    heard, messages[:] = list(messages), []
    assert heard == []
