"""llama.cpp on the same checkpoint: writing its input, quantising it, and running it on ids."""

import ctypes
import importlib.util
import json
import shutil
import subprocess

import gguf
import llama_cpp
import numpy as np

from spinkernels.llm.source import open_checkpoint

_BATCH = 512
# The library calls this for every line that it would have logged.
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def write_float16(folder, path):
    """A Llama checkpoint with a byte-level tokenizer, such as SmolLM2's, as a GGUF file."""
    config, rope = folder.config, folder.settings.get("rope_parameters") or folder.settings
    if folder.settings["model_type"] != "llama" or folder.settings.get("rope_scaling"):
        raise ValueError("the benchmark converts only Llama models without rope scaling")
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.inner_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(config.head_size)
    tokenizer = json.loads((folder.path / "tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    with open_checkpoint(folder) as checkpoint:
        for name, tensor in checkpoint.items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # Its rope pairs neighbours, where the checkpoint's pairs the halves of a head.
                halves = tensor.reshape(-1, 2, config.head_size // 2, config.width)
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
            stored = tensor.astype(np.float32).astype("f2" if tensor.ndim == 2 else "f4")
            writer.add_tensor(names.get_name(name, [".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source, path, kind):
    llama_cpp.llama_log_set(_SILENCE, None)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not write {path}")


def has_programs():
    """llama-cpp-python has no way to make an importance matrix."""
    return all(map(shutil.which, ["llama-imatrix", "llama-quantize"]))


def write_importance(source, text, path):
    command = ["llama-imatrix", "-m", source, "-f", text, "-o", path, "--no-ppl"]
    subprocess.run(command, check=True, capture_output=True)


def quantize_by_importance(source, importance, path, kind):
    command = ["llama-quantize", "--imatrix", importance, source, path, kind]
    subprocess.run(command, check=True, capture_output=True)


def completion_command(path, prompt):
    """Its quickest start, or None without the program. Python's start would count against it."""
    options = ["-no-cnv", "--no-display-prompt", "--no-warmup", "--ctx-size", str(_BATCH)]
    program = shutil.which("llama-completion")
    return program and [program, "-m", path, "-p", prompt, *options]


def weight_bytes(path):
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


class Runner:
    """With the part of `spinkernels.llm.Model`'s interface that the benchmark uses.

    It calls the C library directly, which is quicker than the package's `Llama` class.
    """

    def __init__(self, path, *, threads, flash, context=2304):
        api = self._api = self._library()
        api.llama_backend_init()
        loading, settings = api.llama_model_default_params(), api.llama_context_default_params()
        self._choose(loading, settings, flash)
        self._model = api.llama_model_load_from_file(bytes(path), loading)
        settings.n_ctx, settings.n_batch, settings.n_ubatch = context, _BATCH, _BATCH
        settings.n_threads = settings.n_threads_batch = threads
        self._context = api.llama_init_from_model(self._model, settings)
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def _library(self):
        llama_cpp.llama_log_set(_SILENCE, None)
        return llama_cpp

    def _choose(self, loading, settings, flash):
        settings.flash_attn_type = int(flash)

    def close(self):
        self._api.llama_batch_free(self._batch)
        self._api.llama_free(self._context)
        self._api.llama_free_model(self._model)

    def new_cache(self):
        """It has one cache, of which this list holds the ids."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        return []

    def logits(self, ids, cache=None, *, last_only=False):
        cache, batch, rows = self.new_cache() if cache is None else cache, self._batch, []
        for start in range(0, len(ids), _BATCH):
            chunk = ids[start : start + _BATCH]
            batch.n_tokens = len(chunk)
            for index, token in enumerate(chunk):
                batch.token[index], batch.pos[index] = token, len(cache) + index
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
                batch.logits[index] = not last_only or start + index == len(ids) - 1
            if self._api.llama_decode(self._context, batch):
                raise RuntimeError("llama.cpp could not decode")
            cache += chunk
            if count := int(start + _BATCH >= len(ids)) if last_only else len(chunk):
                logits = self._api.llama_get_logits_ith(self._context, len(chunk) - count)
                rows.append(np.ctypeslib.as_array(logits, (count, self._vocabulary)).copy())
        return np.concatenate(rows)


class ForkRunner(Runner):
    """ik_llama.cpp, with its weights repacked for the CPU as it loads."""

    def _library(self):
        from ik_llama_cpp import _ctypes_api

        _ctypes_api._lib.llama_log_set(_SILENCE, None)
        return _ctypes_api

    def _choose(self, loading, settings, flash):
        loading.repack_tensors, loading.use_mmap = True, False
        loading.flash_attn = settings.flash_attn = flash

    def new_cache(self):
        self._api.llama_kv_cache_clear(self._context)
        return []


def runners():
    """The fork takes part if it is installed. It has to be compiled for the CPU on request."""
    return [Runner, ForkRunner] if importlib.util.find_spec("ik_llama_cpp") else [Runner]
