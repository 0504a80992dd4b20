"""Writes a GPT-2 or Llama checkpoint as GGUF: `FOLDER OUTPUT float32|int8`.

llama.cpp's own converter is not in any package. The file has no tokenizer, as peers are given ids.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from safetensors.torch import load_file


def _describe_gpt2(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def _describe_llama(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _rearranged(name: str, weight: np.ndarray, config: dict[str, Any]) -> np.ndarray:
    if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
        return weight.T  # GPT-2 stores [inputs, outputs].
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
        width = config["hidden_size"]
        half = width // config["num_attention_heads"] // 2
        return weight.reshape(-1, 2, half, width).swapaxes(1, 2).reshape(-1, width)
    return weight


def write_float32(folder: Path, output: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    architecture, layers, describe = {
        "gpt2": (gguf.MODEL_ARCH.GPT2, "n_layer", _describe_gpt2),
        "llama": (gguf.MODEL_ARCH.LLAMA, "num_hidden_layers", _describe_llama),
    }[config["model_type"]]
    writer = gguf.GGUFWriter(output, config["model_type"])
    describe(writer, config)
    writer.add_block_count(config[layers])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(architecture, config[layers])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if not name.endswith(".attn.bias"):  # GPT-2's causal mask.
            weight = np.ascontiguousarray(_rearranged(name, tensor.float().numpy(), config))
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_q8_0(folder: Path, output: Path) -> None:
    write_float32(folder, source := output.with_suffix(".float32"))
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    if llama_cpp.llama_model_quantize(bytes(source), bytes(output), settings):
        raise SystemExit("llama.cpp could not quantize the model")


if __name__ == "__main__":
    folder, output, precision = sys.argv[1:]
    (write_float32 if precision == "float32" else write_q8_0)(Path(folder), Path(output))
