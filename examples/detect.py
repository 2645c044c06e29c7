"""Draws DETR's boxes on a photo: python detect.py [OUTPUT [PHOTO]]"""

import sys
from importlib.resources import files

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import staged
from staged import nn

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CAT = files("staged.cli") / "cat.jpg"

model = staged.models.load("detr")


@staged.compile(precision="float16")
def detect(params, pixels):
    """Each query's score, label, and box as shares of the photo: left, top, right and bottom."""
    found = model.apply(params, ((pixels / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None])
    logits, boxes = (x[0] for x in found)
    chances = nn.softmax(logits)[:, :-1]  # The last class is "no object".
    corners = boxes[:, [0, 1, 0, 1]] + boxes[:, [2, 3, 2, 3]] * np.float32([-0.5, -0.5, 0.5, 0.5])
    return chances.max(-1), chances.argmax(-1), corners


def draw(output="boxes.png", path=CAT):
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    pixels = np.asarray(ImageOps.contain(photo, (800, 800)), np.float32)
    canvas = ImageDraw.Draw(photo)
    for score, label, box in zip(*detect(staged.freeze(model.params), pixels), strict=True):
        if score > 0.8:
            corners, text = (box * (photo.size * 2)).tolist(), f"{model.labels[label]} {score:.2f}"
            canvas.rectangle(corners, outline="red", width=3)
            canvas.text((corners[0] + 6, corners[1] + 4), text, "red")
            print(text, "at", [round(x) for x in corners])
    photo.save(output)


if __name__ == "__main__":
    draw(*sys.argv[1:])
