"""Runs rows through an engine in this process."""

from collections import defaultdict

import torch

from tests.support.rows import greedy, updates
from tokenloom_model.backends.devices import available_backends, open_backend
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.calibration import round_weights
from tokenloom_model.engine import Engine
from tokenloom_model.loading import family_of, open_weights
from tokenloom_model.runners.paged import PagedRunner
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.weights.base import Scope

BACKENDS = available_backends()
NATIVE = BACKENDS[1:]
assert NATIVE, "the native kernels are not built"


def native_model(folder, ops):
    """The model itself, which `load_model` keeps behind its runners."""
    family, weights = family_of(folder), open_weights(folder, ops, lambda done, total: None)
    model = family(config := family.read_config(folder), Scope(weights, ops))
    config.report_unknown()
    weights.finish()
    round_weights(model, folder)
    return model


class Bench:
    """A loaded model, on which any number of engines can be set up."""

    def __init__(self, folder, backend=BACKENDS[-1], threads=2, precision="float32"):
        self.ops = open_backend(backend, threads, precision)
        self.model = native_model(folder, self.ops)

    def engine(self, blocks=256, step_tokens=256, max_sequences=64, states=40, **options):
        """`blocks` is for each group of layers, and `states` for the recurrent ones."""
        blocks = blocks * len(self.model.layout.groups) + states * self.model.layout.state_blocks
        pool = BlockPool(blocks, **options)
        self.scheduler = Scheduler(pool, step_tokens, max_sequences, layout=self.model.layout)
        return Engine(self.scheduler, PagedRunner(self.model, self.ops, blocks))

    def greedy(self, prompts, new_tokens, stagger=0, **settings):
        """For each prompt, its new tokens and the [new_tokens, vocab] logits behind them."""
        engine = self.engine(**settings)
        rows = [greedy(prompt, new_tokens) for prompt in prompts]
        logits = defaultdict(list)
        seen = []
        head = self.model.logits
        self.model.logits = lambda hidden, best: seen.append(head(hidden)) or seen[-1].clone()
        arriving = [item for row in rows for item in (row, *[None] * stagger)]
        while arriving or not engine.scheduler.idle:
            while arriving and (row := arriving.pop(0)):
                engine.scheduler.add(row)
            events = updates(engine.step())
            for event, row_logits in zip(events, torch.cat(seen) if seen else [], strict=True):
                logits[event.row].append(row_logits)
            seen.clear()
        del self.model.logits
        return [(row.sequences[0].tokens[-new_tokens:], torch.stack(logits[row])) for row in rows]


def random_prompts(lengths, vocab_size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, vocab_size, (n,), generator=generator).tolist() for n in lengths]
