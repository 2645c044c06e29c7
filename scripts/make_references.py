"""Writes tests/data/resnet50.npz: the logits that transformers gives with the trained weights.

    pip install torch transformers && python scripts/make_references.py

Only outputs are stored. The tests make the same inputs again, with `tests.resnet_inputs`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

ROOT = Path(__file__).parent.parent
REPOSITORY = "microsoft/resnet-50"


def main():
    sys.path.insert(0, str(ROOT))
    from staged.cli.images import BUNDLED_PHOTO
    from tests.resnet_inputs import INPUTS

    processor = transformers.ConvNextImageProcessorPil.from_pretrained(REPOSITORY)
    photo = processor(Image.open(BUNDLED_PHOTO), return_tensors="np")["pixel_values"]
    inputs = {name: make() for name, make in INPUTS.items()}
    np.testing.assert_allclose(inputs["photo"], photo, atol=1e-6)

    model = transformers.ResNetForImageClassification.from_pretrained(REPOSITORY).eval()
    with torch.no_grad():
        logits = {name: model(torch.from_numpy(x)).logits.numpy() for name, x in inputs.items()}
    made_with = f"transformers {transformers.__version__}, torch {torch.__version__}"
    np.savez_compressed(ROOT / "tests/data/resnet50.npz", made_with=made_with, **logits)


if __name__ == "__main__":
    main()
