"""The tensors that each architecture has in a GGUF file, and their names in its checkpoints."""

from collections.abc import Iterator
from typing import Any, NamedTuple

# Rotary settings that are kept as tensors, under their names among the others.
ROPE_FACTORS = ("frequency_factors", "short_factor", "long_factor")
Config = dict[str, Any]


class Expected(NamedTuple):
    stored: str
    name: str
    shape: tuple[int, ...]
    required: bool = True
    interleaved: int = 0  # As in `StoredTensor`.
    experts: int = 0  # Set: it has that shape for each, whose number replaces {} in `name`.
    otherwise: str = ""  # The name of an earlier one, which stands in if it is missing.


class Fusible(NamedTuple):
    """Matrices that the converter may have joined, row after row."""

    stored: str
    parts: tuple[Expected, ...]


Tensors = Iterator[Expected | Fusible]


class _Layer(NamedTuple):
    """The beginnings of its tensors' names."""

    stored: str = ""
    name: str = ""

    def tensor(self, stored: str, name: str, *shape: int, **options: Any) -> Expected:
        return Expected(self.stored + stored, self.name + name, shape, **options)

    def weight(self, stored: str, name: str, *shape: int, **options: Any) -> Expected:
        return self.tensor(f"{stored}.weight", f"{name}.weight", *shape, **options)

    def with_bias(
        self, stored: str, name: str, *shape: int, biased: bool = False, **options: Any
    ) -> Tensors:
        """It may have a bias even if it need not."""
        yield self.weight(stored, name, *shape, **options)
        bias = options | {"required": biased, "otherwise": ""}
        yield self.tensor(f"{stored}.bias", f"{name}.bias", shape[0], **bias)

    def fusible(self, stored: str, *parts: Expected) -> Fusible:
        return Fusible(f"{self.stored}{stored}.weight", parts)


_TOP = _Layer()


def expected_tensors(config: Config, architecture: str) -> Tensors:
    if architecture == "gpt2":
        yield from _gpt2(config)
        return
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    yield _TOP.weight("token_embd", "embed_tokens", config["vocab_size"], width)
    yield _TOP.weight("output", "lm_head", config["vocab_size"], width, required=False)
    yield _TOP.weight("output_norm", "norm", width)
    yield from _rope_factors(config, architecture)
    for n in range(layers):
        yield from _block(_Layer(f"blk.{n}.", f"layers.{n}."), config, architecture, n)
    for n in range(config.get("mtp_num_hidden_layers", 0)):
        yield from _predictor(f"blk.{layers + n}.", config, architecture, n)
    if size := config.get("hidden_size_per_layer_input"):
        yield _TOP.weight(
            "per_layer_token_embd", "embed_tokens_per_layer", config["vocab_size"], layers * size
        )
        yield _TOP.weight(
            "per_layer_model_proj", "per_layer_model_projection", layers * size, width
        )
        yield _TOP.weight("per_layer_proj_norm", "per_layer_projection_norm", size)


def _gpt2(config: Config) -> Tensors:
    width, inner = config["hidden_size"], config["n_inner"]
    yield _TOP.weight("token_embd", "wte", config["vocab_size"], width)
    yield _TOP.weight("output", "lm_head", config["vocab_size"], width, required=False)
    yield _TOP.weight("position_embd", "wpe", config["max_position_embeddings"], width)
    yield from _TOP.with_bias("output_norm", "ln_f", width, biased=True)
    layer = {
        ("attn_norm", "ln_1"): (width,),
        ("attn_qkv", "attn.c_attn"): (3 * width, width),
        ("attn_output", "attn.c_proj"): (width, width),
        ("ffn_norm", "ln_2"): (width,),
        ("ffn_up", "mlp.c_fc"): (inner, width),
        ("ffn_down", "mlp.c_proj"): (width, inner),
    }
    for n in range(config["num_hidden_layers"]):
        for names, shape in layer.items():
            yield from _Layer(f"blk.{n}.", f"h.{n}.").with_bias(*names, *shape, biased=True)


