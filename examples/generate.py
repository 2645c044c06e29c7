"""Continues a prompt with GPT-2, and prints each token as it comes."""

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import staged

PROMPT = "The capital of France is"

tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
generator = staged.models.Generator(staged.models.load("gpt2"), precision="float16", capacity=64)
print(PROMPT, end="")
for token in generator.stream(tokenizer.encode(PROMPT).ids, 24):
    print(tokenizer.decode([token]), end="", flush=True)
print()
