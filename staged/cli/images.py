"""Reads a photo the way that transformers does for microsoft/resnet-50."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.extras import optional_import

BUNDLED_PHOTO = Path(__file__).with_name("cat.jpg")
PHOTO_CREDIT = "Chelsea the cat, by Stefan van der Walt (CC0)"

_SIDE, _SIDE_BEFORE_CROP = 224, 256
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def read_image(path: str | Path) -> Any:
    """float32[1, 3, 224, 224]: upright, resized, cropped to its centre, and normalised."""
    images, operations = optional_import("PIL.Image"), optional_import("PIL.ImageOps")
    try:
        with images.open(path) as opened:
            image = operations.exif_transpose(opened)
            if image.mode.startswith("I"):  # Converting 16-bit grey would clip it.
                image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGB")
    except (OSError, ValueError, images.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(f"cannot read the image {path}: {cause}") from error
    size = [_SIDE_BEFORE_CROP * side // min(image.size) for side in image.size]
    left, top = ((side - _SIDE) // 2 for side in size)
    image = image.resize(size, images.Resampling.BICUBIC).crop(
        (left, top, left + _SIDE, top + _SIDE)
    )
    normalised = (np.asarray(image) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)