def _rope_factors(config: Config, architecture: str) -> Tensors:
    pairs = int(config["head_dim"] * config.get("partial_rotary_factor", 1)) // 2
    if architecture == "phi3":
        for length in ("short", "long"):
            yield Expected(f"rope_factors_{length}.weight", f"{length}_factor", (pairs,), False)
    elif architecture in ("llama", "smollm3"):
        yield Expected("rope_freqs.weight", "frequency_factors", (pairs,), False)
    elif architecture == "gemma4":
        yield Expected("rope_freqs.weight", "frequency_factors", (config["global_head_dim"] // 2,))


def _block(layer: _Layer, config: Config, architecture: str, n: int) -> Tensors:
    config = config | config.get("per_layer_config", {}).get(str(n), {})
    width = config["hidden_size"]
    if architecture == "gemma4":
        yield from _gemma4(layer, config)
    yield layer.weight("attn_norm", "input_layernorm", width)
    if architecture.startswith("gemma"):
        yield layer.weight("ffn_norm", "pre_feedforward_layernorm", width)
        yield layer.weight("post_ffw_norm", "post_feedforward_layernorm", width)
    is_named = architecture.startswith(("gemma", "qwen35", "gpt-oss"))
    yield layer.weight(
        "post_attention_norm" if is_named else "ffn_norm", "post_attention_layernorm", width
    )

    if _is_kind(config, n, "linear_attention"):
        yield from _delta_net(layer._replace(name=f"{layer.name}linear_attn."), config)
    else:
        yield from _attention(
            layer._replace(name=f"{layer.name}self_attn."), config, architecture, n
        )

    mlp = layer._replace(name=f"{layer.name}mlp.")
    if architecture == "phi3":
        yield from mlp.with_bias("ffn_up", "gate_up_proj", 2 * config["intermediate_size"], width)
        yield from mlp.with_bias("ffn_down", "down_proj", width, config["intermediate_size"])
    elif architecture == "gemma4" or "num_experts" not in config:
        wide = _borrows(config, n) and config["use_double_wide_mlp"]
        yield from _mlp(mlp, width, config["intermediate_size"] * (2 if wide else 1))
    else:
        is_oss = architecture == "gpt-oss"
        router = "router" if is_oss else "gate"
        yield from mlp.with_bias(
            "ffn_gate_inp", router, config["num_experts"], width, biased=is_oss
        )
        yield from _experts(mlp, config, biased=is_oss)
        if shared := config.get("shared_expert_intermediate_size"):
            yield mlp.weight("ffn_gate_inp_shexp", "shared_expert_gate", 1, width)
            yield from _mlp(mlp._replace(name=f"{mlp.name}shared_expert."), width, shared, "_shexp")


def _is_kind(config: Config, n: int, kind: str) -> bool:
    return kind in config.get("layer_types", [])[n : n + 1]


def _borrows(config: Config, n: int) -> bool:
    """Whether the layer has an earlier one's keys and values."""
    return bool(0 < config["num_hidden_layers"] - n <= config.get("num_kv_shared_layers", 0))


def _attention(layer: _Layer, config: Config, architecture: str, n: int) -> Tensors:
    width, dim, heads = config["hidden_size"], config["head_dim"], config["num_attention_heads"]
    queries, keys = heads * dim, config["num_key_value_heads"] * dim
    biased, borrows = architecture in ("qwen2", "gpt-oss"), _borrows(config, n)
    yield from layer.with_bias("attn_output", "o_proj", width, queries)
    if architecture == "phi3":
        yield from layer.with_bias("attn_qkv", "qkv_proj", queries + 2 * keys, width)
        return
    turned: Config = {
        "biased": biased,
        "interleaved": dim if architecture in ("llama", "smollm3") else 0,
    }
    gates = queries if architecture.startswith("qwen35") else 0
    yield from layer.with_bias("attn_q", "q_proj", queries + gates, width, **turned)
    yield from layer.with_bias("attn_k", "k_proj", keys, width, required=not borrows, **turned)
    # No metadata says whether Gemma 4's full layers take their values from their keys' projection.
    keys_as_values = (
        architecture == "gemma4" and _is_kind(config, n, "full_attention") and not borrows
    )
    yield from layer.with_bias(
        *("attn_v", "v_proj", keys, width),
        biased=biased,
        required=not borrows,
        otherwise=f"{layer.name}k_proj.weight" if keys_as_values else "",
    )
    if architecture.startswith(("gemma", "qwen3")):
        yield layer.weight("attn_q_norm", "q_norm", dim)
        yield layer.weight("attn_k_norm", "k_norm", dim, required=not borrows)
    if architecture == "gpt-oss":
        yield layer.tensor("attn_sinks.weight", "sinks", heads)


def _delta_net(layer: _Layer, config: Config) -> Tensors:
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    qkv = layer.weight("attn_qkv", "in_proj_qkv", channels, width)
    yield layer.fusible("attn_qkv_gate", qkv, layer.weight("attn_gate", "in_proj_z", values, width))
    beta = layer.weight("ssm_beta", "in_proj_b", heads, width)
    yield layer.fusible(
        "ssm_beta_alpha", beta, layer.weight("ssm_alpha", "in_proj_a", heads, width)
    )
    yield layer.weight("ssm_conv1d", "conv1d", channels, config["linear_conv_kernel_dim"])
    yield layer.tensor("ssm_a", "A_log", heads)
    yield layer.tensor("ssm_dt.bias", "dt_bias", heads)
    yield layer.weight("ssm_norm", "norm", config["linear_value_head_dim"])
    yield layer.weight("ssm_out", "out_proj", width, values)


def _mlp(layer: _Layer, width: int, inner: int, ending: str = "") -> Tensors:
    for name, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
        yield from layer.with_bias(f"ffn_{name}{ending}", f"{name}_proj", *shape)


def _experts(layer: _Layer, config: Config, biased: bool = False) -> Tensors:
    width, count = config["hidden_size"], config["num_experts"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    each = layer._replace(name=layer.name + "experts.{}.")
    gate, up = (
        each.weight(f"ffn_{of}_exps", f"{of}_proj", inner, width, experts=count)
        for of in ("gate", "up")
    )
    yield each.fusible("ffn_gate_up_exps", gate, up)
    yield each.weight("ffn_down_exps", "down_proj", width, inner, experts=count)
    if biased:
        gate, up = (
            each.tensor(f"ffn_{of}_exps.bias", f"{of}_proj.bias", inner, experts=count)
            for of in ("gate", "up")
        )
        yield Fusible(f"{layer.stored}ffn_gate_up_exps.bias", (gate, up))
        yield each.tensor("ffn_down_exps.bias", "down_proj.bias", width, experts=count)


def _gemma4(layer: _Layer, config: Config) -> Tensors:
    width = config["hidden_size"]
    yield layer.tensor("layer_output_scale.weight", "layer_scalar", 1)
    if size := config["hidden_size_per_layer_input"]:
        yield layer.weight("inp_gate", "per_layer_input_gate", size, width)
        yield layer.weight("proj", "per_layer_projection", width, size)
        yield layer.weight("post_norm", "post_per_layer_input_norm", width)
    if count := config.get("num_experts"):
        yield layer.weight("ffn_gate_inp", "router.proj", count, width)
        yield layer.tensor("ffn_gate_inp.scale", "router.scale", width)
        yield layer.tensor("ffn_down_exps.scale", "router.per_expert_scale", count)
        for place, number in (("pre", 2), ("post", 1), ("post", 2)):
            yield layer.weight(
                f"{place}_ffw_norm_{number}", f"{place}_feedforward_layernorm_{number}", width
            )
        yield from _experts(layer, config)


def _predictor(stored: str, config: Config, architecture: str, n: int) -> Tensors:
    width, own = config["hidden_size"], _Layer(f"{stored}nextn.", "mtp.")
    yield from _block(
        _Layer(stored, f"mtp.layers.{n}."), config, architecture, config["num_hidden_layers"] + n
    )
    if n == 0:
        yield own.weight("eh_proj", "fc", width, 2 * width)
        yield own.weight("enorm", "pre_fc_norm_embedding", width)
        yield own.weight("hnorm", "pre_fc_norm_hidden", width)
        yield own.weight("shared_head_norm", "norm", width)
