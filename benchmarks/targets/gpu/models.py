"""Timed cases: the bundled models with seeded weights, checked against the same code on NumPy."""

import functools

import numpy as np

import staged
from benchmarks.targets.gpu.comparing import within
from benchmarks.targets.gpu.records import Status

_SAME_BOX = 0.01  # As a share of the image's side.
_LEAST_PAIRED = 0.9


@functools.lru_cache(1)  # The next case is the same model in the other precision.
def _prepared(name, batch):
    model = staged.models.load(name, seed=0)
    if name == "t5_encoder":
        # T5 does not scale its attention scores, as its trained queries are small. Seeded ones
        # are not, and would magnify rounding far beyond the tolerances on any target.
        for layer in model.params["layers"]:
            layer["q"] = layer["q"] / 8
    inputs = model.example_inputs()
    if batch > 1:
        shapes = {model.input_names[0]: (batch, *inputs[0].shape[1:])}
        inputs = model.example_inputs(shapes)
    return model, inputs, model.apply(model.params, *inputs)


def _compare_detections(trial, label, found, expected, judge):
    """Pairs SSD's detections by class and box, and holds the pairs to the usual tolerance.

    Rounding may swap two close scores, or tip an overlap across the threshold, which changes the
    order and a few of the members.
    """
    (boxes, classes, scores), (true_boxes, true_classes, true_scores) = (
        [x[0, : count[0]] for x in arrays] for *arrays, count in (found, expected)
    )
    gaps = np.abs(boxes[:, None] - true_boxes).max(-1)
    gaps = np.where(classes[:, None] == true_classes, gaps, np.inf)
    theirs = np.flatnonzero(gaps.min(0, initial=np.inf) <= _SAME_BOX)
    ours = gaps[:, theirs].argmin(0) if len(theirs) else theirs
    paired, total = len(set(ours)), max(gaps.shape)
    status = Status.RIGHT if paired >= _LEAST_PAIRED * total > 0 else Status.WRONG
    trial.record(f"{label}, detections paired", status, f"{paired} of {total}")
    if paired:
        trial.compare(f"{label}, boxes", boxes[ours], true_boxes[theirs], judge)
        trial.compare(f"{label}, scores", scores[ours], true_scores[theirs], judge)


def model(trial, name, batch, precision):
    trial.step("the reference on NumPy")
    model, inputs, expected = _prepared(name, batch)

    def verify(label, found):
        if name == "ssd_mobilenet_v2":
            _compare_detections(trial, label, found, expected, within(precision))
        else:
            trial.compare(label, found, expected, within(precision))

    trial.measure(model.apply, (staged.freeze(model.params), *inputs), precision, verify)
