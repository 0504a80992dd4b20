"""What a Whisper's files say besides its sizes: its spectrogram, and its alignment heads."""

import logging
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_files import (
    CONFIG,
    GENERATION_CONFIG,
    PREPROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    read_json,
)
from tokenloom_model.backends.mel import HOP, WINDOW
from tokenloom_model.cache.clip import CLIP_SAMPLES, SAMPLE_RATE
from tokenloom_model.config import Config

_log = logging.getLogger(__name__)
_MEDIAN_WIDTH = 7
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


def refuse_other_features(folder: Path) -> None:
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


@dataclass(frozen=True)
class AlignmentSpec:
    heads: tuple[tuple[int, int], ...]  # Each a decoder layer and one of its heads.
    median_width: int


def read_alignment(folder: Path, config: Config) -> AlignmentSpec:
    """Only word times depend on these settings, so a bad one is replaced rather than refused."""
    layers, heads = config.size("decoder_layers", 4), config.size("decoder_attention_heads", 6)
    listed = read_json(folder / GENERATION_CONFIG, optional=True).get("alignment_heads")
    if listed is not None and not _are_heads(listed, layers, heads):
        _log.warning(
            "%s: alignment_heads is %.80r, which is not a list of [layer, head] within %d layers "
            "of %d heads; word times will come from all heads of the decoder's later half",
            *(GENERATION_CONFIG, listed, layers, heads),
        )
        listed = None
    width = config.values.get("median_filter_width")
    if width is not None and not (type(width) is int and 0 < width < 1000 and width % 2):
        _log.warning(
            "%s: median_filter_width is %.80r, which is not an odd number from 1 to 999; "
            "word times will use %d",
            *(CONFIG, width, _MEDIAN_WIDTH),
        )
        width = None
    pairs = listed or product(range(layers // 2, layers), range(heads))
    return AlignmentSpec(tuple((layer, head) for layer, head in pairs), width or _MEDIAN_WIDTH)


def _are_heads(listed: object, layers: int, heads: int) -> bool:
    return isinstance(listed, list) and all(
        isinstance(pair, list)
        and [type(each) for each in pair] == [int, int]
        and 0 <= pair[0] < layers
        and 0 <= pair[1] < heads
        for pair in listed
    )
