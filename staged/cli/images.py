"""Reads a photo the way that transformers does for microsoft/resnet-50."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.support.extras import optional_import

BUNDLED_PHOTO = Path(__file__).with_name("cat.jpg")
PHOTO_CREDIT = "Chelsea the cat, by Stefan van der Walt (CC0)"

_SIDE, _SIDE_BEFORE_CROP = 224, 256
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
#: The most that is kept of the long side, in short sides. The crop takes less than one.
_LONGEST_RATIO = 16
#: The usual values of white in an image of floats or wide integers.
_WHITES = 1, 255, 65535
#: The grey levels that may lie behind a transparent image, and how near a level hides a pixel.
_BACKGROUNDS, _LEAST_CONTRAST = (255, 0, 128), 64


def read_image(path: str | Path) -> Any:
    """float32[1, 3, 224, 224]: upright, resized, cropped to its centre, and normalised."""
    images, operations = optional_import("PIL.Image"), optional_import("PIL.ImageOps")
    try:
        with _quietly(), images.open(path) as opened:
            image = operations.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these to 0..255.
            image = _in_8_bits(image, images)
        if image.has_transparency_data:
            image = _on_a_background(image.convert("RGBA"), images)
        image = image.convert("RGB")
    except Exception as error:  # Pillow's decoders raise errors of all kinds for a damaged file.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ArgumentError(f"cannot read the image {path}: {cause}") from error
    # Resized whole, a thin strip would take gigabytes.
    x, y = (max(side - _LONGEST_RATIO * min(image.size), 0) // 2 for side in image.size)
    if x or y:
        image = image.crop((x, y, image.width - x, image.height - y))
    size = [_SIDE_BEFORE_CROP * side // min(image.size) for side in image.size]
    left, top = ((side - _SIDE) // 2 for side in size)
    image = image.resize(size, images.Resampling.BICUBIC).crop(
        (left, top, left + _SIDE, top + _SIDE)
    )
    normalised = (np.asarray(image) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)


@contextmanager
def _quietly() -> Iterator[None]:
    """Before a decoder fails, Pillow may warn, and libtiff writes to stderr's descriptor itself."""
    stderr = os.dup(2)
    try:
        with warnings.catch_warnings(action="ignore"), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _in_8_bits(image: Any, images: Any) -> Any:
    """White is a usual value if the brightest pixel is near one, and otherwise is that pixel."""
    values = np.asarray(image)
    if not (values.min() >= 0 and np.isfinite(brightest := float(values.max()))):
        raise ValueError("some of its pixels are negative, infinite or NaN")
    white = next((w for w in _WHITES if w / 8 < brightest <= w), brightest or 1)
    grey = images.fromarray(np.minimum(values * np.float64(256 / white), 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(images.fromarray(values != image.info["transparency"]))
    return grey


def _on_a_background(image: Any, images: Any) -> Any:
    """An RGBA image on white, black or grey: whichever hides the fewest of its visible pixels."""
    alpha = image.getchannel("A")
    if not (most := alpha.getextrema()[1]):
        raise ValueError("it is wholly transparent")
    counts = np.array(image.convert("L").histogram(alpha.point(lambda a: int(2 * a > most))))
    level = min(_BACKGROUNDS, key=lambda b: counts[abs(np.arange(256) - b) < _LEAST_CONTRAST].sum())
    return images.alpha_composite(images.new("RGBA", image.size, (level,) * 3), image)
