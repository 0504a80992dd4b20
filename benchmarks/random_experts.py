"""Qwen3.5-35B-A3B's layers with random weights and SmolLM2's tokenizer, as a GGUF file.

Embeddings outweigh what the layers add, so tokens spread evenly over the experts, and no answer
repeats itself. That is the most to fetch, and leaves nothing for speculation.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.peers.process import ENVIRONMENT
from scripts.make_gguf import Conversion, convert, quantise

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def cached_gguf(tokenizer: Path, layers: int, experts: int, kind: str = "Q4_K_M") -> Path:
    target = ENVIRONMENT / "models" / f"qwen3.5-{layers}-layers-of-{experts}-experts-{kind}.gguf"
    if not target.exists():
        print(f"Making {target.name}, once; it takes six times its size meanwhile", file=sys.stderr)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            _save_checkpoint(folder := Path(scratch, "checkpoint"), tokenizer, layers, experts)
            floats = Path(scratch, "floats.gguf")
            convert([Conversion(folder, floats, flags=("--no-mtp",), pre_tokenizer="smollm")])
            shutil.rmtree(folder)
            quantise(floats, Path(scratch, "quantised.gguf"), kind).rename(target)
    return target


def _save_checkpoint(folder: Path, tokenizer: Path, layers: int, experts: int) -> None:
    """The class's defaults are that model's sizes. One layer at a time is in memory."""
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe_text", num_hidden_layers=layers, num_experts=experts, eos_token_id=2
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    for name in _TOKENIZER_FILES:
        shutil.copy(tokenizer / name, folder)

    shards: dict[str, dict[str, torch.Size]] = {}
    for name, parameter in model.named_parameters():
        shard = name.split(".")[2] if ".layers." in name else "rest"
        shards.setdefault(shard, {})[name] = parameter.shape
    torch.manual_seed(0)
    for shard, shapes in shards.items():
        tensors = {name: _random(name, shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"model-{shard}.safetensors")


def _random(name: str, shape: torch.Size) -> torch.Tensor:
    size = 1.0 if "embed_tokens" in name else 0.02
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0, size)
