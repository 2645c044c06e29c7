"""Finds the sentence that is closest in meaning to the first, with MiniLM in float16."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import staged
import staged.numpy as snp

SENTENCES = ["The cat sleeps on the sofa.", "Shares fell sharply.", "A kitten naps on the couch."]

model = staged.models.load("minilm")
tokenizer = Tokenizer.from_file(
    hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
)


@staged.compile(precision="float16")
def similarities(params, ids, mask):
    pooled = snp.mean(model.apply(params, ids, mask), 1, where=mask[..., None] != 0)
    unit = pooled / snp.linalg.norm(pooled, axis=-1, keepdims=True)
    return unit[1:] @ unit[0]


encodings = tokenizer.encode_batch(SENTENCES)  # This tokenizer pads them to one length.
ids, mask = np.array([e.ids for e in encodings]), np.array([e.attention_mask for e in encodings])
scores = similarities(staged.freeze(model.params), ids, mask)
for score, sentence in zip(scores, SENTENCES[1:], strict=True):
    print(f"{score:5.2f}  {sentence}")
print("Closest:", SENTENCES[1 + scores.argmax()])
