"""The inputs for which tests/data/resnet50.npz holds transformers' logits."""

import numpy as np

from staged.cli.images import BUNDLED_PHOTO, read_image


def odd_batch():
    photo = read_image(BUNDLED_PHOTO)[0]
    return np.stack([photo[:, top : top + 75, 60:161] for top in (20, 70, 120)])


INPUTS = {"photo": lambda: read_image(BUNDLED_PHOTO), "odd_batch": odd_batch}
