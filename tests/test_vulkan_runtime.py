"""The Vulkan runtime, and the limits and traps of drivers."""

from dataclasses import replace

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import nn
from staged.errors import TargetError
from staged.runtime.vulkan import structs
from staged.runtime.vulkan.device import Owner
from staged.target import VulkanTarget
from tests.harness import assert_same, check, normal, run_python, small_integers


def test_validation_is_really_listening(device):
    Owner(device).create("Fence", structs.FenceCreateInfo(flags=0x40))
    assert "VUID-VkFenceCreateInfo-flags" in device.instance.messages.pop()


def test_memory_that_the_host_does_not_share_is_reached_by_copying(device, monkeypatch):
    monkeypatch.setattr(device, "shares_memory", False)
    w = small_integers(12, 20)
    f = staged.compile(lambda w, x: nn.relu(x @ w) @ w.T, target="vulkan", precision="float16")
    frozen = staged.freeze(w)
    for seed in range(3):
        x = small_integers(9, 12, seed=seed)
        assert_same(f(frozen, x), np.maximum(x @ w, 0) @ w.T)


def test_a_call_is_one_submission_and_uploads_no_weights(device, monkeypatch):
    f = staged.compile(lambda w, x: nn.softmax(x @ w) @ w, target="vulkan")
    args = staged.freeze(normal(16, 16)), normal(8, 16)
    expected, calls = f(*args), []
    for name in ("QueueSubmit", "AllocateMemory", "BeginCommandBuffer"):
        real = getattr(device.api, name)
        monkeypatch.setattr(device.api, name, lambda *a, n=name, f=real: (calls.append(n), f(*a)))
    assert_same(f(*args), expected)
    assert calls == ["QueueSubmit"]


def test_odd_narrow_and_boolean_shapes():
    halves, flags = normal(5, 3, dtype=np.float16), normal(4, 1, 1, 3) > 0
    check(lambda x, a, b: (x + 1, a + b), halves, normal(1, 1, 3, 3) > 0, flags, target="vulkan")


def test_a_large_launch_folds_its_grid():
    x = np.arange(52001 * 383, dtype=np.float32).reshape(52001, 383)
    compiled = staged.compile(lambda x: x + 1, target="vulkan").lower(x).compile()
    groups = compiled._current[1].code[0].groups
    assert max(groups) <= 65535 and groups[1] > 1
    np.testing.assert_array_equal(compiled(x), x + 1)


@pytest.mark.parametrize("width", [24, 23])
@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_tensor_larger_than_one_binding_is_split(device, width, precision):
    target = VulkanTarget(replace(device.profile, binding_bytes=2048))
    table, positions = small_integers(70, width), np.int32([0, 69, 21, 22, 43, 5])

    def f(table, positions):
        return table[positions] @ table.T, table + 1, table.at[positions].add(2)

    check(f, table, positions, target=target, precision=precision)


def test_activations_saturate():
    f = staged.compile(lambda x: (nn.gelu(x[:2]), nn.silu(x[2:])), target="vulkan")
    actual = f(np.float32([-13.24, 20.62, -100, 0, 100]))
    assert_same(actual, (np.float32([0, 20.62]), np.float32([0, 0, 100])), tolerance=1e-7)


@pytest.mark.parametrize(
    ("limits", "x", "message"),
    [
        ({"features": frozenset()}, normal(4, dtype=np.float64), "feature shaderFloat64"),
        ({"features": frozenset()}, normal(3, dtype=np.float16), "storageBuffer16BitAccess"),
        ({"bindings": 1}, normal(4), "2 bindings"),
        ({"loop_iterations": 10}, normal(1001), "loop iterations"),
    ],
)
def test_what_a_device_cannot_do_is_refused_by_name(device, limits, x, message):
    target = VulkanTarget(replace(device.profile, **limits))
    with pytest.raises(TargetError, match=f"{message}(?s:.*)snp.max"):
        staged.compile(lambda x: snp.max(x), target=target)(x)


def test_without_a_driver_lowering_works_and_a_call_says_how_to_install_one():
    program = """
        import numpy as np, staged
        f, x = staged.compile(lambda x: x + 1, target="vulkan"), np.ones(4, np.float32)
        print("OpFAdd" in f.lower(x).compile().as_text())
        try:
            f(x)
        except staged.errors.DeviceError as error:
            print(error)
    """
    done = run_python(program, VK_ICD_FILENAMES="/none", VK_DRIVER_FILES="/none")
    assert done.stdout.startswith("True\nno Vulkan driver was found"), done.stderr
    assert "apt-get install libvulkan1 mesa-vulkan-drivers" in done.stdout
