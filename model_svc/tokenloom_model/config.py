"""Reads a config.json so that no option is passed over: each is used, harmless or refused."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from tokenloom.runtime.errors import FatalError
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.ops import AttentionSpec
from tokenloom_model.generation_config import GENERATION_SETTINGS

_log = logging.getLogger(__name__)
T = TypeVar("T")

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
}

# Options that would change the arithmetic, with the values at which they do not.
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "auto_map": ({},),  # Remote code.
    "clip_qkv": (),
    "compression_config": (),
    "dual_chunk_attention_config": (),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "quantization_config": (),
    "rope_interleaved": (False,),
}

# Options for training, other heads, bookkeeping, or `generate`, which are read apart.
_HARMLESS = (
    *("_*", "*_token_id", "*_pdrop", "*dropout", "*_version", "summary_*", "*dtype", "output_*"),
    *("initializer_range", "gradient_checkpointing", "pretraining_tp", "use_cache", "return_dict"),
    *("id2label", "label2id", "task_specific_params", "problem_type", "chunk_size_feed_forward"),
    *("n_ctx", "n_special", "predict_special_tokens", "is_llama_config", "is_decoder"),
    *("sentence_transformers", "sbert_*"),
    *("router_aux_loss_coef", "router_jitter_noise"),
    *(
        "transformers.js_config",
        "unsloth_*",
        "tokenizer_class",
        "transformers_weights",
        "max_length",
    ),
    *GENERATION_SETTINGS,
    "reorder_and_upcast_attn",  # Asks for attention in float32, which it always is.
)


class Config:
    def __init__(
        self,
        values: Mapping[str, Any],
        prefix: str = "",
        harmless: Iterable[str] = (),
        file: str = "config.json",
    ):
        self.file = file
        self.values = values
        self.prefix = prefix
        self._harmless = (*_HARMLESS, *harmless)
        self.used: dict[str, Any] = {}  # With defaults filled in: all that shapes the model.

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def refusal(self, name: str, why: str) -> FatalError:
        value = repr(self.values.get(name))
        value = value if len(value) <= 80 else f"{value[:80]}..."
        return FatalError(f"{self.file}: {self.prefix}{name} is {value}, {why}")

    def optional(self, name: str, kind: type[T]) -> T | None:
        value = self.values.get(name)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and type(value) is not kind:
            raise self.refusal(name, f"but must be of type {kind.__name__}")
        self.used[name] = value
        return value

    def get(self, name: str, default: T) -> T:
        value = self.optional(name, type(default))
        self.used[name] = default if value is None else value
        return default if value is None else value

    def size(self, name: str, default: int = 0) -> int:
        """A positive integer, required if there is no default."""
        if (value := self.get(name, default)) <= 0:
            raise self.refusal(name, "but must be a positive integer")
        return value

    def number(self, name: str, default: float = 0.0) -> float:
        """A positive number, required if there is no default."""
        if not (value := self.get(name, default)) > 0:
            raise self.refusal(name, "but must be a positive number")
        return value

    def choice(self, name: str, choices: Mapping[str, T], default: str = "") -> T:
        if (value := self.get(name, default)) not in choices:
            raise self.refusal(name, f"which is not implemented; supported: {', '.join(choices)}")
        return choices[value]

    def activation(self, name: str, default: str) -> Activation:
        return self.choice(name, _ACTIVATIONS, default)

    def windows(self, window: int | None, sliding: Sequence[bool]) -> list[int | None]:
        """Each layer's window, by `layer_types`. Without that, `sliding` says which have one."""
        if window is not None and window <= 0:
            raise self.refusal("sliding_window", "but must be a positive integer or null")
        if window is None:
            self.layers_of(None, sliding)
            return [None] * len(sliding)
        return [window if each else None for each in self.layers_of("sliding_attention", sliding)]

    def uniform_windows(self, window: int | None) -> list[int | None]:
        windows = self.windows(window, [window is not None] * self.size("num_hidden_layers"))
        if set(windows) != {window}:
            family = self.values.get("model_type")
            raise self.refusal("layer_types", f"which model_type {family} does not implement")
        return windows

    def layers_of(self, kind: str | None, usual: Sequence[bool]) -> list[bool]:
        """Which layers `layer_types` makes of that kind. The rest must be full attention."""
        kinds = self.get("layer_types", [kind if each else "full_attention" for each in usual])
        known = ["full_attention", *([kind] if kind else [])]
        if len(kinds) != len(usual) or any(each not in known for each in kinds):
            raise self.refusal("layer_types", f"but must be {len(usual)} of: {', '.join(known)}")
        return [each == kind for each in kinds]

    def experts(
        self, usual: int, usually_used: int, used: str = "num_experts_per_tok"
    ) -> tuple[int, int]:
        """How many a layer has, by either of its names, and how many a token goes to."""
        count = self.size(
            "num_local_experts" if "num_local_experts" in self else "num_experts", usual
        )
        if self.size(used, usually_used) > count:
            raise self.refusal(used, f"but there are only {count} experts")
        return count, self.size(used, usually_used)

    def attention(self, head_dim: int = 0) -> AttentionSpec:
        """By the usual names. `head_dim` is the default, if that is not a share of the width."""
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise self.refusal("num_key_value_heads", f"which does not divide the {heads} heads")
        head_dim = self.size("head_dim", head_dim or self.size("hidden_size") // heads)
        if head_dim % 2:
            raise self.refusal("head_dim", f"but rotary embedding needs it even, not {head_dim}")
        return AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5)

    def unread(self) -> list[str]:
        return [k for k, value in self.values.items() if k not in self.used and value is not None]

    def refuse_unimplemented(self, *implemented: str) -> None:
        self.refuse_others({k: v for k, v in _UNIMPLEMENTED.items() if k not in implemented})

    def refuse_others(self, implemented: Mapping[str, tuple[object, ...]]) -> None:
        """Each of these options must be unset or have one of its values."""
        for name, values in implemented.items():
            if self.values.get(name) not in (None, *values):
                raise self.refusal(name, "which is not implemented")

    def report_unknown(self) -> None:
        unknown = [
            name
            for name in self.unread()
            if name not in _UNIMPLEMENTED and not any(fnmatchcase(name, p) for p in self._harmless)
        ]
        if unknown:
            _log.warning("config.json: not options of this architecture: %s", ", ".join(unknown))
