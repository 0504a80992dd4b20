"""A GGUF file's metadata as the config.json of a native family. No option is passed over."""

import math
from typing import Any, TypeVar

from gguf import LlamaFileType

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.gguf_files.header import Array, Header
from tokenloom.runtime.gguf_files.vocabulary import TOKENS

T = TypeVar("T")

# The `model_type` of each `general.architecture`. Mistral's files say llama.
MODEL_TYPES = {name: name for name in ("gpt2", "llama", "phi3", "qwen2", "qwen3", "smollm3")}
MODEL_TYPES["gemma3"] = "gemma3_text"
_MOST_LAYERS = 1024
_GEMMA3_27B_LAYERS = 62
_HARMLESS = ("rope.scaling.finetuned", "tensor_data_layout")
# Options that are not implemented, with the value at which each does nothing.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.sliding_window": 0,
    "attn_logit_softcapping": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "final_logit_softcapping": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


class _Options:
    """The keys that start with the architecture's name, and which of them have been read."""

    def __init__(self, header: Header, architecture: str):
        self._header = header
        self._prefix = f"{architecture}."
        self._read = set(_HARMLESS)

    def _key(self, name: str) -> str:
        self._read.add(name)
        return self._prefix + name

    def refusal(self, name: str, why: str) -> FatalError:
        return self._header.refusal(self._key(name), why)

    def get(self, name: str, default: T) -> T:
        return self._header.get(self._key(name), default)

    def size(self, name: str, default: int = 0, most: int = 2**31 - 1) -> int:
        """A positive integer, required if there is no default."""
        if not 0 < (value := self.get(name, default)) <= most:
            raise self.refusal(name, f"but must be an integer from 1 to {most}")
        return value

    def number(self, name: str, default: float = 0.0, above: float = 0) -> float:
        if not (value := self.get(name, default)) > above:
            raise self.refusal(name, f"but must be a number above {above}")
        return value

    def flags(self, name: str, layers: int, period: int) -> list[bool]:
        """One for each layer. Given as a period, the last of each so many layers is false."""
        if isinstance(self._header.values.get(key := self._key(name)), Array):
            return list(map(bool, self._header.numbers(key, layers)))
        period = self.size(name, period)
        return [(n + 1) % period != 0 for n in range(layers)]

    def require(self, name: str, value: int, why: str) -> None:
        if self.get(name, value) != value:
            raise self.refusal(name, f"but only {value}, {why}, is implemented")

    def refuse_unread(self) -> None:
        for key, value in self._header.values.items():
            name = key.removeprefix(self._prefix)
            if name != key and name not in self._read and value != _NEUTRAL.get(name):
                raise self._header.refusal(key, "which is not implemented")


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
    options = _Options(header, architecture := architecture_of(header))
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
    is_half = stored == LlamaFileType.MOSTLY_F16 and architecture_of(header) != "gemma3"
    return "float16" if is_half else "bfloat16"


def _llama_like(options: _Options, architecture: str, width: int, heads: int) -> dict[str, Any]:
    if heads % (kv_heads := options.size("attention.head_count_kv", heads)):
        raise options.refusal("attention.head_count_kv", f"which does not divide the {heads} heads")
    if (head_dim := options.size("attention.key_length", width // heads)) % 2:
        raise options.refusal("attention.key_length", f"but a head must be even, not {head_dim}")
    options.require("attention.value_length", head_dim, "the size of a key")
    if architecture != "phi3":
        options.require("rope.dimension_count", head_dim, "the size of a head")
    return {
        "intermediate_size": options.size("feed_forward_length"),
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": options.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": options.number("rope.freq_base", 1e4, above=1),
        "rope_scaling": None if architecture == "phi3" else _rope_scaling(options),
    }


def _original_context(options: _Options) -> int:
    return options.size("rope.scaling.original_context_length", options.size("context_length"))


def _rope_scaling(options: _Options) -> dict[str, Any] | None:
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
        scaling["truncate"] = options.get("rope.scaling.yarn_truncate", True)
    return scaling


def _llama(options: _Options, config: dict[str, Any]) -> dict[str, Any]:
    window = options.get("attention.sliding_window", 0)
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _smollm3(options: _Options, config: dict[str, Any]) -> dict[str, Any]:
    rotated = options.flags("attention.rope_pattern", config["num_hidden_layers"], period=4)
    return {"no_rope_layers": list(map(int, rotated))}


def _phi3(options: _Options, config: dict[str, Any]) -> dict[str, Any]:
    head_dim = config["head_dim"]
    if (turned := options.size("rope.dimension_count", head_dim, most=head_dim)) % 2:
        raise options.refusal("rope.dimension_count", "but must be even")
    if options.get("rope.scaling.type", "none") not in ("none", "longrope"):
        raise options.refusal("rope.scaling.type", "which phi3 does not implement")
    amplitude = options.number("rope.scaling.attn_factor", 1.0)
    return {
        # Rounded up, since the model rounds its product with the head's size down.
        "partial_rotary_factor": math.nextafter(turned / head_dim, 1),
        "original_max_position_embeddings": _original_context(options),
        "rope_scaling": None if amplitude == 1 else {"attention_factor": amplitude},
        "sliding_window": options.get("attention.sliding_window", 0) or None,
    }


def _gemma3(options: _Options, config: dict[str, Any]) -> dict[str, Any]:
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


_PARTICULAR = {"gemma3": _gemma3, "llama": _llama, "phi3": _phi3, "smollm3": _smollm3}
