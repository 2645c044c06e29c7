"""Vulkan's devices, memory, barriers and faults."""

import gc
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import DeviceError, TargetError
from staged.runtime.gpu import watchdog
from staged.runtime.gpu.sizing import Sizing
from staged.runtime.vulkan import loader, structs, system, transfers
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.device import Owner
from staged.runtime.vulkan.memory import Allocator, Use, memory_types
from staged.runtime.vulkan.pipelines import Dispatches
from staged.runtime.vulkan.transfers import DeviceMemory
from tests.harness import assert_same, check, normal, run_python, small_integers

pytestmark = pytest.mark.each_driver
each_memory = pytest.mark.parametrize("staging", [False, True], ids=["mapped", "staged"])


def failing(name, result):
    return lambda *arguments: loader.check(result, SimpleNamespace(__name__=f"vk{name}"))


def test_validation_is_really_listening(device, messages):
    Owner(device).create("Fence", structs.FenceCreateInfo(flags=0x40))
    assert "VUID-VkFenceCreateInfo-flags" in messages.pop()


def test_devices_are_listed_and_chosen():
    *vulkan, cpu, hexagon = (x for x in staged.devices() if x.platform != "opencl")
    assert (hexagon.platform, hexagon.target) == ("hexagon", Target.hexagon())
    assert (cpu.platform, cpu.target) == ("cpu", Target.cpu())
    for index, device in enumerate(vulkan):
        assert device.target == Target.vulkan(index)
        assert device.limits["shared_bytes"] >= 16384 and device.limits["bindings"] >= 4
        assert 256 % device.limits["offset_alignment"] == 0
        check(lambda x: x + 1, normal(3), target=Target.vulkan(device.name[:6].upper()))
    listed = run_python("-m", "staged", "devices").stdout
    assert f"vulkan 0: {vulkan[0].name}" in listed and f"cpu: {cpu.name}" in listed


def test_the_best_kind_of_device_comes_first():
    kinds = ["software", "integrated", "other", "discrete", "integrated"]
    ranked = system.ranked([SimpleNamespace(kind=kind, at=at) for at, kind in enumerate(kinds)])
    assert [device.at for device in ranked] == [3, 1, 4, 2, 0]


