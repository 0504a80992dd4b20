"""How the members of the Llama family differ, read from a config as transformers reads it."""

from dataclasses import dataclass

from tokenloom_model.config import Config

# Those whose defaults differ within the family, and are taken from the table of classes.
CLASS_SIZES = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"),
    "max_position_embeddings",
)
_KV_HEADS = {"mistral": 8, "qwen2": 32, "qwen3": 32}  # If the key is absent; null means all heads.


@dataclass(frozen=True)
class LlamaShape:
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: list[int | None]  # One per layer.
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool


def read_shape(config: Config) -> LlamaShape:
    family = config.get("model_type", "")
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    usual = heads if "num_key_value_heads" in config else min(_KV_HEADS.get(family, heads), heads)
    kv_heads = config.size("num_key_value_heads", usual)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"which does not divide the {heads} heads")
    head_dim = config.size("head_dim", 128 if family == "qwen3" else width // heads)
    if head_dim % 2:
        raise config.refusal("head_dim", f"but rotary embedding needs it even, not {head_dim}")
    attention_bias = config.get("attention_bias", False) and family in ("llama", "qwen3")
    return LlamaShape(
        width=width,
        inner=config.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config, family),
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=config.get("mlp_bias", False) and family == "llama",
        head_norms=family == "qwen3",
    )


def _windows(config: Config, family: str) -> list[int | None]:
    layers = config.size("num_hidden_layers")
    window = config.optional("sliding_window", int) if "sliding_window" in config else 4096
    if family in ("llama", "mistral"):
        if family == "llama" and "sliding_window" in config and window is not None:
            raise config.refusal("sliding_window", "which model_type llama does not implement")
        first_sliding = 0 if family == "mistral" and window is not None else layers
    else:
        first_sliding = config.get("max_window_layers", 28)
        if not config.get("use_sliding_window", False) or window is None:
            window, first_sliding = None, layers
    if window is not None and window <= 0:
        raise config.refusal("sliding_window", "but must be a positive integer or null")

    implied = [
        "sliding_attention" if i >= first_sliding else "full_attention" for i in range(layers)
    ]
    kinds = config.get("layer_types", implied)
    known = ["full_attention", *(["sliding_attention"] if window else [])]
    if len(kinds) != layers or any(kind not in known for kind in kinds):
        raise config.refusal("layer_types", f"but must be {layers} of: {', '.join(known)}")
    if kinds != implied and family in ("llama", "mistral"):
        raise config.refusal("layer_types", f"which model_type {family} does not implement")
    return [window if kind == "sliding_attention" else None for kind in kinds]
