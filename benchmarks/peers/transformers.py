"""transformers' `generate` on one batch. It is also the judge of the other engines' tokens."""

from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks.workload import SCORING_BATCH, THREADS, Job, Prompt


class Transformers:
    def __init__(self, folder: Path):
        torch.set_num_threads(THREADS)
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._model.generation_config.eos_token_id = None

    def generate(self, job: Job) -> list[list[int]]:
        ids = torch.tensor([prompt.ids for prompt in job.prompts])
        with torch.inference_mode():
            out = self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=job.new_tokens,
                num_beams=job.beams,
            )
        return out[:, ids.shape[1] :].tolist()

    def score(self, lines: list[Prompt]) -> list[float]:
        """Each line's log-probability after the start token, in right-padded batches."""
        totals = []
        for start in range(0, len(lines), SCORING_BATCH):
            rows = [
                torch.tensor([self._model.config.bos_token_id, *line.ids])
                for line in lines[start : start + SCORING_BATCH]
            ]
            ids = pad_sequence(rows, batch_first=True)
            mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            with torch.inference_mode():
                logits = self._model(ids, attention_mask=mask, use_cache=False).logits
                totals += [
                    -cross_entropy(own[: len(row) - 1], row[1:], reduction="sum").item()
                    for own, row in zip(logits, rows, strict=True)
                ]
        return totals
