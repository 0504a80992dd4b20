"""Tiny random models and tokenizers, saved as transformers saves real ones."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCAB_SIZE = 403  # Fills neither a panel nor a vector.
ABSENT = object()  # Leaves out a size that an architecture does not have.
CORPUS = ["the cat sat on the mat , and a dog walked over there .\nnaïve café, 日本語 🙈 12 34"] * 4
GEMMA3 = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 9}
GEMMA3["sliding_window_pattern"] = 2
SMOLLM3 = {"no_rope_layer_interval": 2, "pad_token_id": 0}
MIXTRAL = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 44}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GPT_OSS = MIXTRAL | {"head_dim": 16, "sliding_window": 9, "intermediate_size": 64}
GPT_OSS["rope_parameters"] = {"rope_type": "yarn", "rope_theta": 500.0, "truncate": False}
GPT_OSS["rope_parameters"] |= {"factor": 8.0, "original_max_position_embeddings": 32}
QWEN35 = {"head_dim": 16, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 3}
QWEN35 |= {"linear_key_head_dim": 12, "linear_value_head_dim": 40}
QWEN35_MOE = QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 24, "intermediate_size": ABSENT}
GEMMA4 = {"head_dim": 8, "global_head_dim": 24, "sliding_window": 9, "num_hidden_layers": 5}
GEMMA4 |= {
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")
    ]
}
GEMMA4 |= {"final_logit_softcapping": 6.0, "vocab_size_per_layer_input": VOCAB_SIZE}
# As E2B, and as 26B-A4B.
GEMMA4_SHARED = GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SHARED["hidden_size_per_layer_input"] = 8
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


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
        scalars = (each for name, each in model.named_buffers() if name.endswith("layer_scalar"))
        for parameter in (*model.parameters(), *scalars):
            parameter += torch.randn_like(parameter) * noise
    model.save_pretrained(folder, max_shard_size=shard)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    return model.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_predictor(folder, model):
    """Gives a saved Qwen3.5 the tensors that the published ones have under `mtp`, and returns them
    as a module. transformers has no class for them, so its block is the model's last, made anew.
    """
    width, last = model.config.hidden_size, model.model.layers[-1]
    predictor = torch.nn.Module()
    predictor.layers = torch.nn.ModuleList([copy.deepcopy(last)])
    predictor.fc = torch.nn.Linear(2 * width, width, bias=False)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        setattr(predictor, name, copy.deepcopy(model.model.norm))
    with torch.no_grad():
        for parameter in predictor.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    added = {f"mtp.{name}": each for name, each in predictor.state_dict().items()}
    path = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items()} | added, path)
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return predictor
