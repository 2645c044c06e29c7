"""Runs a checkpoint of the type `llama` in llama.cpp, on token ids."""

import ctypes
import itertools
import json

import numpy as np

#: Each part of a layer, by its name in GGUF.
_NORMS = {"attn_norm": "attention_norm", "ffn_norm": "norm"}
_MATRICES = {
    "attn_q": "query", "attn_k": "key", "attn_v": "value", "attn_output": "attended",
    "ffn_gate": "gate", "ffn_up": "up", "ffn_down": "down",
}  # fmt: skip
_silent = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


def _library():
    import llama_cpp

    llama_cpp.llama_log_set(_silent, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def _write_float32(repository, path):
    """The file has no tokenizer."""
    import gguf
    from huggingface_hub import hf_hub_download

    import staged  # Only here, so that it does not count in llama.cpp's memory.

    with open(hf_hub_download(repository, "config.json")) as file:
        config = json.load(file)
    params, writer = staged.models.load(repository).params, gguf.GGUFWriter(path, "llama")
    width = config["hidden_size"] // config["num_attention_heads"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config["rope_theta"])
    for its, ours in {"token_embd": "words", "output_norm": "norm", "output": "head"}.items():
        if ours in params:
            writer.add_tensor(f"{its}.weight", np.asarray(params[ours]))
    for number, layer in enumerate(params["layers"]):
        for its, ours in _NORMS.items():
            writer.add_tensor(f"blk.{number}.{its}.weight", layer[ours])
        for its, ours in _MATRICES.items():
            x = np.asarray(layer[ours]["weight"])
            if ours in ("query", "key"):  # llama.cpp turns neighbours, and not the two halves.
                x = x.reshape(-1, 2, width // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
            writer.add_tensor(f"blk.{number}.{its}.weight", x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(folder, repository, kind):
    """The model as `kind`, such as "F32" or "Q4_K_M". It is made only once."""
    if (path := folder / f"{repository.rpartition('/')[2]}-{kind}.gguf").exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if kind == "F32":
        _write_float32(repository, partial)
    else:
        source, llama = gguf_file(folder, repository, "F32"), _library()
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp cannot quantise {source} as {kind}")
    return partial.rename(path)


def tensor_bytes(path):
    import gguf

    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


class Context:
    """A model with a cache, which reads up to `block` tokens in a call."""

    def __init__(self, path, threads, capacity, block=512, flash_attention=None):
        self._llama = llama = _library()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self._words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = capacity, block, block
        settings.n_threads = settings.n_threads_batch = threads
        if flash_attention is not None:
            settings.flash_attn_type = int(flash_attention)
        self._context = llama.llama_init_from_model(model, settings)
        self._batch, self._block = llama.llama_batch_init(block, 0, 1), block

    def read(self, ids, start, every=False):
        """The logits [tokens, vocabulary] of the last of `ids`, or of `every` one."""
        llama, batch = self._llama, self._batch
        if not start:
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at] = token, start + at
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
            batch.logits[at] = every or at + 1 == len(ids)
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = len(ids) if every else 1, self._words
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)

    def stream(self, prompt):
        """Yields the likeliest tokens, without end."""
        for start in range(0, len(prompt), self._block):
            found = self.read(prompt[start : start + self._block], start)
        for position in itertools.count(len(prompt)):
            yield (token := int(found.argmax()))
            found = self.read([token], position)


def logits(path, rows, threads):
    """Yields the logits [T, vocabulary] of each row of ids, from an empty cache."""
    context = Context(path, threads, rows.shape[1], rows.shape[1])
    for ids in rows:
        yield context.read(ids.tolist(), 0, every=True).copy()
