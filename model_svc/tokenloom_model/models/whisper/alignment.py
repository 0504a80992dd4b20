"""Which of a Whisper's cross-attention heads follow the speech, as its checkpoint says."""

import logging
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from tokenloom.runtime.model_files import CONFIG, GENERATION_CONFIG, read_json
from tokenloom_model.models.whisper.config import read_whisper_config

_log = logging.getLogger(__name__)
_MEDIAN_WIDTH = 7


@dataclass(frozen=True)
class AlignmentSpec:
    heads: tuple[tuple[int, int], ...]  # Each a decoder layer and one of its heads.
    median_width: int


def read_alignment(folder: Path) -> AlignmentSpec:
    """Only word times depend on these settings, so a bad one is replaced rather than refused."""
    config = read_whisper_config(folder)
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
