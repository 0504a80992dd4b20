"""Finds the compiled kernels that this processor can run, and declares their C interface."""

import ctypes
import struct
from ctypes import c_double, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path

BUILDS = ("portable", "avx2", "avx512")  # Each needs what the one before it needs, and more.

# Four integers follow the batch: its Tokens or the wanted ones, its Sequences, its block table's
# Width, and its seGments.
_TYPES = {"p": c_void_p, "f": c_float} | dict.fromkeys("iTSWG", c_int64)
KERNELS = {
    "tl_stop_team": "p",
    "tl_replay": "pi",
    "tl_pack": "ppp",
    "tl_pack_blocks": "ppip",
    "tl_pack_groups": "ppippp",
    "tl_quantise": "ppp",
    "tl_round_to_codes": "ppppi",
    "tl_embed": "pppTp",
    "tl_add_rows": "ppTipp",
    "tl_add": "ppTip",
    "tl_multiply": "ppTipii",
    "tl_soft_cap": "ppiif",
    "tl_take_parts": "ppTipiip",
    "tl_put_columns": "ppTipii",
    "tl_scale": "ppTif",
    "tl_take_rows": "ppipTp",
    "tl_mel_decades": "pppppiipip",
    "tl_linear": "pppTipp",
    "tl_ungated_linear": "pppTp",
    "tl_add_loras": "pppTpiip",
    "tl_activate": "ppTiiiip",
    "tl_experts": "pppTppp",
    "tl_delta_net": "pppGippp",
    "tl_delay": "pppGiiipp",
    "tl_screened_head": "ppppipp",
    "tl_layer_norm": "ppTippfp",
    "tl_rms_norm": "ppTipfp",
    "tl_head_norm": "ppTiiipf",
    "tl_rotary": "ppTiiiiipp",
    "tl_attention": "ppppppSWp",
    "tl_write_cache": "ppppppSW",
    "tl_full_attention": "pppppiiip",
    "tl_attention_weights": "ppipipip",
    "tl_add_standardised": "ppiipii",
    "tl_penalise": "ppiip",
    "tl_mask": "ppiip",
    "tl_log_softmax": "ppiip",
    "tl_top_k": "ppiiipp",
    "tl_sample": "ppiipp",
}

SAMPLING_STRUCT = struct.Struct("=fIffQII")  # `SamplingParams` in sampling.h.
HISTORY_STRUCT = struct.Struct("Pi")  # The start of `Penalties` in penalties.h.


class LinearStruct(ctypes.Structure):
    """`Linear` in panels.h."""

    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("gated", c_int64),
        ("form", c_int64),
        ("scales", c_void_p),
        ("centre", c_void_p),
        ("spread", c_void_p),
        ("lengths", c_void_p),
        ("codes", c_int64),
        ("scaling", c_int64),
        ("blocks_per_scale", c_int64),
        ("order", c_void_p),
    )


class AttentionStruct(ctypes.Structure):
    """`Attention` in attention.h."""

    _fields_ = (
        ("cache", c_void_p),
        ("block_stride", c_int64),
        ("group", c_int64),
        ("groups", c_int64),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("window", c_int64),
        ("scale", c_double),
        ("halves", c_int64),
        ("borrows", c_int64),
        ("sinks", c_void_p),
        ("causal", c_int64),
    )


class LoraStruct(ctypes.Structure):
    """`Lora` in lora.h."""

    _fields_ = (
        ("weights", c_void_p),
        *((name, c_int64) for name in ("form", "rank", "first", "outputs")),
        ("scale", c_double),
    )


class LorasStruct(ctypes.Structure):
    """`Loras` in lora.h."""

    _fields_ = (("each", c_void_p), ("projections", c_int64), ("inputs", c_int64))


class ExpertsStruct(ctypes.Structure):
    """`Experts` in experts.h."""

    _fields_ = (
        ("each", c_void_p),
        *((name, c_int64) for name in ("count", "used", "activation", "normalised")),
        ("scales", c_void_p),
    )


class StateSlotStruct(ctypes.Structure):
    """`StateSlot` in states.h."""

    _fields_ = (
        ("cache", c_void_p),
        *((name, c_int64) for name in ("block_stride", "units_per_block", "unit_floats")),
        *((name, c_int64) for name in ("first", "units")),
    )


class DeltaNetStruct(ctypes.Structure):
    """`DeltaNet` in delta_net.h."""

    _fields_ = (
        ("slot", StateSlotStruct),
        *((name, c_int64) for name in ("key_heads", "key_dim", "value_dim", "taps")),
        *((name, c_int64) for name in ("activation", "tiled")),
        *((name, c_void_p) for name in ("convolution", "rates", "time_bias")),
    )


def _path(build: str) -> Path:
    return Path(__file__).with_name(f"lib{build}.so")


@cache
def load(build: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(_path(build)))
    library.tl_runnable_builds.restype = c_int64
    library.tl_multiplies_bfloat16.restype = ctypes.c_bool
    library.tl_start_team.argtypes = [c_int64]
    library.tl_start_team.restype = c_void_p
    for name, arguments in KERNELS.items():
        kernel = getattr(library, name)
        kernel.argtypes = [_TYPES[code] for code in arguments]
        kernel.restype = None
    return library


def runnable_builds() -> list[str]:
    """The builds that are installed and that this processor runs, the fastest last."""
    if not _path("portable").exists():
        return []
    count = load("portable").tl_runnable_builds()
    return [build for build in BUILDS[:count] if _path(build).exists()]
