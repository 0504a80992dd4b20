"""A GGUF file's metadata as the config.json of a native family. No option is passed over."""

import math
from typing import Any

from gguf import LlamaFileType

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.gguf_files.header import Array, Header
from tokenloom.runtime.gguf_files.options import Options
from tokenloom.runtime.gguf_files.vocabulary import TOKENS

# The `model_type` of each `general.architecture`. Mistral's files say llama.
MODEL_TYPES = {name: name for name in ("gpt2", "llama", "phi3", "qwen2", "qwen3", "smollm3")}
MODEL_TYPES |= {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "gpt-oss": "gpt_oss"}
MODEL_TYPES |= {"qwen3moe": "qwen3_moe", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
_MOST_LAYERS, _MOST_EXPERTS = 1024, 4096
_GEMMA3_27B_LAYERS = 62


def architecture_of(header: Header) -> str:
    if header.get("split.no", 0):
        raise FatalError(f"{header.path} is a later part of a split model; give the first part")
    if header.get("general.type", "model") != "model":
        raise header.refusal("general.type", "and only a model can be served")
    if (architecture := header.get("general.architecture", "")) not in MODEL_TYPES:
        supported = ", ".join(sorted(MODEL_TYPES))
        raise header.refusal(
            "general.architecture", f"which is not implemented; supported: {supported}"
        )
    return architecture


def read_config(header: Header) -> dict[str, Any]:
    """Biases, a head of its own and rotary factors show only among the tensors."""
    options = Options(header, architecture := architecture_of(header))
    tokens = header.optional(TOKENS, Array)
    if not (tokens and tokens.count):
        raise header.refusal(TOKENS, "so the file has no tokenizer")
    width, heads = options.size("embedding_length"), options.size("attention.head_count")
    config: dict[str, Any] = {
        "model_type": MODEL_TYPES[architecture],
        "dtype": _float_type(header),
        "vocab_size": options.size("vocab_size", tokens.count),
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": options.size("block_count", most=_MOST_LAYERS),
        "max_position_embeddings": options.size("context_length"),
        "tie_word_embeddings": True,  # A head with values of its own keeps them.
        # The defaults of the family's class would be those of another vocabulary.
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if architecture == "gpt2":
        options.require("attention.head_count_kv", heads, "the number of heads")
        config["n_inner"] = options.size("feed_forward_length")
        config["layer_norm_epsilon"] = options.number("attention.layer_norm_epsilon")
    elif architecture == "gemma4":
        config |= _gemma4(options, config)
    else:
        config |= _llama_like(options, architecture, width, heads)
        if particular := _PARTICULAR.get(architecture):
            config |= particular(options, config)
    options.refuse_unread()
    return config


def _float_type(header: Header) -> str:
    """The float type that suits the weights, for a back end that widens them."""
    stored = header.get("general.file_type", 0)
    if stored == LlamaFileType.ALL_F32:
        return "float32"
    # Gemma's activations overflow float16.
    is_half = stored == LlamaFileType.MOSTLY_F16 and not architecture_of(header).startswith("gemma")
    return "float16" if is_half else "bfloat16"


def _llama_like(options: Options, architecture: str, width: int, heads: int) -> dict[str, Any]:
    if heads % (kv_heads := options.size("attention.head_count_kv", heads)):
        raise options.refusal("attention.head_count_kv", f"which does not divide the {heads} heads")
    if (head_dim := options.size("attention.key_length", width // heads)) % 2:
        raise options.refusal("attention.key_length", f"but a head must be even, not {head_dim}")
    options.require("attention.value_length", head_dim, "the size of a key")
    if not architecture.startswith(("phi3", "qwen35")):
        options.require("rope.dimension_count", head_dim, "the size of a head")
    return {
        "intermediate_size": options.size("feed_forward_length", int(architecture.endswith("moe"))),
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": options.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": options.number("rope.freq_base", 1e4, above=1),
        "rope_scaling": None if architecture == "phi3" else _rope_scaling(options, architecture),
    }


def _original_context(options: Options) -> int:
    return options.size("rope.scaling.original_context_length", options.size("context_length"))


def _rope_scaling(options: Options, architecture: str) -> dict[str, Any] | None:
    kind, original = options.get("rope.scaling.type", "linear"), _original_context(options)
    if kind not in ("none", "linear", "yarn"):
        raise options.refusal("rope.scaling.type", "which is not implemented")
    older = options.get("rope.scale_linear", 0.0)
    factor = options.get("rope.scaling.factor", older) or 1.0
    if kind == "none" or (kind, factor) == ("linear", 1):
        return None
    scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    if kind == "yarn":
        scaling["beta_fast"] = options.number("rope.scaling.yarn_beta_fast", 32.0)
        scaling["beta_slow"] = options.number("rope.scaling.yarn_beta_slow", 1.0)
        # Older files of gpt-oss do not say so.
        scaling["truncate"] = options.get("rope.scaling.yarn_truncate", architecture != "gpt-oss")
    return scaling


def _llama(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    window = options.get("attention.sliding_window", 0)
    if options.get("expert_count", 0):
        return {"model_type": "mixtral", "sliding_window": window or None} | _experts(options)
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _experts(options: Options, used: str = "num_experts_per_tok") -> dict[str, Any]:
    count = options.size("expert_count", most=_MOST_EXPERTS)
    return {"num_experts": count, used: options.size("expert_used_count", most=count)}


def _qwen3_moe(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    return _experts(options) | {
        "moe_intermediate_size": options.size("expert_feed_forward_length"),
        "norm_topk_prob": options.get("expert_weights_norm", True),
    }


def _gpt_oss(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    return _experts(options) | {
        "intermediate_size": options.size("expert_feed_forward_length"),
        "sliding_window": options.size("attention.sliding_window"),
        "rope_scaling": config["rope_scaling"] or {"rope_type": "default"},
    }


def _qwen35(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    blocks, heads = config["num_hidden_layers"], options.size("ssm.time_step_rank")
    if not 0 <= (predicting := options.get("nextn_predict_layers", 0)) < blocks:
        raise options.refusal("nextn_predict_layers", f"but there are {blocks} blocks")
    period = options.size("full_attention_interval", 4)
    recurrent = options.flags("attention.recurrent_layers", blocks, period)[: blocks - predicting]
    if options.size("ssm.inner_size") % heads:
        raise options.refusal("ssm.inner_size", f"which the {heads} heads do not divide")
    return {
        "num_hidden_layers": len(recurrent),
        "mtp_num_hidden_layers": predicting,
        "layer_types": [f"{'linear' if each else 'full'}_attention" for each in recurrent],
        "partial_rotary_factor": _turned_share(options, config["head_dim"]),
        "linear_conv_kernel_dim": options.size("ssm.conv_kernel"),
        "linear_key_head_dim": options.size("ssm.state_size"),
        "linear_num_key_heads": options.size("ssm.group_count"),
        "linear_value_head_dim": options.size("ssm.inner_size") // heads,
        "linear_num_value_heads": heads,
    }


def _qwen35_moe(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    shared = {"shared_expert_intermediate_size": options.size("expert_shared_feed_forward_length")}
    return _qwen35(options, config) | _qwen3_moe(options, config) | shared


def _turned_share(options: Options, head_dim: int) -> float:
    if (turned := options.size("rope.dimension_count", head_dim, most=head_dim)) % 2:
        raise options.refusal("rope.dimension_count", "but must be even")
    # Rounded up, since the model rounds its product with the head's size down.
    return math.nextafter(turned / head_dim, 1)


def _smollm3(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    rotated = options.flags("attention.rope_pattern", config["num_hidden_layers"], period=4)
    return {"no_rope_layers": list(map(int, rotated))}


def _phi3(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    if options.get("rope.scaling.type", "none") not in ("none", "longrope"):
        raise options.refusal("rope.scaling.type", "which phi3 does not implement")
    amplitude = options.number("rope.scaling.attn_factor", 1.0)
    return {
        "partial_rotary_factor": _turned_share(options, config["head_dim"]),
        "original_max_position_embeddings": _original_context(options),
        "rope_scaling": None if amplitude == 1 else {"attention_factor": amplitude},
        "sliding_window": options.get("attention.sliding_window", 0) or None,
    }


def _gemma3(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    layers, window = config["num_hidden_layers"], options.get("attention.sliding_window", 0)
    sliding = options.flags("attention.sliding_window_pattern", layers, period=6)
    # The converter does not write the queries' scale. Only in the 27B model is it not the usual.
    share = config["hidden_size"] // config["num_attention_heads"]
    scalar = share if layers == _GEMMA3_27B_LAYERS else config["head_dim"]
    scale = options.get("attention.scale", 0.0)
    return {
        "query_pre_attn_scalar": options.number("attention.scale") ** -2 if scale else scalar,
        "rope_local_base_freq": options.number("rope.freq_base_swa", 1e4, above=1),
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": [f"{'sliding' if window and s else 'full'}_attention" for s in sliding],
    }


def _gemma4(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    layers, shared = config["num_hidden_layers"], options.get("attention.shared_kv_layers", 0)
    sliding = options.flags("attention.sliding_window_pattern", layers, period=6)
    kv_heads = options.sizes("attention.head_count_kv", layers, config["num_attention_heads"])
    dims = {}
    for windowed, ending in ((True, "_swa"), (False, "")):
        dims[windowed] = options.size(f"attention.key_length{ending}")
        for name in ("attention.value_length", "rope.dimension_count"):
            options.require(name + ending, dims[windowed], "the size of a key")
    inner, *_, last = 2 * options.sizes("feed_forward_length", layers)
    own = {
        "intermediate_size": inner,
        "use_double_wide_mlp": last != inner,
        "num_key_value_heads": kv_heads[0],
        "head_dim": dims[True],
        "global_head_dim": dims[False],
        "per_layer_config": {
            str(n): {"head_dim": dims[sliding[n]], "num_key_value_heads": kv_heads[n]}
            for n in range(layers)
        },
        "layer_types": [f"{'sliding' if each else 'full'}_attention" for each in sliding],
        "sliding_window": options.size("attention.sliding_window"),
        "rope_parameters": {
            "sliding_attention": {"rope_theta": options.number("rope.freq_base_swa", 1e4, above=1)},
            "full_attention": {"rope_theta": options.number("rope.freq_base", 1e6, above=1)},
        },
        "rms_norm_eps": options.number("attention.layer_norm_rms_epsilon"),
        "final_logit_softcapping": options.get("final_logit_softcapping", 0.0) or None,
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": options.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    if not options.get("expert_count", 0):
        options.get("expert_feed_forward_length", 0)  # Written even where there are none.
        return own
    own |= {
        "enable_moe_block": True,
        "moe_intermediate_size": options.size("expert_feed_forward_length"),
    }
    return own | _experts(options, "top_k_experts")


_PARTICULAR = {"gemma3": _gemma3, "llama": _llama, "phi3": _phi3, "smollm3": _smollm3}
_PARTICULAR |= {"gpt-oss": _gpt_oss, "qwen3moe": _qwen3_moe}
_PARTICULAR |= {"qwen35": _qwen35, "qwen35moe": _qwen35_moe}
