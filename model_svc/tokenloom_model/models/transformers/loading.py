"""From a model folder to a transformers model that has passed its trial."""

from pathlib import Path
from typing import Any

import torch
import transformers

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import TextConfig, read_stated
from tokenloom_model.backends.ops import Ops
from tokenloom_model.loaded import LoadedModel, refuse_if_too_large
from tokenloom_model.models.transformers.architecture import (
    Architecture,
    read_architecture,
    refusing,
)
from tokenloom_model.models.transformers.model import FallbackModel
from tokenloom_model.models.transformers.runner import FallbackRunner
from tokenloom_model.models.transformers.weights import load_module
from tokenloom_model.scheduling.plan import Chunk
from tokenloom_model.settings import ROUNDED_PRECISIONS
from tokenloom_model.weights.base import OnRead

BACKEND = "transformers"
# Each pass as (sequence, start, end): one sequence joins late, and the two swap places.
_PASSES = ([(0, 0, 6)], [(0, 6, 9), (1, 0, 2)], [(1, 2, 3), (0, 9, 10)])
_LENGTHS = (10, 3)


def try_out(model: FallbackModel, name: str, vocab_size: int) -> None:
    """A class may ignore position ids, look ahead or keep a state, and no config says so."""
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(vocab_size, (n,), generator=generator).tolist() for n in _LENGTHS]
    alone = [model.logits_alone(prompt).float() for prompt in prompts]
    if (width := alone[0].shape[1]) != vocab_size:
        raise FatalError(f"{name} scores {width} tokens, but its vocab_size is {vocab_size}")
    if not all(logits.softmax(1).isfinite().all() for logits in alone):
        raise FatalError(f"{name} gives logits that are not finite in {model.dtype}")

    cache = model.new_cache(len(prompts))
    tolerance = max(1e-3, 16 * torch.finfo(model.dtype).eps)
    for spans in _PASSES:
        chunks = [Chunk(prompts[i], start, end, [i]) for i, start, end in spans]
        for (i, _, end), got in zip(spans, model.logits(chunks, cache, 1), strict=True):
            expected = alone[i][end - 1]
            usable = expected > torch.finfo(model.dtype).min  # Some classes rule tokens out.
            error = (got[0] - expected)[usable].abs().mean()
            if not error <= tolerance * expected[usable].abs().mean():
                raise FatalError(
                    f"{name} cannot run here: it answers differently in a padded, cached batch "
                    "than alone"
                )


def check_fallback(folder: Path, ops: Ops[Any, Any]) -> Architecture:
    """Refuses all that can be told without the weights."""
    architecture = read_architecture(read_stated(folder))
    wide = ops.dtype == torch.float32  # As on the CPU in every precision.
    if ops.precision in ROUNDED_PRECISIONS or (wide and ops.precision != "float32"):
        where = "on the CPU it runs only in float32" if wide else "it runs only in floats"
        raise FatalError(
            f"{architecture.name} has no native model, so {where}, "
            f"not in --precision {ops.precision}"
        )
    refuse_if_too_large(architecture.values * ops.dtype.itemsize, ops)
    return architecture


def load_fallback(folder: Path, ops: Ops[Any, Any], on_read: OnRead) -> LoadedModel:
    """`ops` gives the device and the precision, and picks the tokens from the logits."""
    architecture = check_fallback(folder, ops)
    vocab_size = TextConfig(folder).vocab_size
    # Torch prefers cuDNN's attention on an H100. It builds a plan for each new length: every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Warming up uses no format, so on a GPU the first request with one would compile this.
    ops.mask(torch.zeros(1, vocab_size, device=ops.device), [None])
    module, identity = load_module(architecture, folder, ops.device, ops.dtype, on_read)
    with refusing(f"{architecture.name} cannot run here in a padded, cached batch"):
        model = FallbackModel(module, ops.device, ops.dtype)
        try_out(model, architecture.name, vocab_size)
    return LoadedModel(
        ops=ops,
        new_runner=lambda blocks, limits: FallbackRunner(model, ops, blocks),
        identity=identity,
        weight_bytes=architecture.values * ops.dtype.itemsize,
        block_bytes=model.block_bytes,
        backend=BACKEND,
        family=f"{BACKEND} {transformers.__version__}, torch {torch.__version__}, {ops.family}",
        exact=False,  # Torch picks the order of a sum by the shape of the batch.
    )
