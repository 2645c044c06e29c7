"""Writes tests/data/*.npz: the outputs that transformers gives with the trained weights.

    pip install torch torchvision timm transformers && python scripts/make_references.py

Only outputs are stored. The tests make the same inputs again, with `tests.*_inputs`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

ROOT = Path(__file__).parent.parent
REPOSITORY = "microsoft/resnet-50"


def resnet():
    sys.path.insert(0, str(ROOT))
    from staged.cli.images import BUNDLED_PHOTO
    from tests.models.resnet_inputs import INPUTS

    processor = transformers.ConvNextImageProcessorPil.from_pretrained(REPOSITORY)
    photo = processor(Image.open(BUNDLED_PHOTO), return_tensors="np")["pixel_values"]
    inputs = {name: make() for name, make in INPUTS.items()}
    np.testing.assert_allclose(inputs["photo"], photo, atol=1e-6)

    model = transformers.ResNetForImageClassification.from_pretrained(REPOSITORY).eval()
    with torch.no_grad():
        logits = {name: model(torch.from_numpy(x)).logits.numpy() for name, x in inputs.items()}
    made_with = f"transformers {transformers.__version__}, torch {torch.__version__}"
    np.savez_compressed(ROOT / "tests/data/resnet50.npz", made_with=made_with, **logits)


def language_models():
    from tests.models.text_inputs import PROMPT, SAMPLED_LOGITS, padded_batch

    ids, mask = map(torch.from_numpy, padded_batch())
    outputs = {}
    for name, repository in [
        ("bert", "google-bert/bert-base-uncased"),
        ("minilm", "sentence-transformers/all-MiniLM-L6-v2"),
    ]:
        model = transformers.AutoModel.from_pretrained(repository).eval()
        outputs[name] = model(ids, mask).last_hidden_state.numpy()[..., ::4]
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    outputs["gpt2"] = model(ids).logits.numpy()[..., SAMPLED_LOGITS]
    generated = model.generate(torch.tensor([PROMPT]), max_new_tokens=32, do_sample=False)
    np.savez_compressed(ROOT / "tests/data/text.npz", greedy=generated[0, len(PROMPT) :], **outputs)


def t5_and_detr():
    from tests.models.resnet_inputs import INPUTS
    from tests.models.text_inputs import t5_batch

    model = transformers.T5EncoderModel.from_pretrained("google/flan-t5-small").eval()
    outputs = {"t5": model(*map(torch.from_numpy, t5_batch())).last_hidden_state[..., ::4]}
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    for name, make in INPUTS.items():
        found = model(torch.from_numpy(make()))
        outputs.update(
            {f"{name} logits": found.logits[..., ::4], f"{name} boxes": found.pred_boxes}
        )
    np.savez_compressed(ROOT / "tests/data/t5_detr.npz", **outputs)


def smollm2():
    from tests.models.text_inputs import SAMPLED_LOGITS, SMOLLM2, SMOLLM2_PROMPT, smollm2_ids

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).eval()
    logits = model(torch.from_numpy(smollm2_ids())).logits.numpy()
    prompt = torch.tensor([SMOLLM2_PROMPT])
    greedy = model.generate(prompt, max_new_tokens=300, do_sample=False, eos_token_id=[])
    np.savez_compressed(
        ROOT / "tests/data/smollm2.npz",
        logits=logits[:, ::8, SAMPLED_LOGITS],
        greedy=greedy[0].numpy(),
    )


if __name__ == "__main__":
    resnet()
    with torch.no_grad():
        language_models()
        t5_and_detr()
        smollm2()
