"""Builds the Whisper that a folder describes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import read_stated
from tokenloom.runtime.model_files import PREPROCESSOR_CONFIG, PROCESSOR_CONFIG, read_json
from tokenloom_model.backends.mel import HOP, WINDOW
from tokenloom_model.backends.ops import Ops
from tokenloom_model.config import Config
from tokenloom_model.loading import build_model, with_class_sizes
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.scheduling.clips import CLIP_POSITIONS, CLIP_SAMPLES, SAMPLE_RATE

_CLASSES = ("WhisperForConditionalGeneration", "WhisperModel")
# Options for training or other heads, and those that generation_config.json decides.
_HARMLESS = (
    *("*_layerdrop", "init_std", "mask_*", "apply_spec_augment", "num_hidden_layers"),
    *("classifier_proj_size", "use_weighted_layer_sum", "median_filter_width"),
    *("*suppress_tokens", "forced_decoder_ids"),
)
# The settings of transformers' feature extractor that the spectrogram has built in.
_FEATURES = {
    "sampling_rate": SAMPLE_RATE,
    "n_fft": WINDOW,
    "hop_length": HOP,
    "chunk_length": CLIP_SAMPLES // SAMPLE_RATE,
    "padding_value": 0,
    "padding_side": "right",
    "dither": 0,
}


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
    _refuse_other_features(folder)
    return config


def _refuse_other_features(folder: Path) -> None:
    """A model that was trained on another spectrogram would answer wrongly, with no sign of it."""
    settings = read_json(path := folder / PROCESSOR_CONFIG, optional=True).get("feature_extractor")
    if not isinstance(settings, dict):
        settings = read_json(path := folder / PREPROCESSOR_CONFIG, optional=True)
    for name, fixed in _FEATURES.items():
        if settings.get(name) not in (None, fixed):
            raise FatalError(
                f"{path.name}: {name} is {settings[name]!r:.80}, and only Whisper's own, "
                f"{fixed!r}, is implemented"
            )


def load_whisper(
    folder: Path, ops: Ops[Any, Any], on_read: Callable[[int, int], None] = lambda done, total: None
) -> tuple[Whisper, str, int]:
    return build_model(Whisper, read_whisper_config(folder), folder, ops, on_read)
