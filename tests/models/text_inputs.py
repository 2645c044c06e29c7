"""The inputs for which tests/data holds a sample of transformers' outputs."""

import numpy as np

PROMPT = [464, 3139, 286, 4881, 318]  # "The capital of France is"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_PROMPT = [6403, 1980, 253, 655]  # "Once upon a time"
SAMPLED_LOGITS = slice(0, None, 349)  # From the first to the last.


def padded_batch():
    mask = (np.arange(11) < np.array([[11], [6]])).astype(np.int64)
    return np.random.default_rng(0).integers(1000, 9000, mask.shape) * mask, mask


def t5_batch():
    """Hello world, padded, and a sequence long enough for the farthest bucket. Both end in 1."""
    ids = np.random.default_rng(0).integers(3, 32000, (2, 135))
    ids[0], ids[1, -1] = [8774, 296, 1, *[0] * 132], 1
    return ids, (ids != 0).astype(np.int64)


def smollm2_ids():
    return np.random.default_rng(0).integers(100, 9000, (2, 300))