@pytest.mark.parametrize("choice", [99, "no such card"])
def test_a_device_that_is_not_there(device, choice):
    with pytest.raises(DeviceError, match=f"no Vulkan device {choice!r}") as caught:
        staged.compile(lambda x: x + 1, target=Target.vulkan(choice))(1.0)
    assert f"0: {device.name}" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": -1}, "neither an index nor a name"),
        ({"device": True}, "neither an index nor a name"),
        ({"profile": "console"}, "unknown Vulkan profile"),
        ({"profile": []}, "unknown Vulkan profile"),
        ({"int128": False}, "unknown Vulkan limit"),
        ({"int64": 0}, "neither True nor False"),
        ({"tune": "yes"}, "neither True nor False"),
        ({"bindings": 3}, "at least 4"),
        ({"offset_alignment": 48}, "power of two"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(TargetError, match=message):
        Target.vulkan(**options)


@pytest.mark.parametrize(
    ("platform", "tried"),
    [("win32", "vulkan-1.dll"), ("darwin", "libMoltenVK.dylib"), ("linux", "libvulkan.so.1")],
)
def test_the_loader_is_sought_by_each_system_s_names(monkeypatch, platform, tried):
    names = []

    def missing(name):
        names.append(name)
        raise OSError(name)

    monkeypatch.setattr(loader, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(loader.ctypes, "CDLL", missing)
    with pytest.raises(DeviceError, match="no Vulkan driver was found"):
        loader.Loader()
    assert tried in names


def test_without_a_driver_lowering_works_and_a_call_says_how_to_install_one():
    program = """
        import numpy as np, staged
        target, x = staged.Target.vulkan(tune=True), np.ones((8, 8), np.float32)
        f = staged.compile(lambda x: x @ x + 1, target=target)
        print("OpFAdd" in f.lower(x).compile().as_text(), staged.devices()[0].platform)
        try:
            f(x)
        except staged.errors.DeviceError as error:
            print(error)
    """
    done = run_python(program, VK_ICD_FILENAMES="/none", VK_DRIVER_FILES="/none")
    assert done.stdout.startswith("True cpu\nno Vulkan driver was found"), done.stderr
    assert "apt-get install libvulkan1 mesa-vulkan-drivers" in done.stdout


# Memory


def test_staging_keeps_shaders_off_mapped_memory(spy, monkeypatch):
    w, target, copies = small_integers(12, 20), Target.vulkan(staging=True), spy("CmdCopyBuffer")
    f = staged.compile(lambda w, x: nn.relu(x @ w) @ w.T, target=target, precision="float16")
    frozen, bound, bind = staged.freeze(w), [], Dispatches._descriptor_set
    monkeypatch.setattr(Dispatches, "_descriptor_set", lambda *a: (bound.append(a[2]), bind(*a))[1])
    for seed in range(3):
        x = small_integers(9, 12, seed=seed)
        assert_same(f(frozen, x), np.maximum(x @ w, 0) @ w.T)
    mapped = {block.handle for block in system.open_device().blocks if block.is_mapped}
    used = {span.block.handle for spans in bound for span in spans}
    assert copies and used and mapped.isdisjoint(used)


@each_memory
def test_a_call_is_one_submission_and_uploads_no_weights(spy, staging):
    def layers(w, x):
        return staged.fori_loop(0, 5, lambda _, x: nn.softmax(x @ w), x)

    f = staged.compile(layers, target=Target.vulkan(staging=staging))
    args = staged.freeze(normal(16, 16)), normal(8, 16)
    expected, calls = f(*args), spy("QueueSubmit", "AllocateMemory", "BeginCommandBuffer")
    assert_same(f(*args), expected)
    assert [name for name, *_ in calls] == ["QueueSubmit"]


def test_weights_that_take_turns_each_keep_their_sizes(monkeypatch):
    f = staged.compile(lambda w, x: x @ w, target="vulkan", shapes=(None, "rows<=64, _"))
    turns = [
        (staged.freeze(small_integers(4, 3, seed=rows)), small_integers(rows, 4)) for rows in (5, 9)
    ]
    for w, x in turns:
        f(w, x)
    monkeypatch.delattr(Sizing, "_evaluated")
    for w, x in turns:
        assert_same(f(w, x), x @ np.asarray(w))


def test_a_donated_cache_stays_on_the_device(spy):
    def step(cache, at, row):
        cache = cache.at[at].set(row)
        return cache, cache.sum(0)

    f = staged.compile(step, target=Target.vulkan(staging=True), donate_argnums=0)
    cache, rows = np.zeros((4096, 8), np.float32), small_integers(5, 8)
    cache, _ = f(cache, 0, rows[0])
    calls = spy("QueueSubmit", "CmdCopyBuffer")
    for at in range(1, 5):
        cache, total = f(cache, at, rows[at])
    assert [name for name, *_ in calls] == ["QueueSubmit"] * 4
    assert_same((total, np.asarray(cache)[:5]), (rows.sum(0), rows))


@each_memory
def test_memory_that_is_not_coherent_is_flushed(device, monkeypatch, spy, staging):
    types = [(f & ~structs.MEMORY_HOST_COHERENT, size) for f, size in device.physical.memory_types]
    monkeypatch.setattr(device.physical, "memory_types", types)
    monkeypatch.setitem(system.start().opened, device.physical, DeviceMemory(device))
    f = staged.compile(lambda w, x: x * w, target=Target.vulkan(staging=staging))
    calls = spy("FlushMappedMemoryRanges", "QueueSubmit", "InvalidateMappedMemoryRanges")
    assert_same(f(staged.freeze(normal(5)), normal(5)), normal(5) ** 2)
    weights, call = ["Flush", "Queue"] if staging else ["Flush"], ["Flush", "Queue", "Inval"]
    assert [name[:5] for name, *_ in calls] == weights + call


@pytest.mark.parametrize(("shares_memory", "best"), [(False, [2, 4, 4]), (True, [2, 1, 4])])
def test_an_amd_gpu_s_memory_types(shares_memory, best):
    local, visible, coherent, cached = 1, 2, 4, 8
    flags = [0, local | visible | coherent, local, visible | coherent, visible | coherent | cached]
    physical = SimpleNamespace(shares_memory=shares_memory, memory_types=[(f, 99) for f in flags])
    needs = SimpleNamespace(memoryTypeBits=31, size=9)
    assert [memory_types(physical, needs, use)[0] for use in Use] == best


def test_weights_go_up_through_one_staging_buffer(device, monkeypatch, spy):
    monkeypatch.setattr(transfers, "_STAGING_BYTES", 1 << 16)
    monkeypatch.setitem(system.start().opened, device.physical, DeviceMemory(device))
    weights = [normal(50, 50, seed=seed) for seed in range(30)] + [normal(50, 701)]
    f = staged.compile(lambda ws, x: [x * w.T for w in ws], target=Target.vulkan(staging=True))
    calls = spy("AllocateMemory", "QueueSubmit")
    assert_same(f(staged.freeze(weights), 2.0), [2 * w.T for w in weights])
    names = [name for name, *_ in calls]
    assert names.count("AllocateMemory") == len(Use)
    assert names.count("QueueSubmit") <= 2 + sum(w.nbytes + 256 for w in weights) // (1 << 16)
    large = staged.device_put(weights[-1].T, Target.vulkan(staging=True))
    assert_same(np.asarray(large), weights[-1].T)


def test_a_full_heap_gives_way_to_the_next(device, monkeypatch):
    real, tried = device.api.AllocateMemory, []
    (flags, size), *_ = device.physical.memory_types

    def allocate(handle, wanted, *others):
        tried.append(wanted._obj.memoryTypeIndex)
        return (failing("AllocateMemory", -2) if tried[-1] else real)(handle, wanted, *others)

    monkeypatch.setattr(device.physical, "memory_types", [(flags & ~1, size), (flags, size)])
    monkeypatch.setattr(device.api, "AllocateMemory", allocate)
    needs = device.api.GetBufferMemoryRequirements
    monkeypatch.setattr(
        device.api,
        "GetBufferMemoryRequirements",
        lambda *a: (needs(*a), setattr(a[2]._obj, "memoryTypeBits", 3)),
    )
    monkeypatch.setitem(system.start().opened, device.physical, DeviceMemory(device))
    check(lambda x: x + 1, normal(5), target="vulkan")
    assert tried[0] == 1 and tried[-1] == 0


def test_buffers_share_blocks_and_never_overlap(device):
    allocator, random, alive = Allocator(device), np.random.default_rng(0), []
    for _ in range(3000):
        alive.append(allocator.buffer(int(random.integers(1, 9000)), Use.NONE))
        if random.random() < 0.4:
            alive.pop(random.integers(len(alive)))
    assert allocator.bytes_in_use == sum(buffer.nbytes for buffer in alive)
    spans = sorted((id(b.block), b.start, b.start + b.nbytes) for b in alive)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))
    assert len(allocator.blocks) <= 3
    alive.clear()
    assert allocator.blocks == [] and allocator.bytes_in_use == 0


