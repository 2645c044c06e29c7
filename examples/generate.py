"""Continues a prompt with GPT-2. One step is compiled, and its cache stays on the device."""

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import staged

PROMPT = "The capital of France is"

tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
decoder = staged.models.GreedyDecoder(staged.models.load("gpt2").params, 64, precision="float16")
print(PROMPT + tokenizer.decode(decoder.generate(tokenizer.encode(PROMPT).ids, 24)))
