"""Shows at start that a model gives the same logits in our batches as it does alone.

A class may ignore position ids, look ahead, or keep a state of its own, and no config says so.
"""

import torch

from tokenloom.runtime.errors import FatalError
from tokenloom_model.models.transformers.model import FallbackModel
from tokenloom_model.scheduling.plan import Chunk

# Each pass as (sequence, start, end): one sequence joins late, and the two swap places.
_PASSES = ([(0, 0, 6)], [(0, 6, 9), (1, 0, 2)], [(1, 2, 3), (0, 9, 10)])
_LENGTHS = (10, 3)


def try_out(model: FallbackModel, name: str, vocab_size: int) -> None:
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