def test_narrowed_weights_take_half_the_memory_and_give_it_back():
    allocator, weights, x = system.open_device(), normal(1024, 1024), normal(4, 1024)
    for precision, nbytes in ("float32", weights.nbytes), ("float16", weights.nbytes // 2):
        gc.collect()
        before, owners = allocator.bytes_in_use, len(allocator.device.owned)
        f, w = (
            staged.compile(snp.matmul, target="vulkan", precision=precision),
            staged.freeze(weights),
        )
        f(x, w)
        assert nbytes <= allocator.bytes_in_use - before <= 1.03 * nbytes
        del f, w
        gc.collect()
        assert (allocator.bytes_in_use, len(allocator.device.owned)) == (before, owners)


def test_barriers_stand_only_between_overlapping_ranges(device, spy):
    buffer, commands = system.open_device().buffer(4096, Use.NONE), Commands(device)
    barriers, counts = spy("CmdPipelineBarrier"), []
    for source, destination in (0, 1), (0, 2), (1, 3), (4, 5), (6, 4), (7, 4):
        commands.copy(buffer.span(256 * source, 256), buffer.span(256 * destination, 256))
        counts.append(len(barriers))
    commands.finish_recording()
    commands.run()
    assert counts == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("has_clock", [True, False])
def test_a_profile_reads_the_device_s_clock(device, monkeypatch, spy, has_clock):
    if not has_clock:
        monkeypatch.setattr(device.physical, "timestamp_bits", 0)
    stamps, f = spy("CmdWriteTimestamp"), staged.compile(lambda x: x.sum(0) + 1, target="vulkan")
    (kernel,) = staged.profile(f, normal(64, 64)).kernels
    assert kernel.seconds > 0 and bool(stamps) == has_clock


# Faults


@pytest.mark.parametrize("shapes", [None, ("n<=700, _", None)])
def test_long_work_is_cut_into_short_submissions(device, monkeypatch, spy, shapes):
    def layers(x, w):
        return snp.abs(x @ w).sum(1), x[:2] + 1

    budget, w = 1 << 20, small_integers(64, 64)
    monkeypatch.setitem(watchdog.MOST_WORK, device.physical.kind, budget)
    f = staged.compile(layers, target="vulkan", shapes=shapes)
    calls = spy("QueueSubmit", "CmdDispatchBase")
    for rows in 3, 600, 513:
        x, calls[:] = small_integers(rows, 64), []
        assert_same(f(x, w), (np.abs(x @ w).sum(1), x[:2] + 1))
        names = [name for name, *_ in calls]
        assert 1 <= names.count("QueueSubmit") / (1 + 2 * rows * w.size // budget) <= 2
        assert ("CmdDispatchBase" in names) == (rows > 3)
    assert all(kernel.seconds > 0 for kernel in staged.profile(f, x, w).kernels)


def test_launches_of_few_long_invocations_count_for_their_length():
    narrow = watchdog.Cost(work=2**23, steps=watchdog.MOST_STEPS // 4, groups=(1, 1, 1))
    assert list(map(len, watchdog.submissions([narrow] * 9, 2**36))) == [4, 4, 1]


@pytest.mark.parametrize("profile", [None, "minimum"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: snp.full(2**31, x, snp.uint8),
        lambda x: snp.full((2**16, 2**15), x, bool),
        lambda x: (snp.arange(2**16)[:, None] * x < snp.arange(2**15 + 1)).astype(snp.int8),
    ],
)
def test_too_many_elements_are_refused(function, profile):
    f = staged.compile(function, target=Target.vulkan(profile=profile))
    with pytest.raises(TargetError, match=r"elements in one tensor.* allows 2,147,483,647"):
        f(1)


def test_running_out_of_memory_loses_nothing(device, monkeypatch):
    f, x = staged.compile(lambda x: x + 1, target="vulkan"), np.ones(2**24 + 1, np.float32)
    with monkeypatch.context() as patch:
        patch.setattr(device.api, "AllocateMemory", failing("AllocateMemory", -2))
        with pytest.raises(DeviceError, match=r"out of memory: 67,\d+,\d+ bytes are needed"):
            f(x)
    assert (f(x) == 2).all()


def test_an_array_that_no_allocation_can_hold(device, monkeypatch):
    monkeypatch.setattr(device.physical, "largest_allocation", 2**26)
    with pytest.raises(DeviceError, match="one allocation can hold 67,108,864"):
        staged.compile(lambda x: snp.full(2**24 + 1, x), target="vulkan")(1.0)


def test_a_lost_device_is_opened_again(device, monkeypatch):
    f = staged.compile(lambda w, x: x @ w, target="vulkan")
    grow = staged.compile(lambda x: x + 1, target="vulkan", donate_argnums=0)
    args = staged.freeze(small_integers(8, 8)), small_integers(4, 8)
    expected, resident = f(*args), grow(normal(4))
    with monkeypatch.context() as patch:
        patch.setattr(device.api, "QueueSubmit", failing("QueueSubmit", -4))
        with pytest.raises(DeviceError, match="was lost"):
            f(*args)
    assert_same(f(*args), expected)
    for use in np.asarray, grow:
        with pytest.raises(DeviceError, match="DeviceArrays on it are gone"):
            use(resident)


@pytest.mark.parametrize("ending", ["pass", "raise SystemExit(3)"])
def test_everything_is_released_at_exit(ending):
    program = f"""
        import atexit
        atexit.register(lambda: print(len(device.owned), device.is_lost, messages))
        import numpy as np, staged
        from staged.runtime.vulkan import structs, system
        messages = system.start([structs.VALIDATE_SYNCHRONIZATION]).instance.messages
        f = staged.compile(lambda x, w: x @ w, target="vulkan", donate_argnums=0)
        w = staged.freeze(np.ones((8, 8), np.float32))
        kept, device = f(np.ones((8, 8), np.float32), w), system.open_device().device
        {ending}
    """
    done = run_python(program)
    assert (done.stdout, done.stderr) == ("0 True []\n", "")
    assert done.returncode == (0 if ending == "pass" else 3)
