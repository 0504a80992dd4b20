"""Tiny random models and tokenizers, saved as transformers saves real ones."""

import copy
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCAB_SIZE = 403  # Fills neither a panel nor a vector.
ABSENT = object()  # Leaves out a size that an architecture does not have.
CORPUS = ["the cat sat on the mat , and a dog walked over there .\nnaïve café, 日本語 🙈 12 34"] * 4
GEMMA3 = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 9}
GEMMA3["sliding_window_pattern"] = 2
SMOLLM3 = {"no_rope_layer_interval": 2, "pad_token_id": 0}


def phi3(original=32):
    """LongRoPE on two thirds of a head of 12."""
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.7}
    rope |= {"short_factor": [1, 1.1, 1.2, 1.5], "long_factor": [1, 2.5, 6, 20]}
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "pad_token_id": 0,
    }


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentencepiece_tokenizer():
    """Built as Llama 2's is: a start token, spaces as a mark, and bytes for unknown characters."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=reserved, show_progress=False
    )
    tokenizer.train_from_iterator([line.partition("\n")[0] for line in CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    definition = json.loads(tokenizer.to_str())
    del definition["added_tokens"][3:]
    return Tokenizer.from_str(json.dumps(definition))


def save_model(
    folder, model_type="llama", tokenizer=None, shard="1GB", seed=0, noise=0.15, **options
):
    """Returns the transformers model, which is the specification."""
    sizes = {"hidden_size": 72, "num_attention_heads": 6, "num_hidden_layers": 2}
    sizes |= {"max_position_embeddings": 256, "vocab_size": VOCAB_SIZE}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 90, "num_key_value_heads": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 2}
    values = {k: v for k, v in (sizes | tokens | options).items() if v is not ABSENT}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():  # Biases start as zeros and norms as ones, which would hide faults.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * noise
    model.save_pretrained(folder, max_shard_size=shard)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    return model.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
