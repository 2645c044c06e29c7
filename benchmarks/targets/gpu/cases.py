"""Every case, in the order in which they run: those that tell us most come first."""

from benchmarks.lower.shapes import CONVS, MATMULS, conv_title
from benchmarks.support.tables import spelled
from benchmarks.targets.gpu import layers, models
from benchmarks.targets.gpu.checks import arithmetic, runtime, schedules
from benchmarks.targets.gpu.records import Case

_PRECISIONS = "float32", "float16"
_PROFILES = "desktop", "mobile", "minimum"
_TIMED_SECONDS = 120
_WITHOUT_MATRICES = {"options": {"cooperative_matrices": False}, "needs": "cooperative_matrices"}
_SQUARE = (1024,) * 3


def _check(run, *arguments, variant=None, **settings):
    words = "check", run.__name__.replace("_", " "), *arguments
    return Case(" ".join(words) + (f", {variant}" if variant else ""), run, arguments, **settings)


def _kernel_checks(**settings):
    for precision in _PRECISIONS:
        yield _check(schedules.products, precision, **settings)
    yield _check(schedules.integer_products, **settings)
    for run in schedules.reductions, runtime.range_guard, schedules.indexing, schedules.sorting:
        yield _check(run, **settings)


def _checks():
    yield _check(arithmetic.first)
    yield from _kernel_checks()
    yield _check(schedules.products, "float16", variant="no matrices", **_WITHOUT_MATRICES)
    yield from map(_check, (arithmetic.float16, arithmetic.special_values))
    yield from map(_check, (arithmetic.transcendentals, arithmetic.integers))
    yield from map(_check, (runtime.control_flow, runtime.memory))
    yield _check(runtime.memory, variant="staging", options={"staging": True}, needs="vulkan")
    yield _check(arithmetic.float64, needs="float64")
    for profile in _PROFILES:
        yield from _kernel_checks(variant=profile, options={"profile": profile})
    for run in arithmetic.float16, arithmetic.integers:  # Emulated in 32-bit words.
        yield _check(run, variant="minimum", options={"profile": "minimum"})


def _timed(title, run, *arguments, precisions=_PRECISIONS, variant=None, **settings):
    for precision in precisions:
        name = f"time {title} {precision}" + (f", {variant}" if variant else "")
        yield Case(name, run, (*arguments, precision), timeout=_TIMED_SECONDS, **settings)


def _matmul(sizes, **settings):
    return _timed(f"matmul {spelled(sizes)}", layers.matmul, sizes, **settings)


def _conv(batch, sizes, **settings):
    return _timed(f"{conv_title(*sizes)}, batch {batch}", layers.conv, batch, sizes, **settings)


def _attention(shape, is_causal, **settings):
    title = f"{'causal ' * is_causal}attention {spelled(shape)}"
    return _timed(title, layers.attention, shape, is_causal, **settings)


def _model(name, batch=1, **settings):
    return _timed(f"model {name}, batch {batch}", models.model, name, batch, **settings)


def _timings():
    yield Case("time call", layers.call)
    yield from _matmul(_SQUARE)
    yield from _conv(1, CONVS[2])
    yield from _attention((1, 128, 12, 64), False)
    yield Case("time softmax 4096 x 1024", layers.softmax, ((4096, 1024),))
    for name in "resnet50", "bert":
        yield from _model(name)
    # Smaller layers leave a large card idle. These could trip a small one's watchdog.
    yield from _matmul((4096,) * 3, needs="discrete")
    yield from _conv(32, CONVS[3], needs="discrete")
    yield from _attention((8, 512, 12, 64), False, needs="discrete")
    # These show whether the rules choose the right schedule.
    yield from _matmul(_SQUARE, precisions=["float16"], variant="no matrices", **_WITHOUT_MATRICES)
    yield from _matmul(_SQUARE, variant="mobile", options={"profile": "mobile"})
    yield from _matmul(_SQUARE, variant="tuned", options={"tune": True}, needs="vulkan")
    for name in "minilm", "gpt2", "t5_encoder", "ssd_mobilenet_v2", "detr":
        yield from _model(name)
    yield from _attention((1, 1024, 12, 64), True)
    for sizes in (1, 768, 3072), *MATMULS:
        yield from _matmul(sizes)
    for sizes in CONVS[:2] + CONVS[3:]:
        yield from _conv(1, sizes)
    for name in "resnet50", "bert":
        yield from _model(name, 8, needs="discrete")


CASES = [*_checks(), *_timings()]
