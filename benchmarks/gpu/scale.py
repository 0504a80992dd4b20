"""How large the models and the work are: in earnest, and in a rehearsal."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import tiny
from tests.support.quantised_matrices import KINDS

NOISE = 0.02  # Added to every initial weight, so that no bias is zero and no norm is one.


@dataclass(frozen=True)
class Shape:
    options: dict[str, Any]
    precisions: tuple[str, ...]  # The last is served and timed.
    timed: bool = True
    model_type: str = ""  # If it is not the shape's name.
    quantised: str = ""  # One of the tests' formats of checkpoints.
    long: bool = False  # Whether it is given the long prompt.
    drafts: bool = False  # Whether speculation is checked.
    rounded: bool = False  # Whether it is also run in int4.


@dataclass(frozen=True)
class Scale:
    device: str  # Where transformers runs.
    flags: tuple[str, ...]  # Of the service.
    formats: tuple[str, ...]  # Of quantised matrices.
    common_formats: tuple[str, ...]
    head_dim: int
    long_prompt: int
    models: dict[str, Shape]
    whisper: Shape
    adapted: Shape
    encoder: Shape
    step_tokens: int
    lengths: tuple[int, ...]  # Of the prompts that are checked.
    new_tokens: int
    crowd: int
    rows: tuple[int, ...]
    timed_tokens: tuple[int, int]  # Prompt and new.
    clips: int
    clip_tokens: tuple[int, int]  # Of a clip that ends early, and of one that does not.


def _sizes(width: int, layers: int, heads: int, vocab: int, context: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
    }


def _whisper(width: int, layers: int, heads: int, words: int) -> dict[str, Any]:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    halves = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
    return halves | {"d_model": width, "max_target_positions": 448, "words": words}


_ALL = ("float32", "float16", "bfloat16")
_LLAMA = {"intermediate_size": 8192, "num_key_value_heads": 8, "tie_word_embeddings": True}
_GEMMA3 = {"num_key_value_heads": 1, "sliding_window": 100, "sliding_window_pattern": 3}
# The longest prompt is past the original length, and no row crosses it while it is compared.
_PHI3 = {"original_max_position_embeddings": 200, "pad_token_id": 0, "partial_rotary_factor": 0.75}
_PHI3 |= {"rope_scaling": {"type": "longrope", "short_factor": [1] * 36, "long_factor": [4] * 36}}
_MIXED = {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}
# Head norms, a sliding window, 128-wide heads and an odd group of them.
_QWEN3 = {"head_dim": 128, "num_key_value_heads": 2, "intermediate_size": 1000}
_QWEN3 |= {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1}
_TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
# Experts, recurrent layers and a predictor, with the heads of Qwen3.5.
_HYBRID = tiny.QWEN35_MOE | _TWO_KINDS | {"head_dim": 256, "num_key_value_heads": 1}
_HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "moe_intermediate_size": 128}
_GPT_OSS = tiny.GPT_OSS | {"head_dim": 64, "num_key_value_heads": 1, "sliding_window": 128}
_GEMMA4 = tiny.GEMMA4_SHARED | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 100}
_GEMMA4 |= {"vocab_size_per_layer_input": 9001, "num_key_value_heads": 1}
_QUANTISED = _sizes(2048, 4, 32, 9001, 1024) | _LLAMA | {"shard": "5GB"}

FULL = Scale(
    device="cuda",
    flags=(),
    formats=tuple(KINDS),
    common_formats=("Q4_K", "Q6_K", "float8", "4 bits by 64, zeros"),
    head_dim=128,
    long_prompt=16_000,
    models={
        "quick": Shape(
            _sizes(512, 2, 8, 9001, 1024) | _HYBRID,
            ("bfloat16",),
            False,
            "qwen3_5_moe_text",
            drafts=True,
        ),
        "awq": Shape(_QUANTISED, ("float16",), model_type="llama", quantised="awq"),
        "fp8": Shape(_QUANTISED, ("bfloat16",), model_type="llama", quantised="fp8-block"),
        "gpt_oss": Shape(
            _sizes(512, 2, 8, 9001, 1024) | _GPT_OSS, ("bfloat16",), timed=False, rounded=True
        ),
        "gemma4_text": Shape(_sizes(512, 5, 8, 9001, 1024) | _GEMMA4, ("bfloat16",), timed=False),
        "gpt2": Shape(_sizes(768, 12, 12, 50_257, 1024), _ALL, drafts=True, rounded=True),
        "llama": Shape(
            _sizes(2048, 16, 32, 128_256, 131_072) | _LLAMA, ("float32", "bfloat16"), long=True
        ),
        "qwen3": Shape(_sizes(640, 3, 14, 9001, 1024) | _QWEN3, ("bfloat16",), timed=False),
        "gemma3_text": Shape(_sizes(640, 3, 4, 9001, 1024) | _GEMMA3, ("bfloat16",), timed=False),
        "phi3": Shape(_sizes(384, 2, 4, 9001, 1024) | _PHI3, ("bfloat16",), timed=False),
    },
    whisper=Shape(_whisper(512, 6, 8, 50_353), ("float32", "float16")),  # As whisper-base.
    adapted=Shape(_sizes(512, 2, 8, 9001, 1024) | {"intermediate_size": 1000}, ("bfloat16",)),
    encoder=Shape(_sizes(384, 6, 12, 9001, 512) | {"intermediate_size": 1536}, _ALL),  # As MiniLM.
    step_tokens=2048,
    lengths=(1, 63, 300),
    new_tokens=24,
    crowd=200,
    rows=(1, 8, 64, 256),
    timed_tokens=(32, 128),
    clips=64,
    clip_tokens=(16, 96),
)

_TINY = {"intermediate_size": 16, "num_key_value_heads": 1}
_WIDER = _TINY | {"intermediate_size": 64}
_TINY_HYBRID = _TINY | tiny.QWEN35_MOE | _TWO_KINDS | {"num_experts": 2, "num_experts_per_tok": 1}
_TINY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
REHEARSAL = Scale(
    device="cpu",
    flags=("--device=cuda", "--step-tokens=8", "--max-sequences=8"),
    formats=("Q8_0", "float8"),
    common_formats=("Q4_K", "float8"),
    head_dim=8,
    long_prompt=20,
    models={
        "quick": Shape(
            _sizes(16, 2, 1, 100, 64) | _TINY_HYBRID,
            ("float16",),
            False,
            "qwen3_5_moe_text",
            drafts=True,
        ),
        "awq": Shape(
            _sizes(64, 1, 2, 100, 64) | _WIDER, ("float16",), model_type="llama", quantised="awq"
        ),
        "gpt2": Shape(_sizes(16, 1, 1, 100, 64), ("float16",), rounded=True),
        "llama": Shape(_sizes(16, 1, 2, 100, 64) | _TINY, ("float32",), long=True),
        "qwen3": Shape(_sizes(16, 2, 2, 100, 64) | _TINY | _MIXED, ("bfloat16",), timed=False),
    },
    whisper=Shape(_whisper(16, 1, 1, 300), ("float32",)),
    adapted=Shape(_sizes(16, 1, 2, 100, 64) | _TINY, ("float32",)),
    encoder=Shape(_sizes(16, 1, 2, 100, 8) | {"intermediate_size": 16}, ("float32",)),
    step_tokens=8,
    lengths=(2,),
    new_tokens=2,
    crowd=1,
    rows=(1,),
    timed_tokens=(1, 2),
    clips=2,
    clip_tokens=(2, 6),
)


def word_tokenizer(size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer
