"""Builds the Whisper that a folder describes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenloom.runtime.model_config import read_stated
from tokenloom_model.kernels.ops import Ops
from tokenloom_model.models.config import Config
from tokenloom_model.models.loading import build_model, with_class_sizes
from tokenloom_model.models.whisper import Whisper
from tokenloom_model.scheduling.clips import CLIP_POSITIONS

_CLASSES = ("WhisperForConditionalGeneration", "WhisperModel")
# Options for training or other heads, and those that generation_config.json decides.
_HARMLESS = (
    *("*_layerdrop", "init_std", "mask_*", "apply_spec_augment", "num_hidden_layers"),
    *("classifier_proj_size", "use_weighted_layer_sum", "median_filter_width"),
    *("*suppress_tokens", "forced_decoder_ids"),
)


def is_whisper(folder: Path) -> bool:
    return read_stated(folder).get("model_type") == "whisper"


def read_whisper_config(folder: Path) -> Config:
    config = Config(with_class_sizes(read_stated(folder)), harmless=_HARMLESS)
    config.refuse_unimplemented("is_encoder_decoder")
    classes: list[object] = config.get("architectures", [])
    if not all(name in _CLASSES for name in classes):
        raise config.refusal("architectures", "which is not a transcription model")
    if config.get("scale_embedding", False):
        raise config.refusal("scale_embedding", "which is not implemented")
    if config.size("max_source_positions", CLIP_POSITIONS) != CLIP_POSITIONS:
        raise config.refusal("max_source_positions", f"but must be {CLIP_POSITIONS}, for 30 s")
    config.get("model_type", "")
    return config


def load_whisper(
    folder: Path, ops: Ops[Any, Any], on_read: Callable[[int, int], None] = lambda done, total: None
) -> tuple[Whisper, str, int]:
    return build_model(Whisper, read_whisper_config(folder), folder, ops, on_read)
